"""`bucket_batch_by_length`: padded batches of rows that are about as long."""

from bisect import bisect_right
from collections.abc import Callable
from itertools import chain, islice
from typing import Any

import attrs

from orchestra.dataset._columns import column_indices
from orchestra.dataset._context import Context
from orchestra.dataset._plan import Cursor, Operation, OperationCursor, one_by_one
from orchestra.dataset._replay_buffer import Entry, ReplayBuffer
from orchestra.dataset._rows import NO_ROWS, Rows, joined
from orchestra.dataset._stages.stacking import PadValues, Stacker


@attrs.frozen(eq=False, slots=False, kw_only=True)
class Bucket(Operation):
    op = "bucket"
    columns: tuple[str, ...]
    boundaries: tuple[int, ...]
    batch_sizes: tuple[int, ...]
    measure: Callable[..., int] | None
    pad_values: PadValues
    pad_to_boundary: bool
    drop_remainder: bool

    def size(self) -> None:
        return None

    def is_batched(self) -> bool:
        return True

    def settings(self) -> dict[str, Any]:
        return {
            "columns": list(self.columns),
            "boundaries": list(self.boundaries),
            "batch_sizes": list(self.batch_sizes),
            "pad_values": repr(self.pad_values),
            "pad_to_boundary": self.pad_to_boundary,
            "drop_remainder": self.drop_remainder,
        }

    def runs_user_code_inline(self) -> bool:
        return self.measure is not None

    def resume_cost(self) -> str:
        return "makes the rows in its buckets again"

    def open(self, context: Context) -> Cursor:
        return _BucketCursor(self, context)


class _BucketCursor(OperationCursor):
    def __init__(self, node: Bucket, context: Context) -> None:
        super().__init__(node.input.open_measured(context), context)
        self._node = node
        self._replay = ReplayBuffer(node.input, self._input, context, sum(node.batch_sizes))
        self._stacker = Stacker(context, context.name_stage("bucket"), node.pad_values)
        self._global_rng = node.measure and context.global_rng(
            self._stacker.stage, node.measure, batched=True
        )
        self._buckets: list[list[Entry]] = [[] for _ in node.batch_sizes]
        self._pass = 0

    def begin(self, pass_index: int) -> None:
        self._input.begin(pass_index)
        self._replay.reset()
        self._buckets = [[] for _ in self._buckets]
        self._pass = pass_index

    def take(self, count: int) -> Rows:
        return joined(list(one_by_one(self._next_batch, count)))

    def state(self) -> dict[str, Any]:
        return {**self._replay.state(chain(*self._buckets)), "fill": list(map(len, self._buckets))}

    def restore(self, pass_index: int, state: dict[str, Any]) -> None:
        entries = iter(self._replay.restore(pass_index, state))
        self._buckets = [list(islice(entries, count)) for count in state["fill"]]
        self._pass = pass_index

    def _next_batch(self) -> Rows:
        sizes, buckets = self._node.batch_sizes, self._buckets
        while not self._replay.ended:
            room = [size - len(bucket) for size, bucket in zip(sizes, buckets, strict=True)]
            if 0 in room:
                return self._emptied(room.index(0))
            # No bucket can fill sooner than this, so nothing is read early.
            for entry in self._replay.read(min(room), chain(*buckets)):
                buckets[self._bucket_of(entry)].append(entry)
        remaining = [] if self._node.drop_remainder else [i for i, b in enumerate(buckets) if b]
        return self._emptied(remaining[0]) if remaining else NO_ROWS

    def _emptied(self, index: int) -> Rows:
        entries, self._buckets[index] = self._buckets[index], []
        node = self._node
        length = node.boundaries[index] - 1 if node.pad_to_boundary else 0
        return self._stacker.stack(self._replay.rows(entries), dict.fromkeys(node.columns, length))

    def _bucket_of(self, entry: Entry) -> int:
        node, stage = self._node, self._stacker.stage
        offset, position, *arrays = entry
        measured = [arrays[i] for i in column_indices(stage, node.columns, self._replay.names)]
        try:
            if node.measure and self._global_rng:
                length = self._global_rng.call(self._pass, offset, node.measure, *measured)
            else:
                length = len(measured[0])
            index = bisect_right(node.boundaries, length)
            if node.pad_to_boundary and index == len(node.boundaries):
                raise ValueError(f"its length {length} is not below the last boundary.")
        except Exception as error:
            raise self._context.failure(stage, position, error) from error
        return index
