"""Reads and writes the state of a random generator where it lies in memory.

The public methods cost too much for cheap rows. `random.setstate` takes 625 ints for each block of
rows, which adds 16% to the row-map benchmark and 41% to that of a generator. Making a NumPy
generator for each row, or setting its `state`, adds over 80% to a map that takes `rng`.

No layout is assumed. The place is found by searching an object for a state that it was given, and
if it is not found, the public methods do the same work.
"""

import _random
import ctypes
import random
import struct
import sys
from sys import getrefcount
from typing import Any, NoReturn

import numpy as np
from numpy.random import PCG64, Generator
from numpy.random.bit_generator import ISpawnableSeedSequence

TwisterState = tuple[bytes, float | None]
"""The index and the words, and the cached second Gaussian."""

_TWISTER = struct.Struct("=625I")
_ALL_USED = struct.pack("=I", 624)
_KEY_BYTES = 32
_NO_HALF_WORD = bytes(8)


class Twister:
    """The state of a `random.Random`."""

    def __init__(self, generator: random.Random) -> None:
        self._generator: Any = generator
        self._words = _view(generator, _TWISTER_PLACE)

    def get(self) -> TwisterState:
        words = self._words
        return words.tobytes() if words else _packed(self._generator), self._generator.gauss_next

    def set(self, state: TwisterState) -> None:
        """Nothing checks *state*, so it has to come from `get`."""
        if self._words:
            self._words[:], self._generator.gauss_next = state
        else:
            self._generator.setstate(public_state(state))


def public_state(state: TwisterState) -> tuple[Any, ...]:
    """Return what `random.getstate` would."""
    index, *words = _TWISTER.unpack(state[0])
    return random.Random.VERSION, (*words, index), state[1]


def twister_state(words: bytes) -> TwisterState:
    """Return the state that has these 624 words, and twists them before its first draw."""
    return _ALL_USED + words, None


class Pcg:
    """A `PCG64`, as `bits`. A key's halves are its state and its increment, little-endian."""

    def __init__(self) -> None:
        self.bits = PCG64(_Unseeded())  # type: ignore[arg-type]
        self._key, self._half_word = (_view(self.bits, place) for place in _PCG_PLACES)

    def __reduce__(self) -> Any:
        return Pcg, ()

    def get(self) -> bytes:
        if self._key and self._half_word:
            return self._key.tobytes()
        return b"".join(word.to_bytes(16, "little") for word in self.bits.state["state"].values())  # type: ignore[attr-defined, unused-ignore]

    def set(self, key: bytes) -> None:
        """The increment is made odd."""
        if (own := self._key) and (half_word := self._half_word):
            own[:], half_word[:] = key, _NO_HALF_WORD
            own[16] |= 1
        else:
            self.bits.state = _pcg_state(key)


class Recycled:
    """Gives one NumPy generator again and again with new keys, unless somebody has kept it."""

    def __init__(self) -> None:
        self._renew()

    def keyed(self, key: bytes) -> Generator:
        if (getrefcount(self._generator), getrefcount(self._pcg.bits)) != self._references:
            self._renew()
        self._pcg.set(key)
        return self._generator

    def _renew(self) -> None:
        self._pcg = Pcg()
        self._generator = Generator(self._pcg.bits)
        self._references = getrefcount(self._generator), getrefcount(self._pcg.bits)


def _pcg_state(key: bytes) -> Any:
    state, increment = int.from_bytes(key[:16], "little"), int.from_bytes(key[16:], "little")
    return {
        "bit_generator": "PCG64",
        "state": {"state": state, "inc": increment | 1},
        "has_uint32": 0,
        "uinteger": 0,
    }


class _Unseeded(ISpawnableSeedSequence):
    """Lets one `PCG64` be built. A `SeedSequence` takes ten times as long, for a state that is
    replaced. To anyone else it would give the same seed on every row, so it refuses them.
    """

    _is_used = False

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> Any:
        if self._is_used:
            self.spawn(1)
        self._is_used = True
        return np.zeros(n_words, dtype)

    def spawn(self, n_children: int) -> NoReturn:
        raise TypeError(
            "rng has no seed sequence. For a generator of your own, use "
            "np.random.default_rng(rng.integers(2**63))."
        )


def _packed(generator: random.Random) -> bytes:
    *words, index = generator.getstate()[1]
    return _TWISTER.pack(index, *words)


def _place(holder: object, kind: type, known: bytes) -> slice | None:
    """Return where an object of that *kind* keeps the *known* bytes."""
    if sys.implementation.name != "cpython":
        return None
    start = ctypes.string_at(id(holder), kind.__basicsize__).find(known)
    return None if start < 0 else slice(start, start + len(known))


def _view(holder: object, place: slice | None) -> memoryview | None:
    """It is valid as long as *holder* lives."""
    if place is None:
        return None
    return memoryview((ctypes.c_char * place.stop).from_address(id(holder))).cast("B")[place]


def _twister_place() -> slice | None:
    probe = random.Random(1)
    probe.random()
    return _place(probe, _random.Random, _packed(probe))


def _pcg_places() -> tuple[slice | None, slice | None]:
    """Those of the state, and of the half of a 64-bit draw that is kept for the next 32-bit one."""
    probe, key, half = PCG64(0), bytes(range(1, _KEY_BYTES + 1)), 0x9E3779B9
    probe.state = _pcg_state(key) | {"has_uint32": 1, "uinteger": half}
    return _place(probe, PCG64, key), _place(probe, PCG64, struct.pack("=iI", 1, half))


_TWISTER_PLACE = _twister_place()
_PCG_PLACES = _pcg_places()
GLOBAL_TWISTER = Twister(random.getstate.__self__)  # type: ignore[attr-defined]
