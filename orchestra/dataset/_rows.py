"""`Rows`: the run of rows that one stage hands to the next, column by column."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from orchestra.dataset._positions import Position, joined_positions

Column = list[Any] | np.ndarray[Any, Any]
"""One value for each row: a list, or an array whose first axis runs over the rows."""

_OBJECT_BYTES = 120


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

    def __getitem__(self, which: slice) -> "Rows":
        return Rows(self.names, [column[which] for column in self.columns], self.positions[which])

    def at(self, indices: list[int]) -> "Rows":
        columns: list[Column] = [
            [column[i] for i in indices] if isinstance(column, list) else column[indices]
            for column in self.columns
        ]
        return Rows(self.names, columns, [self.positions[index] for index in indices])

    def copy(self) -> "Rows":
        """Return rows that a later stage may change in place."""
        columns: list[Column] = [
            [value.copy() for value in column] if isinstance(column, list) else column.copy()
            for column in self.columns
        ]
        return Rows(self.names, columns, self.positions)

    @property
    def nbytes(self) -> int:
        """About the memory that the values take."""
        return sum(
            sum(getattr(value, "nbytes", 0) + _OBJECT_BYTES for value in column)
            if isinstance(column, list)
            else column.nbytes
            for column in self.columns
        )


NO_ROWS = Rows((), [], ())


def blank(positions: Sequence[Position]) -> Rows:
    """Return rows that are another rank's. They have no columns, or among others' rows, None."""
    return Rows((), [], positions)


def values(column: Column) -> list[Any]:
    """Return a column's values. Those of a 1-d array are 0-d arrays, not NumPy scalars."""
    if isinstance(column, list):
        return column
    if column.ndim > 1:
        return list(column)
    return [column[index, ...] for index in range(len(column))]


def only_values(row: Rows) -> list[Any]:
    """Return the values of a run of one row."""
    return [column[0] if isinstance(column, list) else column[0, ...] for column in row.columns]


def joined(parts: list[Rows]) -> Rows:
    """Return the rows of all *parts*, which have the same columns, as one run."""
    parts = [part for part in parts if part]
    if len(parts) <= 1:
        return parts[0] if parts else NO_ROWS
    names = next((part.names for part in parts if part.names), ())
    filled = (part.columns or [[None] * len(part)] * len(names) for part in parts)
    columns = [_joined_column(each) for each in zip(*filled, strict=True)]
    return Rows(names, columns, joined_positions([part.positions for part in parts]))


def _joined_column(parts: tuple[Column, ...]) -> Column:
    arrays = [part for part in parts if isinstance(part, np.ndarray)]
    if len(arrays) == len(parts) and len({(a.dtype, a.shape[1:]) for a in arrays}) == 1:
        return np.concatenate(arrays)
    return [value for part in parts for value in values(part)]
