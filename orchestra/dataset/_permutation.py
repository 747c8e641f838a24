"""Shuffling in integer arithmetic.

Journals store positions, not row numbers, so these functions are part of the stored format.
They use no NumPy generator, since those may change between releases.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]

# A Feistel network is measurably biased on small sets, and with four rounds on any set.
_SORTED_UP_TO = 4096
_ROUNDS = 8
_WINDOW = 8192
_NUMBERS_AHEAD = 1024


def splitmix64(key: int, start: int, stop: int) -> NDArray[np.uint64]:
    """Return outputs *start* to *stop* of the SplitMix64 generator seeded with *key*."""
    return splitmix64_at(key, np.arange(start, stop, dtype=np.uint64))


def splitmix64_at(key: int, offsets: NDArray[np.uint64]) -> NDArray[np.uint64]:
    x: NDArray[np.uint64] = offsets + np.uint64(1)
    x *= np.uint64(0x9E3779B97F4A7C15)
    x += np.uint64(key)
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        x ^= x >> np.uint64(shift)
        x *= np.uint64(multiplier)
    x ^= x >> np.uint64(31)
    return x


class Numbers:
    """The outputs of SplitMix64 by offset, computed some way ahead since NumPy calls are dear."""

    def __init__(self, key: int) -> None:
        self._key = key
        self._start = 0
        self._numbers: list[int] = []

    def at(self, start: int, count: int) -> list[int]:
        if not self._start <= start <= self._start + len(self._numbers) - count:
            self._start = start
            self._numbers = splitmix64(
                self._key, start, start + max(count, _NUMBERS_AHEAD)
            ).tolist()
        return self._numbers[start - self._start : start - self._start + count]


class Permutation:
    """A shuffled order of `range(size)`, any part of which is computed without the rest."""

    def __init__(self, size: int, key: int) -> None:
        self._size = size
        # One attribute, so that a prefetching thread never sees half of a change.
        self._window: tuple[int, Indices] = 0, np.empty(0, np.int64)
        if size <= _SORTED_UP_TO:
            self._window = 0, np.argsort(splitmix64(key, 0, size), kind="stable").astype(np.int64)
        self._round_keys = splitmix64(key, 0, _ROUNDS).astype(np.uint32)
        # The network permutes a grid that is barely larger than size, so few results fall
        # outside and have to go round again.
        self._low_bits = size.bit_length() // 2
        self._high_size = -(-size >> self._low_bits)

    def slice(self, start: int, stop: int) -> Indices:
        first, window = self._window
        if start < first or stop > first + len(window):
            # NumPy's cost for each call would swamp a batch's worth of arithmetic.
            end = min(self._size, max(stop, start + _WINDOW))
            first, window = self._window = start, self._computed(np.arange(start, end))
        return window[start - first : stop - first]

    def at(self, places: Sequence[int] | Indices) -> Indices:
        indices = np.asarray(places, np.int64)
        return self._window[1][indices] if self._size <= _SORTED_UP_TO else self._computed(indices)

    def _computed(self, places: Indices) -> Indices:
        result = self._feistel(places)
        while (outside := np.flatnonzero(result >= self._size)).size:
            result[outside] = self._feistel(result[outside])
        return result

    def _feistel(self, places: Indices) -> Indices:
        mask, high_size = np.uint32((1 << self._low_bits) - 1), np.uint32(self._high_size)
        high = (places >> self._low_bits).astype(np.uint32)
        low = places.astype(np.uint32) & mask
        for low_key, high_key in self._round_keys.reshape(-1, 2):
            low ^= _mixed(high, low_key) & mask
            high += _mixed(low, high_key) % high_size
            # Unsigned subtraction wraps, so the minimum is the sum modulo high_size.
            np.minimum(high, high - high_size, out=high)
        return (high.astype(np.int64) << self._low_bits) | low


def _mixed(half: NDArray[np.uint32], key: Any) -> NDArray[np.uint32]:
    x: NDArray[np.uint32] = half ^ key
    x *= np.uint32(0x85EBCA6B)
    x ^= x >> np.uint32(15)
    x *= np.uint32(0xC2B2AE35)
    x ^= x >> np.uint32(16)
    return x
