"""Consecutive rows, stacked on a new first axis."""

from collections.abc import Callable
from numbers import Integral
from typing import Any

import attrs
import numpy as np

from orchestra.dataset._plan import (
    Context,
    Cursor,
    Operation,
    OperationCursor,
    column_indices,
    takes_rng,
    with_outputs,
)
from orchestra.dataset._rows import NO_ROWS, Column, Rows, joined, values
from orchestra.dataset._stages.map import listed
from orchestra.errors import PipelineError


@attrs.frozen
class BatchInfo:
    """Which batch a `batch_size` callable or a `per_batch_map` is asked about."""

    _epoch_num: int
    _batch_num: int

    def get_batch_num(self) -> int:
        """Return the batch's number within its pass, from 0."""
        return self._batch_num

    def get_epoch_num(self) -> int:
        """Return the number of passes that this batch operation has finished."""
        return self._epoch_num


@attrs.frozen(eq=False, slots=False)
class Batch(Operation):
    op = "batch"
    batch_size: int | Callable[[BatchInfo], int]
    drop_remainder: bool
    per_batch_map: Callable[..., Any] | None = None
    input_columns: tuple[str, ...] | None = None
    output_columns: tuple[str, ...] | None = None

    def size(self) -> int | None:
        rows = self.input.size()
        if rows is None or callable(self.batch_size):
            return None
        return rows // self.batch_size if self.drop_remainder else -(-rows // self.batch_size)

    def is_batched(self) -> bool:
        return True

    def settings(self) -> dict[str, Any]:
        size = "callable" if callable(self.batch_size) else self.batch_size
        settings: dict[str, Any] = {"batch_size": size, "drop_remainder": self.drop_remainder}
        if self.per_batch_map:
            settings.update(inputs=listed(self.input_columns), outputs=listed(self.output_columns))
        return settings

    def open(self, context: Context) -> Cursor:
        return BatchCursor(self, context)


class BatchCursor(OperationCursor):
    def __init__(self, node: Batch, context: Context) -> None:
        super().__init__(node, context)
        self._node = node
        self._stage = context.name_stage("batch")
        if callable(node.batch_size):
            self._size_draws = context.draws(f"{self._stage} size", batched=True)
        if node.per_batch_map:
            self._map_draws = context.draws(self._stage, batched=True)
            self._wants_rng = takes_rng(node.per_batch_map)
        self._pass = self._number = 0

    def begin(self, pass_index: int) -> None:
        self._input.begin(pass_index)
        self._pass, self._number = pass_index, 0

    def take(self, count: int) -> Rows:
        if count == 1:
            return self._next_batch()
        batches: list[Rows] = []
        while len(batches) < count and (batch := self._next_batch()):
            batches.append(batch)
        return joined(batches)

    def skip(self, count: int) -> int:
        size = self._node.batch_size
        if callable(size):
            return super().skip(count)
        whole, rest = divmod(self._input.skip(count * size), size)
        skipped = whole + (rest > 0 and not self._node.drop_remainder)
        self._number += skipped
        return skipped

    def state(self) -> dict[str, Any]:
        return {"number": self._number, "input": self._input.state()}

    def restore(self, pass_index: int, state: dict[str, Any]) -> None:
        self._input.restore(pass_index, state["input"])
        self._pass, self._number = pass_index, state["number"]

    def _next_batch(self) -> Rows:
        size = self._node.batch_size
        if callable(size):
            # The callable is asked only once the batch is known to have a first row.
            first = self._input.take(1)
            if not first:
                return NO_ROWS
            size = self._ask_size(size, first)
            rows = joined([first, self._input.take(size - 1)]) if size > 1 else first
        else:
            rows = self._input.take(size)
        if len(rows.positions) < (size if self._node.drop_remainder else 1):
            return NO_ROWS
        batch = self._assemble(rows)
        self._number += 1
        return batch

    def _assemble(self, rows: Rows) -> Rows:
        if self._node.per_batch_map:
            rows = self._mapped(self._node.per_batch_map, rows)
        stacked: list[Column] = [
            [self._stacked(rows, index) if type(column) is list else column]
            for index, column in enumerate(rows.columns)
        ]
        return Rows(rows.names, stacked, [rows.positions])

    def _ask_size(self, ask: Callable[[BatchInfo], int], first: Rows) -> int:
        self._size_draws.begin(self._pass)
        try:
            for _ in self._size_draws.spans(self._number, 1):
                size: object = ask(BatchInfo(self._pass, self._number))
        except Exception as error:
            title = f"The batch_size of {self._stage}"
            raise self._context.failure(title, first.positions, error) from error
        if isinstance(size, bool) or not isinstance(size, Integral) or int(size) < 1:
            raise PipelineError(
                f"The batch_size of {self._stage} returned {size!r} for batch {self._number}. "
                "It must return a positive int."
            )
        return int(size)

    def _mapped(self, function: Callable[..., Any], rows: Rows) -> Rows:
        title = f"The per_batch_map of {self._stage}"
        inputs = column_indices(title, self._node.input_columns or rows.names, rows.names)
        arguments = [values(rows.columns[index]) for index in inputs]
        keywords = {}
        if self._wants_rng:
            keywords["rng"] = next(self._context.generators(self._stage, [rows.positions]))
        self._map_draws.begin(self._pass)
        try:
            for _ in self._map_draws.spans(self._number, 1):
                result = function(*arguments, BatchInfo(self._pass, self._number), **keywords)
            outputs = _as_columns(result, len(self._node.output_columns or inputs), len(rows))
        except Exception as error:
            raise self._context.failure(title, rows.positions, error) from error
        return with_outputs(title, rows, inputs, self._node.output_columns, outputs)

    def _stacked(self, rows: Rows, index: int) -> Any:
        column = rows.columns[index]
        try:
            stacked = np.array(column)  # several times as fast as np.stack
            # np.array would keep 0-d object arrays as the elements, not unwrap them.
            return np.stack(list(column)) if stacked.dtype.hasobject else stacked
        except (ValueError, TypeError) as error:
            odd = next((i for i, value in enumerate(column) if value.shape != column[0].shape), 0)
            one, other = (self._context.name_rows(rows.positions[i]) for i in (0, odd))
            raise PipelineError(
                f"{self._stage} cannot stack the column {rows.names[index]!r}: {one} has shape "
                f"{column[0].shape} and {other} has shape {column[odd].shape}. "
                "Bring them to one shape in a map or a per_batch_map."
            ) from error


def _as_columns(result: Any, column_count: int, row_count: int) -> list[Column]:
    is_container = isinstance(result, tuple) or (isinstance(result, list) and column_count > 1)
    columns: list[Column] = []
    for column in result if is_container else [result]:
        if len(column) != row_count:
            raise ValueError(
                f"it was given {row_count} rows and returned a column of {len(column)}. "
                "Return as many rows as it gets."
            )
        columns.append(column if type(column) is np.ndarray else list(map(np.asarray, column)))
    return columns
