"""Runs the steps of row-by-row stages: inline, or ahead of the consumer on workers."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from orchestra.dataset import _steps
from orchestra.dataset._context import Context
from orchestra.dataset._drought import Drought
from orchestra.dataset._feedback.pacing import Pace, Pacer
from orchestra.dataset._plan import Cursor, OperationCursor, discard
from orchestra.dataset._positions import Position
from orchestra.dataset._rows import NO_ROWS, Rows, joined
from orchestra.dataset._skip_log import SkipLog
from orchestra.dataset._skips import Skips
from orchestra.dataset._steps import Outcome, Step, Task
from orchestra.dataset._tuning.worker_settings import WorkerSettings
from orchestra.dataset._workers.dispatch import Chunk, Dispatcher, Request
from orchestra.errors import PipelineError, ResumeError
from orchestra.events import RowSkipped


class StepCursor(OperationCursor):
    def __init__(
        self,
        source: Cursor,
        context: Context,
        steps: Sequence[Step],
        settings: WorkerSettings | None = None,
        pace: Pace | None = None,
        *,
        drought: Drought | None = None,
    ) -> None:
        """Steps that may drop rows come with a *drought*."""
        super().__init__(source, context)
        self._steps = steps
        self._drought, self._may_drop = drought, drought is not None
        self._wants_rng = any(step.rng_name for step in steps)
        self._settings = settings
        may_use_processes = settings and settings.is_pure and not settings.threads
        self._run: Callable[..., Outcome] = (
            partial(_steps.as_in_a_process, _steps.run) if may_use_processes else _steps.run
        )
        self._pacer = Pacer(pace, context.knobs) if pace else None
        self._dispatcher: Dispatcher | None = None
        self._names: tuple[str, ...] = ()
        context.may_skip_rows |= steps[-1].skips_errors
        self._log = context.skip_log() if steps[-1].skips_errors else None
        for step in steps if settings and settings.is_pure and settings.threads else ():
            if step.own:
                step.own.use({})  # threads would race for them
        self._reset(0)

    def begin(self, pass_index: int) -> None:
        self._input.begin(pass_index)
        self._reset(pass_index)

    def take(self, count: int) -> Rows:
        if self._pacer:
            self._pacer.begin_request(count)
        parts = []
        try:
            while count and (rows := self._next_rows(count)) is not None:
                if rows.positions:
                    parts.append(rows)
                    count -= len(rows.positions)
                if self._drought:
                    self._drought.note(self._offset, has_rows=bool(rows.positions))
            if count:
                self._skips.end_pass()
        except PipelineError:
            self._salvaged = joined(parts)
            raise
        return parts[0] if len(parts) == 1 else joined(parts)

    def salvaged(self) -> Rows:
        return self._salvaged

    def skip(self, count: int) -> int:
        if self._may_drop or self._is_ahead() or self._steps[-1].hooks:
            return discard(self, count)
        # Earlier rows of the last block advance the generators, so those are made after all.
        block = max(step.global_rng.block if step.global_rng else 1 for step in self._steps)
        replayed = min(count, (self._offset + count) % block)
        skipped = self._input.skip(count - replayed)
        self._offset += skipped
        return skipped + discard(self, replayed)

    def state(self) -> dict[str, Any]:
        # The offset is already past a row that has failed, and a resume must come to it again.
        if self._ready or self._error:
            return {**self._before_ready, "replay": self._ready_count - len(self._ready)}
        if self._dispatcher and self._dispatcher.chunks:
            return self._state_over(self._dispatcher.chunks[0].input_state)
        return self._state_over(self._input.state())

    def restore(self, pass_index: int, state: dict[str, Any]) -> None:
        self._reset(pass_index)
        *earlier, step = self._steps
        # The state may come from unfused stages, each at a place of its own. Replaying them
        # one over the other brings them all to the same row.
        source = StepCursor(self._input, self._context, earlier) if earlier else self._input
        source.restore(pass_index, state.get("input", state))
        self._offset = state["offset"]
        self._skips = Skips.restored(state.get("skips", {}))
        if step.global_rng:
            step.global_rng.restore(pass_index, state.get("draws", {}), self._offset)
        discard(self, state.get("replay", 0))

    def trailing_skips(self) -> list[RowSkipped]:
        return [*self._skips.waiting, *self._input.trailing_skips()]

    def close(self) -> None:
        if self._dispatcher:
            self._dispatcher.close()
        self._input.close()

    def _reset(self, pass_index: int) -> None:
        self._pass, self._offset = pass_index, 0
        if self._drought:
            self._drought.note(0, has_rows=True)
        self._skips = Skips()
        self._ready, self._ready_count = NO_ROWS, 0
        self._before_ready: dict[str, Any] = {}
        self._error: PipelineError | None = None
        self._salvaged = NO_ROWS
        for step in self._steps:
            if step.global_rng:
                step.global_rng.begin(pass_index)
        if self._dispatcher:
            self._dispatcher.abandon()

    def _is_ahead(self) -> bool:
        return bool(self._ready or self._error or (self._dispatcher and self._dispatcher.chunks))

    def _next_rows(self, count: int) -> Rows | None:
        """Return at most *count* rows, and perhaps none; or None at the end of the pass."""
        if not self._ready.positions:
            if self._error:
                raise self._error
            if (dispatcher := self._working_dispatcher()) is None:
                return self._run_inline(count)
            if not self._receive(dispatcher, count):
                return None
        rows, self._ready = self._ready[:count], self._ready[count:]
        return rows

    def _working_dispatcher(self) -> Dispatcher | None:
        """Start or end the workers, if autotune has asked for that."""
        settings = self._settings
        if settings and settings.workers and self._context.reads_ahead:
            self._dispatcher = self._dispatcher or Dispatcher(self._steps, self._context, settings)
        elif self._dispatcher and not self._dispatcher.chunks:
            self._dispatcher.close()
            self._dispatcher = None
        return self._dispatcher

    def _run_inline(self, count: int) -> Rows | None:
        try:
            rows = self._input.take(count)
        except PipelineError as error:
            rows, self._error = self._input.salvaged(), error
        if not rows.positions:
            return NO_ROWS if self._error else None
        if not rows.names:  # another rank's
            return self._accept(rows, Outcome(rows))
        outcome = self._run(self._steps, self._task(rows, self._offset))
        if self._settings and self._settings.is_measured:
            self._settings.note_task(len(rows), outcome.timing, inline=True)
            if outcome.timing.cpu_seconds is not None:
                self._settings.row_bytes = max(1.0, rows[:1].nbytes + outcome.rows[:1].nbytes)
        return self._accept(rows, outcome)

    def _receive(self, dispatcher: Dispatcher, count: int) -> bool:
        """Make the workers' next chunk the ready one. Return False at the end of the pass."""
        rng_states = [
            step.global_rng.state(self._offset) if step.global_rng else {} for step in self._steps
        ]
        if self._pacer is None:
            request = Request(self._read_chunk, self._offset, rng_states, count)
        else:
            read = partial(self._read_paced_chunk, self._pacer, count)
            request = Request(read, self._offset, rng_states, count, self._pacer.request_rows)
        received = dispatcher.receive(request)
        if received is None:
            return False
        chunk, outcome = received
        self._before_ready = self._state_over(chunk.input_state, rng_states)
        self._error = chunk.error
        for step, strays in zip(self._steps, outcome.strays, strict=False):
            if step.own:
                step.own.reported |= strays
        self._ready = self._accept(chunk.task.rows, outcome)
        self._ready_count = len(self._ready)
        for step, state in zip(self._steps, outcome.rng_states, strict=False):
            if step.global_rng:
                step.global_rng.restore(self._pass, state, self._offset)
        return True

    def _read_paced_chunk(self, pacer: Pacer, demand: int, offset: int, count: int) -> Chunk | None:
        batch, allowed = pacer.allowance(offset - self._offset, demand)
        if not allowed:
            return None
        with self._context.knobs.making(batch):
            return self._read_chunk(offset, min(count, allowed))

    def _read_chunk(self, offset: int, count: int) -> Chunk | None:
        state = self._input.state()
        try:
            rows = self._input.take(count)
        except PipelineError as error:
            # It is raised in its turn, after the rows that came before it.
            return Chunk(self._task(self._input.salvaged(), offset), state, error)
        return Chunk(self._task(rows, offset), state) if rows else None

    def _task(self, rows: Rows, offset: int) -> Task:
        origins = self._context.origins(rows.positions) if self._wants_rng and rows else ()
        measures_cpu = self._settings is not None and self._settings.wants_sample()
        task = Task(rows, self._pass, offset, origins, self._context.knobs.values, measures_cpu)
        if self._log:
            task.skipped = self._log.among(self._pass, offset, len(rows))
        return task

    def _accept(self, given: Rows, outcome: Outcome) -> Rows:
        """Count a task's rows as read, and return its output with their positions."""
        positions, name_rows = given.positions, self._context.name_rows
        if self._log:
            self._note_skips(self._log, positions, outcome)
        self._offset += len(positions)
        if self._pacer:
            self._pacer.count(len(positions))
        if failure := outcome.failure:
            title = self._steps[failure.step].title
            self._error = self._context.failure(title, positions[failure.row], failure.text)
            self._error.__cause__ = failure.error
            positions = positions[: failure.row]
        if self._may_drop:
            stage = self._steps[-1].title
            dropped = {
                index: RowSkipped(stage=stage, row=name_rows(positions[index]), error=text)
                if text
                else None
                for index, text in outcome.dropped.items()
            }
            positions = self._skips.survivors(positions, dropped)
        return self._in_first_order(Rows(outcome.rows.names, outcome.rows.columns, positions))

    def _note_skips(self, log: SkipLog, positions: Sequence[Position], outcome: Outcome) -> None:
        for index, draws in outcome.draws.items():
            place, error = (self._pass, self._offset + index), outcome.dropped[index] or ""
            is_replay = place < log.reached if log.is_cached else not self._context.reads_ahead
            if is_replay and log.is_whole and place not in log.rows:
                raise ResumeError(
                    f"Cannot resume: {self._steps[-1].title} has to make "
                    f"{self._context.name_rows(positions[index])} again, which was good before the "
                    f"save and now fails with {error.rstrip('.')}. Skipping it would repeat or "
                    "lose other rows. Try again, mend it, or start the epoch's data afresh (under "
                    "a Trainer, with ignore_data_skip=True)."
                )
            log.rows[place] = error, draws
        if log.is_cached:
            log.reached = max(log.reached, (self._pass, self._offset + len(positions)))

    def _in_first_order(self, rows: Rows) -> Rows:
        """Each worker orders its columns like the first dict that it happens to see."""
        if rows.names == self._names or not rows.names:
            return rows
        if set(rows.names) != set(self._names):
            self._names = rows.names
        columns = [rows.columns[rows.names.index(name)] for name in self._names]
        return Rows(self._names, columns, rows.positions)

    def _state_over(
        self, state: dict[str, Any], rng_states: list[dict[str, Any]] | None = None
    ) -> dict[str, Any]:
        """Return a layer for each step, as if they were not fused."""
        for index, step in enumerate(self._steps):
            own = (
                step.global_rng.state(self._offset)
                if step.global_rng and rng_states is None
                else {}
            )
            state = {
                "offset": self._offset,
                "draws": rng_states[index] if rng_states else own,
                "input": state,
            }
        if self._log:
            state["log"] = [self._log.number, self._pass]
        return {**state, "skips": self._skips.state()} if self._may_drop else state
