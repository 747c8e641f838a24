"""The values of a run's knobs, by the step from which they held."""

from collections import defaultdict
from collections.abc import Iterator
from math import isfinite, nan
from typing import Any

import numpy as np

from orchestra.journal import EventLine
from orchestra.report._metrics import is_number
from orchestra.report._series import Sample, Series
from orchestra.report._steps import Steps

_MARKS_OF_A_KNOB = 40


class Knobs:
    def __init__(self, steps: Steps) -> None:
        self._steps = steps
        self.changes: dict[str, Sample[tuple[float, Any]]] = {}
        self._pending: list[EventLine] = []
        """The changes whose batch no step has taken yet."""
        self._first: dict[str, Any] = {}
        self._series: dict[str, Series] = defaultdict(Series)

    def start(self, values: dict[str, Any]) -> None:
        self._first = {**values, **self._first}

    def add(self, changes: list[EventLine]) -> None:
        changes, self._pending = self._pending + changes, []
        batches = np.array([change.data["from_batch"] for change in changes], float)
        steps = self._steps.taking(batches, np.array([change.time for change in changes]))
        by_name = defaultdict(list)
        for step, change in zip(steps.tolist(), changes, strict=True):
            if isfinite(step):
                by_name[change.data["name"]].append((step, change.data["value"]))
            else:
                self._pending.append(change)
        for name, pairs in by_name.items():
            self.changes.setdefault(name, Sample(_MARKS_OF_A_KNOB)).extend(pairs)
            values = [value if is_number(value) else nan for _, value in pairs]
            self._series[name].extend([step for step, _ in pairs], values)

    def curves(self) -> Iterator[tuple[str, tuple[Any, Any]]]:
        """Yield those of the knobs that were set to numbers, from the first step to the last."""
        for name, series in self._series.items():
            steps, values = series.points()
            if np.isfinite(values).any():
                numbers = self._steps.numbers
                if is_number(first := self._first.get(name, "")) and steps[0] > numbers[0]:
                    steps, values = np.append(numbers[0], steps), np.append(float(first), values)
                yield name, (np.append(steps, numbers[-1]), np.append(values, values[-1]))
