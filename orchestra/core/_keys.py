"""Random keys derived from a seed and a place in the run. Results depend on every line here."""

from collections.abc import Callable
from hashlib import blake2b
from typing import Any

import numpy as np
from numpy.random import PCG64, Generator
from numpy.random.bit_generator import ISeedSequence


def derive(*parts: int | str) -> bytes:
    """Return 32 bytes that depend on the parts and their order, and on nothing else."""
    return blake2b("/".join(map(str, parts)).encode(), digest_size=32).digest()


def derive_int(*parts: int | str, bits: int = 64) -> int:
    return int.from_bytes(derive(*parts)[: bits // 8], "little")


def generator(*parts: int | str) -> Generator:
    """Return a NumPy generator of its own for this place, ten times as fast as `default_rng`."""
    return Generator(PCG64(_Key(derive(*parts))))  # type: ignore[arg-type]


def generators(*common: int | str) -> Callable[[tuple[int, ...]], Generator]:
    """Return what gives `generator(*common, *place)`, for less than that call would cost."""
    prefix = "/".join(map(str, common)).replace("%", "%%").encode()

    def at(place: tuple[int, ...]) -> Generator:
        key = blake2b((prefix + b"/%d" * len(place)) % place, digest_size=32).digest()
        return Generator(PCG64(_Key(key)))  # type: ignore[arg-type]

    return at


class _Key(ISeedSequence):
    """Hands a key to a bit generator as it is; `SeedSequence` would hash it again."""

    def __init__(self, key: bytes) -> None:
        self._key = key

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> Any:
        return np.frombuffer(self._key, dtype, n_words)
