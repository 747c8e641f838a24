"""`cache`: the input's first pass, kept in memory."""

from bisect import bisect_right
from collections.abc import Hashable
from typing import Any

import attrs

from orchestra.dataset._context import Context
from orchestra.dataset._plan import Cursor, Operation, OperationCursor
from orchestra.dataset._positions import tagged
from orchestra.dataset._rows import Rows, joined
from orchestra.events import RowSkipped

# The rows are frozen anyway. With a seed of their own, every iterator and run can share them.
_CACHE_SEED = 0


@attrs.define
class _Store:
    runs: list[Rows] = attrs.Factory(list)
    starts: list[int] = attrs.Factory(list)
    count: int = 0
    is_whole: bool = False
    trailing_skips: list[RowSkipped] = attrs.Factory(list)
    skip_logs: list[dict[str, Any]] = attrs.Factory(list)


@attrs.frozen(eq=False, slots=False)
class Cache(Operation):
    op = "cache"
    whole: dict[Hashable, _Store] = attrs.Factory(dict)
    """The rows, once one iterator has read them all. Their positions and draws depend on what
    was opened before this stage, so only pipelines that agree on that share them."""

    def is_shuffled(self) -> bool:
        return False

    def has_own_state(self) -> bool:
        return False

    def resumes_from_start(self) -> bool:
        return True

    def resume_cost(self) -> str:
        return "fills itself again"

    def open(self, context: Context) -> Cursor:
        return _CacheCursor(self, context)


class _CacheCursor(OperationCursor):
    def __init__(self, node: Cache, context: Context) -> None:
        self._node, self._key = node, context.opened_so_far()
        outer = context.seed, context.is_seeded
        context.seed, context.is_seeded = _CACHE_SEED, True
        earlier = len(context.skip_logs)
        super().__init__(node.input.open_measured(context), context)
        context.seed, context.is_seeded = outer
        self._store = node.whole.get(self._key) or _Store()
        self._logs = context.skip_logs[earlier:]
        for log in self._logs:
            log.is_cached = True
        for log, state in zip(self._logs, self._store.skip_logs, strict=False):
            log.restore(state)
        self._has_begun = False
        self._pass = self._offset = 0

    def begin(self, pass_index: int) -> None:
        self._pass, self._offset = pass_index, 0

    def take(self, count: int) -> Rows:
        start = self._offset
        self.skip(count)
        store, parts = self._store, []
        index = bisect_right(store.starts, start) - 1
        while start < self._offset:
            first = store.starts[index]
            parts.append(store.runs[index][start - first : self._offset - first])
            start, index = start + len(parts[-1]), index + 1
        rows = joined(parts).copy()
        if self._pass:
            # So that a later stage's rng differs from pass to pass.
            rows.positions = [tagged(position, self._pass) for position in rows.positions]
        return rows

    def skip(self, count: int) -> int:
        if not self._store.is_whole and (missing := self._offset + count - self._store.count) > 0:
            self._fill(missing)
        count = min(count, self._store.count - self._offset)
        self._offset += count
        return count

    def state(self) -> dict[str, Any]:
        return {"offset": self._offset}

    def restore(self, pass_index: int, state: dict[str, Any]) -> None:
        self.begin(pass_index)
        self.skip(state["offset"])

    def trailing_skips(self) -> list[RowSkipped]:
        return [] if self._pass else list(self._store.trailing_skips)

    def _fill(self, count: int) -> None:
        if not self._has_begun:
            self._has_begun = True
            self._input.begin(0)
        store, rows = self._store, self._input.take(count)
        if rows:
            store.runs.append(rows)
            store.starts.append(store.count)
            store.count += len(rows)
        if len(rows) == count and store.count == self._node.size():
            self._fill(1)  # a consumer that knows the size may never ask for the end
        elif len(rows) < count:
            store.is_whole, store.trailing_skips = True, self._input.trailing_skips()
            store.skip_logs = [log.state() for log in self._logs]
            self._node.whole[self._key] = store
            self._input.close()
