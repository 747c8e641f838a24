"""`prefetch`: runs the stages before it on a thread, ahead of the consumer."""

import threading
import weakref
from collections import deque
from time import perf_counter
from typing import Any

import attrs

from orchestra.dataset import config
from orchestra.dataset._context import Context
from orchestra.dataset._plan import Cursor, Operation, OperationCursor, discard
from orchestra.dataset._rows import NO_ROWS, Rows, joined
from orchestra.dataset._stages.inline_prefetch import InlinePrefetchCursor
from orchestra.dataset._threads import EngineThread
from orchestra.dataset._tuning.worker_settings import Buffer
from orchestra.errors import PipelineError

_MOST_ROWS_AT_ONCE = 256
_GRACE_SECONDS = 0.2


@attrs.frozen(eq=False, slots=False)
class Prefetch(Operation):
    op = "prefetch"
    depth: int
    is_inline: bool = False

    def has_thread(self) -> bool:
        return self.depth > 0 and not (self.is_inline or self._obstacle())

    def placement(self) -> str:
        if self.has_thread():
            return f"a thread that runs the stages before it, {self.depth} rows ahead"
        if self.is_inline and not self._obstacle():
            return f"no thread; the stages before it make {self.depth} rows at once"
        return f"no {'effect' if self.is_inline else 'thread'}, since {self._obstacle()}"

    def open(self, context: Context) -> Cursor:
        if self.is_inline and not self._obstacle():
            outer, context.reads_in_bulk = context.reads_in_bulk, True
            source = self.input.open_measured(context)
            context.reads_in_bulk = outer
            return InlinePrefetchCursor(source, context, self.depth)
        if not self.has_thread():
            return _PrefetchCursor(self.input.open_measured(context), context, None)
        outer, context.is_on_thread = context.is_on_thread, True
        source = self.input.open_measured(context)
        context.is_on_thread = outer
        buffer = Buffer(context.name_stage(self.op), self.depth)
        context.tunables.append(buffer)
        return _PrefetchCursor(source, context, buffer)

    def _obstacle(self) -> str:
        if self.has_feedback():
            return "a knob or a callback comes before it"
        if self.is_inline:
            # Its state is to be taken only for a save, and to be that of the rows that were used.
            return "its source has a state of its own" if self.has_own_state() else ""
        # Code that is not declared pure shares the global generators with the model.
        is_inline = any(stage.runs_user_code_inline() for stage in self.input.walk())
        return "user code before it has no workers" if is_inline else ""


@attrs.define
class _Fetched:
    input_state: dict[str, Any]
    rows: Rows
    error: BaseException | None = None
    is_last: bool = False
    used: int = 0
    nbytes: int = 0


class _Fetcher:
    """The thread's side, which does not keep the cursor alive."""

    def __init__(self, source: Cursor, buffer: Buffer) -> None:
        self.queue: deque[_Fetched] = deque()
        self.changed = threading.Condition()
        self._source = source
        self.buffer = buffer
        self._is_stopped = False
        self.next_state = source.state()
        """The input's state after everything in the queue."""
        self.thread = EngineThread("prefetch", self._run, self.stop)
        self.thread.start()

    def stop(self) -> None:
        with self.changed:
            self._is_stopped = True
            self.changed.notify_all()

    def ready_rows(self) -> int:
        return sum(len(each.rows) - each.used for each in self.queue)

    def _has_room(self) -> bool:
        size = sum(each.nbytes for each in self.queue)
        is_full = self.ready_rows() >= self.buffer.depth
        self.buffer.times_full += is_full
        return self._is_stopped or not (is_full or size >= config.get_read_ahead_bytes())

    def _take(self, count: int, fetched: _Fetched) -> Rows:
        try:
            return self._source.take(count)
        except PipelineError as error:
            fetched.error = error
            return self._source.salvaged()

    def _run(self) -> None:
        count = 1
        while True:
            with self.changed:
                self.changed.wait_for(self._has_room)
                if self._is_stopped:
                    return
            fetched, state = _Fetched(self.next_state, NO_ROWS), self.next_state
            try:
                fetched.rows = self._take(count, fetched)
                state = state if fetched.error else self._source.state()
            except BaseException as error:
                fetched.error = error
            fetched.is_last, fetched.nbytes = len(fetched.rows) < count, fetched.rows.nbytes
            with self.changed:
                self.queue.append(fetched)
                self.next_state = state
                self.changed.notify_all()
            if fetched.is_last or fetched.error:
                return
            self.buffer.row_bytes = max(1, fetched.nbytes / count)
            fitting = int(config.get_read_ahead_bytes() / (4 * self.buffer.row_bytes))
            count = max(1, min(self.buffer.depth // 4, fitting, _MOST_ROWS_AT_ONCE))


class _PrefetchCursor(OperationCursor):
    def __init__(self, source: Cursor, context: Context, buffer: Buffer | None) -> None:
        super().__init__(source, context)
        self._buffer = buffer
        self._fetcher: _Fetcher | None = None
        self._ended = False

    def begin(self, pass_index: int) -> None:
        self._stop()
        self._fetcher, self._ended = None, False
        self._input.begin(pass_index)

    def take(self, count: int) -> Rows:
        if self._fetcher is None:
            if self._ended or not (self._buffer and self._context.reads_ahead):
                return self._input.take(count)
            self._fetcher = _Fetcher(self._input, self._buffer)
            self._finalizer = weakref.finalize(self, self._fetcher.stop)
        parts = []
        while count and self._fetcher:
            parts.append(self._next_rows(self._fetcher, count))
            count -= len(parts[-1])
        return joined(parts)

    def skip(self, count: int) -> int:
        return discard(self, count) if self._fetcher else self._input.skip(count)

    def state(self) -> dict[str, Any]:
        if self._fetcher is None:
            return {"replay": 0, "input": self._input.state()}
        with self._fetcher.changed:
            if queue := self._fetcher.queue:
                return {"replay": queue[0].used, "input": queue[0].input_state}
            return {"replay": 0, "input": self._fetcher.next_state}

    def restore(self, pass_index: int, state: dict[str, Any]) -> None:
        self._input.restore(pass_index, state["input"])
        self._input.skip(state["replay"])

    def close(self) -> None:
        if self._fetcher:
            self._finalizer()
            self._fetcher.thread.join(_GRACE_SECONDS)
            if self._fetcher.thread.is_alive():
                self._input.close()  # it may be waiting for a worker that hangs
        self._stop()
        self._input.close()

    def _next_rows(self, fetcher: _Fetcher, count: int) -> Rows:
        with fetcher.changed:
            buffer, asked_at = fetcher.buffer, perf_counter()
            fill = min(1.0, fetcher.ready_rows() / buffer.depth) if buffer.observer else 0.0
            fetcher.changed.wait_for(lambda: fetcher.queue)
            buffer.note_queue(fill, perf_counter() - asked_at)
            head = fetcher.queue[0]
            if head.error and head.used == len(head.rows):
                raise head.error
            rows = head.rows[head.used : head.used + count]
            head.used += len(rows)
            if head.error:
                return rows  # it stays at the head, to be raised next
            if head.is_last and len(rows) < count:
                self._fetcher, self._ended = None, True
                self._finalizer()
            elif head.used == len(head.rows) and not head.is_last:
                fetcher.queue.popleft()
            fetcher.changed.notify_all()
        return rows

    def _stop(self) -> None:
        if self._fetcher:
            self._finalizer()
            self._fetcher.thread.join()
