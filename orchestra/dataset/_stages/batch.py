"""Consecutive rows as one batch."""

from collections.abc import Callable, Iterator
from numbers import Integral
from typing import Any

import attrs

from orchestra.dataset._context import Context
from orchestra.dataset._feedback.knob import Knob, KnobUse, knob_setting
from orchestra.dataset._plan import Cursor, Operation, OperationCursor, one_by_one
from orchestra.dataset._rows import NO_ROWS, Rows, blank, joined
from orchestra.dataset._stages.stacking import PadValues, Stacker
from orchestra.errors import PipelineError
from orchestra.support import checks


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


BatchSize = int | Callable[[BatchInfo], int] | Knob


@attrs.frozen(eq=False, slots=False)
class Batch(Operation):
    op = "batch"
    batch_size: BatchSize
    drop_remainder: bool
    pad_values: PadValues | None = None

    def fixed_size(self) -> int | None:
        return self.batch_size if isinstance(self.batch_size, int) else None

    def size(self) -> int | None:
        rows, size = self.input.size(), self.fixed_size()
        if rows is None or size is None:
            return None
        return rows // size if self.drop_remainder else -(-rows // size)

    def knob_uses(self) -> list[KnobUse]:
        size = self.batch_size
        return [KnobUse(size, check_size)] if isinstance(size, Knob) else []

    def is_batched(self) -> bool:
        return True

    def settings(self) -> dict[str, Any]:
        size: Any = "callable" if callable(self.batch_size) else self.batch_size
        size = knob_setting(size) if isinstance(size, Knob) else size
        padding = {} if self.pad_values is None else {"pad_values": repr(self.pad_values)}
        return {"batch_size": size, "drop_remainder": self.drop_remainder, **padding}

    def runs_user_code_inline(self) -> bool:
        return callable(self.batch_size)

    def open(self, context: Context) -> Cursor:
        return BatchCursor(self, context)


def check_size(name: str, size: object) -> int:
    return checks.whole(name, size, 1)


class BatchCursor(OperationCursor):
    """Gathers each batch's rows. A subclass may assemble them in another way than stacking."""

    def __init__(self, node: Batch, context: Context) -> None:
        super().__init__(node.input.open_measured(context), context)
        self._node = node
        self._share = context.shares.get(id(node))
        self._stage = context.name_stage("batch")
        self.stacker = Stacker(context, self._stage, node.pad_values)
        if callable(node.batch_size):
            self._size_rng = context.global_rng(
                f"{self._stage} size", node.batch_size, batched=True
            )
        self._size_in_bulk = node.fixed_size() if context.reads_in_bulk else None
        self._pass = self._number = 0
        self._salvaged = NO_ROWS

    def begin(self, pass_index: int) -> None:
        self._input.begin(pass_index)
        self._pass, self._number = pass_index, 0

    def take(self, count: int) -> Rows:
        if count == 1:
            return self._next_batch()
        batches: list[Rows] = []
        try:
            size = self._size_in_bulk
            for batch in (
                self._in_bulk(size, count) if size else one_by_one(self._next_batch, count)
            ):
                batches.append(batch)
        except PipelineError:
            self._salvaged = joined(batches)
            raise
        return joined(batches)

    def salvaged(self) -> Rows:
        return self._salvaged

    def skip(self, count: int) -> int:
        if (size := self._node.fixed_size()) is None:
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
        if isinstance(size, Knob):
            size = int(self._context.knobs.values[size.name])
        if callable(size):
            # The callable is asked only once the batch is known to have a first row.
            first = self._input.take(1)
            if not first:
                return NO_ROWS
            size = self._ask_size(size, first)
            rows = joined([first, self._input.take(size - 1)]) if size > 1 else first
        else:
            rows = self._input.take(size)
        return self._batch_of(rows, size)

    def _in_bulk(self, size: int, count: int) -> Iterator[Rows]:
        try:
            rows, error = self._input.take(size * count), None
        except PipelineError as failure:
            rows, error = self._input.salvaged(), failure
        done = 0
        if type(self) is BatchCursor and not self._share:
            yield (batches := self.stacker.cut(rows, size))
            self._number += len(batches)
            done = len(batches) * size
        for start in range(done, len(rows) - (size - 1 if error else 0), size):
            yield self._batch_of(rows[start : start + size], size)
        if error:
            raise error

    def _batch_of(self, rows: Rows, size: int) -> Rows:
        if len(rows.positions) < (size if self._node.drop_remainder else 1):
            return NO_ROWS
        is_own = self._share is None or self._share.has(self._pass, self._number)
        batch = self._assemble(rows) if is_own else blank([rows.positions])
        self._number += 1
        return batch

    def _assemble(self, rows: Rows) -> Rows:
        return self.stacker.stack(rows)

    def _ask_size(self, ask: Callable[[BatchInfo], int], first: Rows) -> int:
        info = BatchInfo(self._pass, self._number)
        try:
            size: object = self._size_rng.call(self._pass, self._number, ask, info)
        except Exception as error:
            title = f"The batch_size of {self._stage}"
            raise self._context.failure(title, first.positions, error) from error
        if isinstance(size, bool) or not isinstance(size, Integral) or int(size) < 1:
            raise PipelineError(
                f"The batch_size of {self._stage} returned {size!r} for batch {self._number}. "
                "It must return a positive int."
            )
        return int(size)
