"""Sources that can be read at any index, and so are shuffled in full and seek in constant time."""

from abc import abstractmethod
from typing import Any

import attrs
import numpy as np

from orchestra.dataset._items import OPAQUE_NAMES, ItemReader, Layout
from orchestra.dataset._order import SourceOrder, as_ints
from orchestra.dataset._permutation import Indices
from orchestra.dataset._plan import Context, Cursor, Node
from orchestra.dataset._rows import NO_ROWS, Column, Rows


@attrs.frozen(eq=False, slots=False, kw_only=True)
class IndexedSource(Node):
    op = "indexed"
    shuffle: bool
    limit: int | None = None

    @abstractmethod
    def length(self) -> int: ...

    def size(self) -> int:
        return min(self.length(), self.limit or self.length())

    def settings(self) -> dict[str, Any]:
        return {"rows": self.length(), "shuffle": self.shuffle, "num_samples": self.limit}


@attrs.frozen(eq=False, slots=False, kw_only=True)
class ArraySource(IndexedSource):
    names: tuple[str, ...]
    arrays: tuple[np.ndarray[Any, Any], ...]

    def length(self) -> int:
        return len(self.arrays[0])

    def open(self, context: Context) -> Cursor:
        return _ArrayCursor(self, context)


@attrs.frozen(eq=False, slots=False, kw_only=True)
class ItemSource(IndexedSource):
    items: Any
    layout: Layout

    def length(self) -> int:
        return len(self.items)

    def open(self, context: Context) -> Cursor:
        return _ItemCursor(self, context)


class _IndexedCursor(Cursor):
    def __init__(self, node: IndexedSource, context: Context) -> None:
        self._size = node.size()
        self._order = context.order = SourceOrder(
            node.length(), max(1, self._size), context.seed if node.shuffle else None
        )
        self._pass = self._offset = 0

    def begin(self, pass_index: int) -> None:
        self._pass, self._offset = pass_index, 0

    def take(self, count: int) -> Rows:
        start = self._offset
        stop = min(start + count, self._size)
        if start == stop:
            return NO_ROWS
        first = self._pass * self._size
        indices = self._order.indices(self._pass, start, stop)
        rows = self._read(indices, range(first + start, first + stop))
        self._offset = stop
        return rows

    def skip(self, count: int) -> int:
        count = min(count, self._size - self._offset)
        self._offset += count
        return count

    def state(self) -> dict[str, Any]:
        return {"offset": self._offset}

    def restore(self, pass_index: int, state: dict[str, Any]) -> None:
        self.begin(pass_index)
        self._offset = state["offset"]

    @abstractmethod
    def _read(self, indices: Indices | range, positions: range) -> Rows: ...


class _ArrayCursor(_IndexedCursor):
    def __init__(self, node: ArraySource, context: Context) -> None:
        super().__init__(node, context)
        self._node = node

    def _read(self, indices: Indices | range, positions: range) -> Rows:
        # Always copies, so that a map or a model that works in place leaves the source alone.
        arrays = self._node.arrays
        columns: list[Column]
        if isinstance(indices, range):
            columns = [array[indices.start : indices.stop].copy() for array in arrays]
        else:
            # take() is twice as fast as indexing, but first copies a strided array whole.
            columns = [a.take(indices, 0) if a.flags.c_contiguous else a[indices] for a in arrays]
        return Rows(self._node.names, columns, positions)


class _ItemCursor(_IndexedCursor):
    def __init__(self, node: ItemSource, context: Context) -> None:
        super().__init__(node, context)
        self._items = node.items
        self._reader = ItemReader(node.layout)
        self._context = context
        self._is_opaque = node.layout.opaque
        is_builtin = type(node.items) in (list, tuple, range, np.ndarray)
        self._draws = None if is_builtin else context.draws("source")

    def begin(self, pass_index: int) -> None:
        super().begin(pass_index)
        if self._draws:
            self._draws.begin(pass_index)

    def skip(self, count: int) -> int:
        count = min(count, self._size - self._offset)
        if self._draws is None:
            return super().skip(count)
        # Earlier rows of the last block advance the generators, so those are read after all.
        replayed = min(count, (self._offset + count) % self._draws.block)
        super().skip(count - replayed)
        self.take(replayed)
        return count

    def state(self) -> dict[str, Any]:
        return {**super().state(), "draws": self._draws.state(self._offset) if self._draws else {}}

    def restore(self, pass_index: int, state: dict[str, Any]) -> None:
        super().restore(pass_index, state)
        if self._draws:
            self._draws.restore(state.get("draws", {}), self._offset)

    def _read(self, indices: Indices | range, positions: range) -> Rows:
        wanted, items = as_ints(indices), self._items
        if self._draws is None and self._is_opaque:
            return Rows(OPAQUE_NAMES, [list(map(items.__getitem__, wanted))], positions)
        row, count = self._reader.row, len(wanted)
        spans = self._draws.spans(self._offset, count) if self._draws else [(0, count)]
        rows: list[Any] = []
        try:
            for start, stop in spans:
                for index in wanted[start:stop]:
                    rows.append(row(items[index]))
        except Exception as error:
            raise self._context.failure("The source", positions[len(rows)], error) from error
        return Rows(self._reader.names or (), self._reader.columns(rows), positions)
