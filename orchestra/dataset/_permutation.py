"""Shuffling in integer arithmetic.

Journals store positions, not row numbers, so these functions are part of the stored format.
They use no NumPy generator, since those may change between releases.
"""

from collections.abc import Callable, Sequence
from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]
OfHalf = Callable[[Indices], Indices]

# A Feistel network is measurably biased on small sets, and with four rounds on any set.
_SORTED_UP_TO = 4096
_ROUNDS = 8
# As 0-d arrays, which NumPy takes faster than its scalars.
_MIXING = [
    (np.array(multiplier, np.uint32), np.array(shift, np.uint32))
    for multiplier, shift in ((0x85EBCA6B, 15), (0xC2B2AE35, 16))
]
_NO_INDICES = np.empty(0, np.int64)
_WINDOW = 16384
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
        self._window: tuple[int, Indices] = 0, _NO_INDICES
        if size <= _SORTED_UP_TO:
            self._window = 0, np.argsort(splitmix64(key, 0, size), kind="stable").astype(np.int64)
        else:
            self._network = _Network.of(size, key)

    def slice(self, start: int, stop: int) -> Indices:
        first, window = self._window
        if start < first or stop > first + len(window):
            # NumPy's cost for each call would swamp a batch's worth of arithmetic.
            end = min(self._size, max(stop, start + (_WINDOW if len(window) else 0)))
            first, window = self._window = start, self._computed(np.arange(start, end))
        return window[start - first : stop - first]

    def at(self, places: Sequence[int] | Indices) -> Indices:
        indices = np.asarray(places, np.int64)
        return self._window[1][indices] if self._size <= _SORTED_UP_TO else self._computed(indices)

    def _computed(self, places: Indices) -> Indices:
        if len(places) >= self._network.high_size and not self._network.is_tabulated:
            self._network = self._network.tabulated()
        result = self._network(places)
        while (outside := (result >= self._size).nonzero()[0]).size:
            result[outside] = self._network(result[outside])
        return result


@attrs.frozen
class _Network:
    """A Feistel network on a grid that is barely larger than the set, so that few results fall
    outside and have to go round again.

    The high half is left to grow, and each function of it takes it modulo *high_size*.
    """

    low_bits: int
    high_size: int
    rounds: list[tuple[OfHalf, OfHalf]]
    """In pairs: what the high half flips in the low one, and what that then adds to it."""
    high_part: OfHalf
    is_tabulated: bool = False

    @classmethod
    def of(cls, size: int, key: int) -> "_Network":
        low_bits = size.bit_length() // 2
        high_size = -(-size >> low_bits)
        mask, modulus = np.array((1 << low_bits) - 1), np.array(high_size)
        keys = splitmix64(key, 0, _ROUNDS).astype(np.uint32)

        def pair(low_key: Any, high_key: Any) -> tuple[OfHalf, OfHalf]:
            return (
                lambda high: _mixed(high % modulus, low_key) & mask,
                lambda low: _mixed(low, high_key) % modulus,
            )

        rounds = [pair(keys[i, ...], keys[i + 1, ...]) for i in range(0, _ROUNDS, 2)]
        return cls(low_bits, high_size, rounds, lambda high: high % modulus << low_bits)

    def tabulated(self) -> "_Network":
        """Return the same network, three times as fast: a half has few values to look up."""
        # Each round adds less than high_size to the high half.
        highs = np.arange(self.high_size * (len(self.rounds) + 1))
        lows = np.arange(1 << self.low_bits)
        rounds: Any = [(flip(highs).take, add(lows).take) for flip, add in self.rounds]
        return _Network(self.low_bits, self.high_size, rounds, self.high_part(highs).take, True)

    def __call__(self, places: Indices) -> Indices:
        high, low = places >> self.low_bits, places & ((1 << self.low_bits) - 1)
        for flip, add in self.rounds:
            low ^= flip(high)
            high += add(low)
        return self.high_part(high) | low


def _mixed(half: Indices, key: Any) -> Indices:
    x = half.astype(np.uint32) ^ key
    for multiplier, shift in _MIXING:
        x *= multiplier
        x ^= x >> shift
    return x.astype(np.int64)  # type: ignore[no-any-return]
