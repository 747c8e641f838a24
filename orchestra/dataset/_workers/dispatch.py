"""Decides how many rows go into each task and how many tasks are under way.

Both follow what the rows have cost so far, in time and in bytes, unless autotune has set them.
Neither affects a result.
"""

import weakref
from collections import deque
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any, NamedTuple

import attrs

from orchestra.dataset import config
from orchestra.dataset._context import Context
from orchestra.dataset._rows import Rows
from orchestra.dataset._steps import Outcome, Step, Task
from orchestra.dataset._tuning.proposals import MOST_CHUNK_ROWS, task_seconds
from orchestra.dataset._tuning.worker_settings import WorkerSettings
from orchestra.dataset._workers.pool import Pool, Ticket, WorkerFault
from orchestra.errors import PipelineError

_MOST_TASKS = 256


@attrs.define
class Chunk:
    task: Task
    input_state: dict[str, Any]
    """From before the task's rows were read."""
    error: PipelineError | None = None
    """What the input raised after the task's rows."""
    ticket: Ticket | None = None


class Request(NamedTuple):
    read: Callable[[int, int], Chunk | None]
    """Takes an offset and a count. It returns None if no more rows are to be had now."""
    offset: int
    rng_states: list[dict[str, Any]]
    """The state of the generators before the row at *offset*."""
    demand: int
    shared_rows: int | None = None
    """If only so many rows can be read at a time, every worker should get some of them."""


class Dispatcher:
    """A block of rows shares one seeding of the global generators, and most functions never draw
    from them. So chunks split blocks freely, on the guess that nothing was drawn before them. The
    first time that proves wrong, the chunk is redone, and from then on chunks follow the blocks.
    """

    def __init__(self, steps: Sequence[Step], context: Context, settings: WorkerSettings) -> None:
        self.chunks: deque[Chunk] = deque()
        self._steps = steps
        self._context = context
        self._settings = settings
        blocks = [
            step.global_rng.block for step in steps if step.global_rng and not settings.threads
        ]
        self._block = max(blocks, default=1)
        self._draws_seen = False
        self._undrawn: list[dict[str, Any]] = [{} for _ in steps]
        self._row_seconds: float | None = None
        self._row_bytes = 1.0
        self._most_rows = MOST_CHUNK_ROWS
        self._pool = Pool(steps, threads=settings.threads)
        self.close = weakref.finalize(self, self._pool.close)

    def abandon(self) -> None:
        for chunk in self.chunks:
            if chunk.ticket:
                chunk.ticket.future.cancel()
        self.chunks.clear()

    def receive(self, request: Request) -> tuple[Chunk, Outcome] | None:
        """Return the chunk at the request's offset. With no workers, it only drains the queue."""
        settings, rng_states = self._settings, request.rng_states
        if settings.workers:
            self._resize_pool()
            self._fill(request)
        if not self.chunks:
            return None
        chunk = self.chunks[0]
        if chunk.error and not chunk.task.rows:
            raise chunk.error
        fill = self._ready_share() if settings.observer else 0.0
        asked_at = perf_counter()
        outcome = self._outcome(chunk)
        if chunk.task.rng_states != rng_states and outcome.rng_states:
            # Even if it shows no draws: a row may have drawn, and put the state back.
            self._submit(chunk, rng_states)
            outcome = self._outcome(chunk)
        settings.note_queue(fill, perf_counter() - asked_at)
        settings.note_task(len(chunk.task.rows), outcome.timing, inline=False)
        self._draws_seen |= any(outcome.rng_states)
        self.chunks.popleft()
        self._measure(chunk.task.rows, outcome)
        return chunk, outcome

    def _resize_pool(self) -> None:
        if self._pool.size != self._settings.workers:
            started = perf_counter()
            self._pool.resize(self._settings.workers)
            self._settings.usage.startup_seconds += perf_counter() - started

    def _ready_share(self) -> float:
        ready = sum(bool(chunk.ticket and chunk.ticket.future.done()) for chunk in self.chunks)
        return ready / len(self.chunks)

    def _fill(self, request: Request) -> None:
        read, offset, rng_states, demand, shared_rows = request
        if shared_rows:
            self._most_rows = min(-(-shared_rows // self._settings.workers), MOST_CHUNK_ROWS)
        rows = sum(len(chunk.task.rows) for chunk in self.chunks)
        while not self.chunks or self._has_room(rows, offset + rows, demand):
            chunk = read(offset + rows, self._chunk_size(offset + rows))
            if chunk is None:
                return
            if chunk.task.rows:
                self._submit(chunk, self._undrawn if self.chunks else rng_states)
            self.chunks.append(chunk)
            rows += len(chunk.task.rows)

    def _has_room(self, rows: int, next_offset: int, demand: int) -> bool:
        tasks = len(self.chunks)
        if self.chunks[-1].error or (self._draws_seen and next_offset % self._block):
            return False
        if self._row_seconds is None:
            return tasks < self._settings.workers
        upcoming = rows + self._chunk_size(next_offset)
        if upcoming * self._row_bytes > config.get_read_ahead_bytes():
            return False
        # Enough to keep the workers busy, and to have the next request ready during this one.
        return tasks < self._settings.depth * self._settings.workers or (
            rows < 2 * demand and tasks < _MOST_TASKS
        )

    def _chunk_size(self, offset: int) -> int:
        if self._row_seconds is None:
            return 1
        fitting = config.get_read_ahead_bytes() / self._row_bytes / (self._settings.workers + 1)
        wanted = (
            self._settings.chunk_rows or task_seconds(self._settings.workers) / self._row_seconds
        )
        size = min(wanted, fitting / 2, self._most_rows)
        to_block_end = -offset % self._block
        if self._draws_seen:
            size = max(size, min(self._block, fitting))
        if to_block_end:
            size = min(size, to_block_end)
        elif size > self._block:
            size -= size % self._block
        return max(1, int(size))

    def _submit(self, chunk: Chunk, rng_states: list[dict[str, Any]]) -> None:
        chunk.task.rng_states = rng_states
        rows = chunk.task.rows
        anonymous = Rows(rows.names, rows.columns, range(len(rows)))
        chunk.ticket = self._pool.submit(attrs.evolve(chunk.task, rows=anonymous))

    def _outcome(self, chunk: Chunk) -> Outcome:
        assert chunk.ticket is not None

        def where(step: int, row: int) -> str:
            positions = chunk.task.rows.positions
            name = self._context.name_rows(positions[min(row, len(positions) - 1)])
            return f"{self._steps[step].title} at {name}"

        try:
            return self._pool.wait(chunk.ticket, where)
        except WorkerFault as fault:
            self.close()
            raise PipelineError(str(fault)) from fault.__cause__

    def _measure(self, given: Rows, outcome: Outcome) -> None:
        if outcome.rows and not outcome.rows.names:
            return  # another rank's rows say nothing of the cost
        seconds = max(outcome.timing.seconds / len(given), 1e-7)
        self._row_seconds = (seconds + (self._row_seconds or seconds)) / 2
        # It rises at once and falls slowly, so that a few small rows do not open the gates.
        self._row_bytes = self._settings.row_bytes = max(
            (given.nbytes + outcome.rows.nbytes) / len(given), 0.9 * self._row_bytes
        )
