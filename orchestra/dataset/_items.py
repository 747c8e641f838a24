"""Turns the items of a user's source into columns."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import attrs
import numpy as np

from orchestra.dataset._nested import copied
from orchestra.dataset._positions import Position
from orchestra.dataset._rows import Column, Rows
from orchestra.dataset._values import as_array

OPAQUE_NAMES = ("row",)
_MOST_PACKED_BYTES = 1024
"""A row that a later stage holds keeps those alive that were joined with it."""
_LONE_VALUES: dict[type, Callable[[Any], Any]] = {
    np.ndarray: copied,
    **dict.fromkeys((bool, int, float, str, np.int64, np.float32, np.float64), np.array),
}


def default_names(count: int) -> tuple[str, ...]:
    return tuple(f"column_{index}" for index in range(count))


@attrs.frozen
class Layout:
    """How items become rows. *opaque* items stay whole and untouched, for a collator."""

    names: tuple[str, ...] | None = None
    opaque: bool = False


class ItemReader:
    """Collects items as rows. Without given names, the first item decides the columns."""

    def __init__(self, layout: Layout) -> None:
        self.names = OPAQUE_NAMES if layout.opaque else layout.names
        self._opaque = layout.opaque

    def row(self, item: Any) -> Any:
        """Return the item's values as arrays of their own.

        They are copies, so that a generator may reuse a buffer and a map may work in place.
        """
        if self._opaque:
            return item
        if (own := _LONE_VALUES.get(type(item))) and self.names and len(self.names) == 1:
            return (own(item),)
        if type(item) is not tuple or self.names is None or len(item) != len(self.names):
            item = self._values(item)
        return list(map(_owned, item))

    def read(self, items: Iterable[Any], rows: list[Any]) -> None:
        """Append a row for each item. After an error, *rows* has those that came before it."""
        for item in items:
            rows.append(self.row(item))

    def unpacked(self, row: Any) -> Any:
        """Return one of the rows that `read` gave, as `row` gives it."""
        return row

    def rows(self, rows: list[Any], positions: Sequence[Position]) -> Rows:
        columns: list[Column] = [rows] if self._opaque else list(map(list, zip(*rows, strict=True)))
        return Rows(self.names or (), columns, positions)

    def _values(self, item: Any) -> Sequence[Any]:
        if isinstance(item, Mapping):
            self.names = self.names or tuple(item)
            if missing := [name for name in self.names if name not in item]:
                raise ValueError(
                    f"the item lacks {missing}; it has {list(item)}. Give every item the same "
                    "keys, or name the shared ones in column_names."
                )
            return [item[name] for name in self.names]
        is_row = isinstance(item, tuple) or (isinstance(item, list) and len(self.names or ()) > 1)
        found = item if is_row else (item,)
        self.names = self.names or default_names(len(found))
        if len(found) != len(self.names):
            raise ValueError(
                f"the item has {len(found)} value(s), but the columns are {list(self.names)}. "
                "Give a tuple with one value for each column."
            )
        return found


class PackingReader(ItemReader):
    """For many items at once. Small lone arrays of one form are kept as bytes, and then joined.

    That takes the place of both their copies and their stacking.
    """

    _dtype: Any = None
    _shape: tuple[int, ...] = ()

    def read(self, items: Iterable[Any], rows: list[Any]) -> None:
        array, dtype, shape, append = np.ndarray, self._dtype, self._shape, rows.append
        for item in items:
            if type(item) is array and item.dtype is dtype and item.shape == shape:
                append(item.tobytes())
                continue
            append(self.row(item))
            if dtype is None and self._may_pack(item):
                dtype, shape = self._dtype, self._shape = item.dtype, item.shape

    def unpacked(self, row: Any) -> Any:
        return (self._joined([row])[0, ...],) if type(row) is bytes else row

    def rows(self, rows: list[Any], positions: Sequence[Position]) -> Rows:
        if rows:
            with suppress(TypeError):  # some are not bytes
                return Rows(self.names or (), [self._joined(rows)], positions)
        return super().rows(list(map(self.unpacked, rows)), positions)

    def _joined(self, rows: list[bytes]) -> Any:
        return np.frombuffer(bytearray(b"".join(rows)), self._dtype).reshape(
            len(rows), *self._shape
        )

    @staticmethod
    def _may_pack(item: Any) -> bool:
        is_plain = type(item) is np.ndarray and item.dtype.kind in "biufc" and item.dtype.isnative
        return is_plain and 0 < item.nbytes <= _MOST_PACKED_BYTES


def _owned(value: Any) -> Any:
    if type(value) is np.ndarray:
        return copied(value) if value.dtype.hasobject else value.copy()
    if type(value) in _LONE_VALUES:
        return np.array(value)
    array = as_array(value)
    is_shared = array is value or array.base is not None or array.dtype.hasobject
    return copied(array) if is_shared else array
