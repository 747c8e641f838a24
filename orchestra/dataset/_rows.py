"""`Rows`: the run of rows that one stage hands to the next, column by column."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

Column = list[Any] | np.ndarray[Any, Any]
"""One value for each row: a list, or an array whose first axis runs over the rows."""

Position = Any
"""Where a row came from: its source position, or for a batch, the positions of its rows."""


class Rows:
    __slots__ = ("columns", "names", "positions")

    def __init__(
        self, names: tuple[str, ...], columns: list[Column], positions: Sequence[Position]
    ) -> None:
        self.names = names
        self.columns = columns
        self.positions = positions

    def __len__(self) -> int:
        return len(self.positions)


NO_ROWS = Rows((), [], ())


def values(column: Column) -> list[Any]:
    """Return a column's values. Those of a 1-d array are 0-d arrays, not NumPy scalars."""
    if isinstance(column, list):
        return column
    if column.ndim > 1:
        return list(column)
    return [column[index, ...] for index in range(len(column))]


def joined(parts: list[Rows]) -> Rows:
    """Return the rows of all *parts*, which have the same columns, as one run."""
    parts = [part for part in parts if part]
    if len(parts) <= 1:
        return parts[0] if parts else NO_ROWS
    columns = [_joined_column(each) for each in zip(*(p.columns for p in parts), strict=True)]
    return Rows(parts[0].names, columns, _joined_positions([part.positions for part in parts]))


def source_positions(position: Position) -> Sequence[int]:
    """Return the positions of all the source rows that went into one row."""
    if isinstance(position, range):
        return position
    if isinstance(position, int):
        return range(position, position + 1)
    return position if set(map(type, position)) == {int} else list(_flattened(position))


def first_position(position: Position) -> int:
    while not isinstance(position, int):
        position = position[0]
    return position


def _flattened(positions: Sequence[Position]) -> Iterator[int]:
    for position in positions:
        yield from source_positions(position)


def _joined_column(parts: tuple[Column, ...]) -> Column:
    arrays = [part for part in parts if isinstance(part, np.ndarray)]
    if len(arrays) == len(parts) and len({(a.dtype, a.shape[1:]) for a in arrays}) == 1:
        return np.concatenate(arrays)
    return [value for part in parts for value in values(part)]


def _joined_positions(parts: list[Sequence[Position]]) -> Sequence[Position]:
    ranges = [part for part in parts if isinstance(part, range)]
    if len(ranges) == len(parts) and [r.stop for r in ranges[:-1]] == [r.start for r in ranges[1:]]:
        return range(ranges[0].start, ranges[-1].stop)
    return [position for part in parts for position in part]
