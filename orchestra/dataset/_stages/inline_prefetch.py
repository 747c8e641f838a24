"""`prefetch(inline=True)`: makes many rows at once, so that they share the cost of a request."""

from typing import Any

from orchestra.dataset import config
from orchestra.dataset._context import Context
from orchestra.dataset._plan import Cursor, OperationCursor
from orchestra.dataset._rows import NO_ROWS, Rows, joined
from orchestra.errors import PipelineError


class InlinePrefetchCursor(OperationCursor):
    """Its state is that of a `prefetch` with a thread."""

    _ready: Rows
    _salvaged: Rows
    _count: int
    _used: int
    _before_ready: dict[str, Any]
    _error: PipelineError | None

    def __init__(self, source: Cursor, context: Context, depth: int) -> None:
        super().__init__(source, context)
        self._depth = depth
        self._at_once = 1  # until the size of a row is known
        self._reset()

    def begin(self, pass_index: int) -> None:
        self._input.begin(pass_index)
        self._reset()

    def has_ready(self, count: int) -> bool:
        return self._used + count <= self._count

    def take(self, count: int) -> Rows:
        if (stop := (start := self._used) + count) <= self._count:
            self._used = stop
            return self._ready[start:stop]
        left = self._ready[self._used :]
        try:
            return joined([left, self._read(count - len(left))])
        except PipelineError:
            self._salvaged = joined([left, self._ready[self._used :]])
            raise

    def salvaged(self) -> Rows:
        return self._salvaged

    def skip(self, count: int) -> int:
        self._used += (ready := min(count, self._count - self._used))
        if ready == count:
            return count
        if self._error:
            raise self._error
        self._reset()
        return ready + self._input.skip(count - ready)

    def state(self) -> dict[str, Any]:
        if self._used < self._count or self._error:
            return {"replay": self._used, "input": self._before_ready}
        return {"replay": 0, "input": self._input.state()}

    def restore(self, pass_index: int, state: dict[str, Any]) -> None:
        self._reset()
        self._input.restore(pass_index, state["input"])
        self._input.skip(state["replay"])

    def _read(self, count: int) -> Rows:
        """An error is raised in its turn, after the rows that came before it."""
        self._used = self._count
        if self._error:
            raise self._error
        self._before_ready = self._input.state()
        try:
            rows = self._input.take(max(count, self._at_once * self._context.reads_ahead))
        except PipelineError as error:
            rows, self._error = self._input.salvaged(), error
        self._ready, self._count, self._used = rows, len(rows), 0
        if self._error and len(rows) < count:
            raise self._error
        if rows.columns:
            fitting = config.get_read_ahead_bytes() // max(1, rows[:1].nbytes)
            self._at_once = min(self._depth, fitting)
        self._used = min(count, len(rows))
        return rows[:count]

    def _reset(self) -> None:
        self._ready = self._salvaged = NO_ROWS
        self._count = self._used = 0
        self._before_ready = {}
        self._error = None
