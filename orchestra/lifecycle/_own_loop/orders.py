"""Gives a shuffle that a resume runs again the order from which it began the first time."""

from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np

from orchestra.codec import is_tensor

# The search runs around each loop, so it keeps out of long containers, such as a replay buffer.
_ITEMS, _DEPTH = 256, 4


class Orders:
    """An *order* is a vector of integers, or a list of integers or strings, among the parts."""

    def __init__(self, parts: Mapping[str, Any]) -> None:
        self._parts = parts
        self._before: dict[str, Any] = {}
        self.shuffled: dict[str, dict[str, Any]] = {}
        """For each stretch, the orders that it shuffled, as they were at its start."""

    def begin(self) -> None:
        self._before = {path: each.copy() for path, each in self._now().items()}

    def end(self, stretch: str) -> None:
        before, now, self._before = self._before, self._now(), {}
        for path in before.keys() & now.keys():
            if _is_shuffled(before[path], now[path]):
                for other, orders in self.shuffled.items():
                    if other.startswith("after") and stretch.startswith("after"):
                        orders.pop(path, None)  # or there would be a copy for each loop
                self.shuffled.setdefault(stretch, {})[path] = before[path]
        self.shuffled = {name: orders for name, orders in self.shuffled.items() if orders}

    def rewind(self, stretch: str) -> None:
        if saved := self.shuffled.get(stretch):
            for path, order in self._now().items():
                if path in saved and len(saved[path]) == len(order):
                    order[:] = saved[path]

    def _now(self) -> dict[str, Any]:
        return dict(_orders_in(self._parts, "parts", _DEPTH))


def _orders_in(value: Any, path: str, depth: int) -> Iterator[tuple[str, Any]]:
    if (order := _as_order(value)) is not None:
        yield path, order
    elif depth and isinstance(value, Mapping):
        for key, each in islice(value.items(), _ITEMS):
            yield from _orders_in(each, f"{path}[{key!r}]", depth - 1)
    elif depth and isinstance(value, list | tuple) and len(value) <= _ITEMS:
        for index, each in enumerate(value):
            yield from _orders_in(each, f"{path}[{index}]", depth - 1)


def _as_order(value: Any) -> Any:
    if type(value) is list:
        return value if all(type(each) in (int, str) for each in value) else None
    if is_tensor(value) and str(value.dtype) in ("torch.int32", "torch.int64"):
        value = value.numpy() if value.is_cpu and str(value.layout) == "torch.strided" else None
    is_vector = type(value) is np.ndarray and value.ndim == 1 and value.flags.writeable
    return value if is_vector and value.dtype.kind in "iu" else None


def _is_shuffled(before: Any, now: Any) -> bool:
    if isinstance(before, list) or isinstance(now, list):
        return list(before) != list(now) and Counter(before) == Counter(now)
    return not np.array_equal(before, now) and np.array_equal(np.sort(before), np.sort(now))
