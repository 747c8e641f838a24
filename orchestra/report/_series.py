"""Keeps what is shown of a long run small, without losing its extremes."""

from array import array
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
T = TypeVar("T")

_HELD_POINTS = 1 << 14
_LONGEST_TEXT = 400


def thinned(steps: Floats, values: Floats, points: int) -> tuple[Floats, Floats]:
    """Return at most about *points*: the ends, and the extremes of each equal range of steps.

    A range with values that are not finite also keeps the first of those, which breaks the line.
    """
    if len(steps) <= points:
        return steps, values
    is_finite = np.isfinite(values)
    ranges = max(1, points // (2 if is_finite.all() else 3))
    edges = np.linspace(steps[0], steps[-1], ranges, endpoint=False)
    starts = np.unique(np.append(0, np.searchsorted(steps, edges)))
    starts = starts[starts < len(steps)]
    lengths = np.diff(starts, append=len(steps))
    finite = np.where(is_finite, values, np.nan)
    kept = [np.array([0, len(steps) - 1]), _first_in_each(~is_finite, starts)]
    for extreme in (np.fmin, np.fmax):
        is_extreme = finite == np.repeat(extreme.reduceat(finite, starts), lengths)
        kept.append(_first_in_each(is_extreme, starts))
    indices = np.unique(np.concatenate(kept))
    return steps[indices], values[indices]


def _first_in_each(flags: NDArray[np.bool_], starts: NDArray[np.intp]) -> NDArray[np.intp]:
    flagged = np.flatnonzero(flags)
    places = np.searchsorted(flagged, starts)
    return flagged[places[places < len(flagged)]]


def averaged(steps: Floats, values: Floats, width: int) -> tuple[Floats, Floats]:
    """Return the mean of the finite values among each *width* steps."""
    starts = np.arange(0, len(steps), width)
    is_finite = np.isfinite(values)
    middles = (starts + np.minimum(starts + width, len(steps)) - 1) // 2
    with np.errstate(all="ignore"):
        sums = np.add.reduceat(np.where(is_finite, values, 0), starts)
        return steps[middles], sums / np.add.reduceat(is_finite, starts, dtype=np.intp)


class Series:
    """A curve that *thins* itself as it grows, since a run may log many values at every step."""

    def __init__(self, *, thins: bool = True) -> None:
        self._steps, self._values = array("d"), array("d")
        self._thins = thins

    def extend(self, steps: list[Any], values: list[Any]) -> None:
        self._steps.fromlist(steps)
        self._values.fromlist(values)
        if self._thins and len(self._steps) > _HELD_POINTS:
            kept = thinned(*self.points(), _HELD_POINTS // 4)
            self._steps, self._values = (array("d", each.tobytes()) for each in kept)

    def points(self) -> tuple[Floats, Floats]:
        """Return views, which must be gone before the curve grows."""
        return np.asarray(self._steps), np.asarray(self._values)


class Sample(Generic[T]):
    """At most *size* items, evenly spaced among all that were added."""

    def __init__(self, size: int) -> None:
        self.items: list[T] = []
        self.total = 0
        self._size, self._stride = size, 1

    def extend(self, items: list[T]) -> None:
        self.items += items[-self.total % self._stride :: self._stride]
        self.total += len(items)
        while len(self.items) > self._size:
            self.items, self._stride = self.items[::2], 2 * self._stride


def clipped(text: str, length: int = _LONGEST_TEXT) -> str:
    return text if len(text) <= length else f"{text[: length - 1]}…"
