"""Turns the rows of a batch into one array for each column."""

import math
from collections.abc import Mapping
from typing import Any

import attrs
import numpy as np

from orchestra.dataset._columns import column_indices
from orchestra.dataset._context import Context
from orchestra.dataset._nested import is_nested
from orchestra.dataset._rows import NO_ROWS, Column, Rows, values
from orchestra.dataset._texts import Array, from_texts, narrowed, would_waste
from orchestra.dataset._values import stacked
from orchestra.errors import PipelineError

PadValues = Mapping[str, Any] | float | str
"""One value for every column, or one for each by name, with 0 for the others."""


@attrs.frozen
class Stacker:
    context: Context
    stage: str
    pad_values: PadValues | None = None

    def stack(self, rows: Rows, lengths: Mapping[str, int] | None = None) -> Rows:
        """Return one row. *lengths* are those to pad the first axis of some columns to."""
        if self.pad_values is not None:
            rows = self._padded(rows, self.pad_values, lengths or {})
        columns: list[Column] = [
            [self._stacked(rows, index) if isinstance(column, list) else narrowed(column)]
            for index, column in enumerate(rows.columns)
        ]
        return Rows(rows.names, columns, [rows.positions])

    def cut(self, rows: Rows, size: int) -> Rows:
        """Return all whole batches at once if the columns are arrays of numbers, or else none."""
        starts = range(0, len(rows) - size + 1, size)
        arrays = [c for c in rows.columns if isinstance(c, np.ndarray) and c.dtype.kind in "biufc"]
        if self.pad_values is not None or not 0 < len(arrays) == len(rows.columns):
            return NO_ROWS
        columns: list[Column] = [[each[at : at + size] for at in starts] for each in arrays]
        return Rows(rows.names, columns, [rows.positions[at : at + size] for at in starts])

    def _stacked(self, rows: Rows, index: int) -> Any:
        column = values(rows.columns[index])
        try:
            return stacked(column)
        except (ValueError, TypeError) as error:
            odd = next((i for i, value in enumerate(column) if value.shape != column[0].shape), 0)
            one, other = (self.context.name_rows(rows.positions[i]) for i in (0, odd))
            raise PipelineError(
                f"{self.stage} cannot stack the column {rows.names[index]!r}: {one} has shape "
                f"{column[0].shape} and {other} has shape {column[odd].shape}. Bring them to one "
                "shape in a map or a per_batch_map, or use padded_batch."
            ) from error

    def _padded(self, rows: Rows, pad_values: PadValues, lengths: Mapping[str, int]) -> Rows:
        if isinstance(pad_values, Mapping):
            column_indices(f"The pad_values of {self.stage}", list(pad_values), rows.names)
        columns = []
        for name, column in zip(rows.names, rows.columns, strict=True):
            fill = pad_values.get(name, 0) if isinstance(pad_values, Mapping) else pad_values
            try:
                columns.append(_padded_column(column, fill, lengths.get(name, 0)))
            except (ValueError, OverflowError) as error:
                raise PipelineError(
                    f"{self.stage} cannot pad the column {name!r} with {fill!r}: {error}. "
                    "Give a pad value of the column's type, or convert the column in a map."
                ) from error
        return Rows(rows.names, columns, rows.positions)


def _padded_column(column: Column, fill: Any, length: int) -> Column:
    if isinstance(column, np.ndarray) and not length:
        return column
    arrays = values(column)
    shapes = {array.shape for array in arrays}
    if len({len(shape) for shape in shapes}) > 1 or (len(shapes) == 1 and not length):
        return column
    first, *rest = map(max, zip(*shapes, strict=True))
    shape = (len(arrays), max(first, length), *rest)
    # An empty list has no type of its own, so NumPy's float64 for it must not count.
    dtypes = {array.dtype for array in arrays if array.size} or {arrays[0].dtype}
    if np.dtype(object) in dtypes and any(map(is_nested, arrays)):
        return column
    if kind := _kind_of_long_texts(arrays, math.prod(shape)):
        fill = np.array(fill or "").astype(kind).item()
        return from_texts(_filled(shape, fill, np.dtype(object), arrays).tolist())
    dtype = np.result_type(*dtypes)
    if dtype.kind in "US":
        fill = fill or ""
        dtype = np.result_type(dtype, np.asarray(fill).dtype)
    elif dtype.kind in "biu" and not _holds(dtype, fill):
        raise ValueError(f"{dtype} cannot hold it")
    return _filled(shape, fill, dtype, arrays)


def _kind_of_long_texts(arrays: list[Any], count: int) -> type | None:
    """Return `str` or `bytes` if the arrays hold such, and *count* may not fit in one width."""
    if not would_waste(arrays, count):
        return None
    return bytes if isinstance(next(a.item(0) for a in arrays if a.size), bytes) else str


def _filled(shape: tuple[int, ...], fill: Any, dtype: np.dtype[Any], arrays: list[Any]) -> Array:
    padded = np.full(shape, fill, dtype)
    for target, array in zip(padded, arrays, strict=True):
        target[tuple(map(slice, array.shape))] = array
    return padded


def _holds(dtype: np.dtype[Any], value: Any) -> bool:
    with np.errstate(invalid="ignore"):  # NaN and infinity
        return bool(np.array(value).astype(dtype) == value)
