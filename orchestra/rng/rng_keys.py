"""Random keys derived from a seed and a place in the run. Results depend on every line here."""

import threading
from collections.abc import Callable, Iterable, Iterator
from hashlib import blake2b

from numpy.random import Generator

from orchestra.rng._registers import Recycled


def derive(*parts: int | str) -> bytes:
    """Return 32 bytes that depend on the parts and their order, and on nothing else."""
    return blake2b("/".join(map(str, parts)).encode(), digest_size=32).digest()


def derive_int(*parts: int | str, bits: int = 64) -> int:
    return int.from_bytes(derive(*parts)[: bits // 8], "little")


def deriving(*common: int | str) -> Callable[[tuple[int, ...]], bytes]:
    """Return what gives `derive(*common, *place)`, for a third of what that call would cost."""
    started = blake2b("/".join(map(str, common)).encode(), digest_size=32).copy

    def at(place: tuple[int, ...]) -> bytes:
        digest = started()
        digest.update(b"/%d" * len(place) % place)
        return digest.digest()

    return at


def generator(*parts: int | str) -> Generator:
    """Return a NumPy generator for this place, which nobody else holds."""
    return _THREAD.generators.keyed(derive(*parts))


def generators(
    common: tuple[int | str, ...], places: Iterable[tuple[int, ...]]
) -> Iterator[Generator]:
    """Yield `generator(*common, *place)` for each place. Dropping each in time makes it faster."""
    return map(_THREAD.generators.keyed, map(deriving(*common), places))


class _OfThread(threading.local):
    def __init__(self) -> None:
        self.generators = Recycled()


_THREAD = _OfThread()
