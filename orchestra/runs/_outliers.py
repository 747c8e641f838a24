"""Finds the losses that are not finite, or that stand out from those around them."""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

Floats = NDArray[np.float64]

_REACH = 12
_NOISE_STEPS = 128
_CHUNK = 1 << 15
_LEAST_DEVIATIONS = 5.0
_DEVIATION_PER_MAD = 1.4826


class Outlier(NamedTuple):
    at: int
    """An index into the losses."""
    usual: float | None
    """The median of its neighbours. A loss that is not finite has none."""
    length: int
    """How many steps in a row were as bad. A spike is their peak, and otherwise it is the first."""


def outliers_of(losses: Floats, count: int) -> list[Outlier]:
    """Return the worst first. Losses that are not finite take at most half of the places."""
    is_finite = np.isfinite(losses)
    starts, stops = (each[: -(-count // 2)].tolist() for each in _stretches(~is_finite))
    broken = [Outlier(start, None, stop - start) for start, stop in zip(starts, stops, strict=True)]
    with np.errstate(all="ignore"):
        spikes = _spikes(losses[is_finite], count - len(broken))
    places = np.flatnonzero(is_finite)
    return broken + [spike._replace(at=int(places[spike.at])) for spike in spikes]


def _spikes(losses: Floats, count: int) -> list[Outlier]:
    if len(losses) < 3:
        return []
    usual = _usual(losses)
    rise = losses - usual
    rise /= _noise(rise) + 0.01 * np.abs(usual) + 1e-12
    starts, stops = _stretches(rise >= _LEAST_DEVIATIONS)
    if not len(starts):
        return []
    worst = np.argsort(-np.fmax.reduceat(rise, starts), kind="stable")[:count]
    found = []
    for start, stop in zip(starts[worst].tolist(), stops[worst].tolist(), strict=True):
        peak = start + int(rise[start:stop].argmax())
        found.append(Outlier(peak, float(usual[peak]), stop - start))
    return found


def _usual(losses: Floats) -> Floats:
    """A centred median follows a falling loss exactly, so the first steps do not stand out.

    It would also follow a jump that lasts, which the median of the steps before does not.
    """
    padded = np.pad(np.pad(losses, (0, _REACH), "reflect"), (2 * _REACH + 1, 0), "edge")
    windows = sliding_window_view(padded, 2 * _REACH + 1)
    medians = np.empty(len(windows))
    for start in range(0, len(windows), _CHUNK):
        medians[start : start + _CHUNK] = np.sort(windows[start : start + _CHUNK])[:, _REACH]
    return np.minimum(medians[_REACH + 1 :], medians[: len(losses)])


def _noise(rise: Floats) -> Floats:
    """Estimate each step's standard deviation. The floor is for a loss that has all but settled."""
    padded = np.pad(np.abs(rise), (0, -len(rise) % _NOISE_STEPS), "symmetric")
    local = _DEVIATION_PER_MAD * np.median(padded.reshape(-1, _NOISE_STEPS), axis=1)
    noise: Floats = np.repeat(np.maximum(local, np.median(local)), _NOISE_STEPS)
    return noise[: len(rise)]


def _stretches(flags: NDArray[np.bool_]) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    edges = np.flatnonzero(np.diff(flags, prepend=False, append=False))
    return edges[::2], edges[1::2]
