"""The curves of what a run logged."""

from collections import defaultdict
from itertools import chain, compress
from typing import Any

from orchestra.journal import EventLine
from orchestra.report._series import Series

MOST_METRICS = 48
# The steps have these, and speeds describe the machine rather than the model.
_OF_EVERY_STEP = frozenset({"loss", "learning_rate"})
_SPEEDS = ("_runtime", "_samples_per_second", "_steps_per_second")


class Metrics:
    def __init__(self) -> None:
        self.series: dict[str, Series] = {}
        self.has_more = False
        """Whether there were more names than the page has charts for."""

    def add(self, logs: list[EventLine]) -> None:
        alike = defaultdict(list)
        for log in logs:
            alike[log.data["source"]].append(log.data)
        alike.pop("summary", None)
        points: dict[str, list[tuple[list[int], list[Any]]]] = defaultdict(list)
        for source, entries in alike.items():
            for name in dict.fromkeys(chain.from_iterable(entry["logs"] for entry in entries)):
                if _is_charted(name, source) and self._has_room_for(name):
                    steps, values = _points(entries, name)
                    if steps:
                        points[name].append((steps, values))
                        self.series.setdefault(name, Series())
        for name, parts in points.items():
            self.series[name].extend(*_merged(parts))

    def _has_room_for(self, name: str) -> bool:
        has_room = name in self.series or len(self.series) < MOST_METRICS
        self.has_more |= not has_room
        return has_room


def _is_charted(name: str, source: str) -> bool:
    if name == "epoch" or (source == "training" and name in _OF_EVERY_STEP):
        return False
    return source != "evaluation" or not name.endswith(_SPEEDS)


def is_number(value: Any) -> bool:
    return type(value) is float or (isinstance(value, int) and value.bit_length() < 1000)


def _points(entries: list[dict[str, Any]], name: str) -> tuple[list[int], list[Any]]:
    steps = [entry["step"] for entry in entries]
    values = [entry["logs"].get(name) for entry in entries]
    if set(map(type, values)) == {float}:
        return steps, values
    are_numbers = list(map(is_number, values))
    return list(compress(steps, are_numbers)), list(compress(values, are_numbers))


def _merged(parts: list[tuple[list[int], list[Any]]]) -> tuple[list[int], list[Any]]:
    if len(parts) == 1:
        return parts[0]
    pairs = [pair for part in parts for pair in zip(*part, strict=True)]
    pairs.sort(key=lambda pair: pair[0])
    return [step for step, _ in pairs], [value for _, value in pairs]
