"""Saves for a resume when a signal or a timer says so, at places from which a resume is exact."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from time import monotonic
from typing import Any, NoReturn

from orchestra import events
from orchestra.callbacks._progress import ProgressCallback
from orchestra.core._logging import logger
from orchestra.errors import UnstorableError
from orchestra.training._interruption import TIME_LIMIT, Interruption
from orchestra.training._saving import Saver
from orchestra.training._signals import Signals
from orchestra.training._snapshot import Snapshot
from orchestra.training._workbench import Workbench

Evaluate = Callable[[], dict[str, Any]]


class Preemption:
    def __init__(self, bench: Workbench, saver: Saver, signals: Signals, started: float) -> None:
        """The time limit counts from *started*, on the monotonic clock."""
        self._bench = bench
        self._saver = saver
        self._signals = signals
        self._deadline = started + (bench.args.time_limit_seconds or math.inf)
        self._interval = bench.args.save_every_seconds or math.inf
        self._first_step = bench.fold.state.global_step
        self._can_leave_evaluation = False
        self._kept_logs = 0

    @contextmanager
    def watching(self) -> Iterator[None]:
        bench, idle = self._bench, self._bench.between_evaluated_batches
        edits = bench.bus.subscribe(events.LogHistoryWritten, self._after_log_edit)
        skips = bench.bus.subscribe(events.RowSkipped, self._after_skipped_row)
        bench.between_evaluated_batches = self._after_evaluated_batch
        try:
            yield
        finally:
            bench.between_evaluated_batches = idle
            edits.remove()
            skips.remove()

    def before_steps(self) -> None:
        """Leave if a signal has come already. There is nothing new to save."""
        self._signals.catch()
        if self._signals.received:
            self._stop("there is nothing new to save")

    def between_steps(self) -> None:
        saver, now = self._saver, monotonic()
        is_writing = saver.is_writing()
        if self._signals.received or now >= self._deadline:
            self._leave(None)
        if now - saver.saved_at >= self._interval and not is_writing:
            saver.save_for_resume(in_background=self._bench.args.save_async)

    def evaluate(self, evaluate: Evaluate) -> dict[str, Any]:
        """Run an evaluation that is due. If it is left, what is saved is the state before it."""
        snapshot = None
        if self._bench.can_leave_evaluations:
            with suppress(UnstorableError):  # a run that never saves may have such state
                snapshot = self._saver.snapshot("evaluation")
        if snapshot is None:
            return evaluate()
        self._kept_logs = snapshot.log_count
        try:
            return self.evaluate_unsaved(evaluate)
        except Interruption:
            self._leave(snapshot)

    def evaluate_unsaved(self, evaluate: Evaluate) -> dict[str, Any]:
        self._can_leave_evaluation = True
        try:
            return evaluate()
        finally:
            self._can_leave_evaluation = False

    def _cause(self) -> str:
        return self._signals.received[0].name if self._signals.received else TIME_LIMIT

    def _after_evaluated_batch(self) -> None:
        # A hook that evaluates on its own account may have swapped the weights for that.
        if not self._can_leave_evaluation or self._bench.evaluations_under_way > 1:
            return
        # An evaluation that takes longer than the limit must still end some time.
        has_stepped = self._bench.fold.state.global_step > self._first_step
        if self._signals.received or (has_stepped and monotonic() >= self._deadline):
            raise Interruption(self._cause())

    def _after_skipped_row(self, _: events.RowSkipped) -> None:
        if self._signals.received:
            self._stop("nothing is saved, since the signal itself may have failed a row")

    def _after_log_edit(self, event: events.LogHistoryWritten) -> None:
        self._can_leave_evaluation &= event.start >= self._kept_logs  # a snapshot has no copy

    def _leave(self, snapshot: Snapshot | None) -> NoReturn:
        try:
            outcome = f"is saved as {self._saver.save_for_resume(snapshot)}"
        except UnstorableError as error:
            outcome = f"is not saved. {error}".rstrip(".")
        self._stop(f"step {self._bench.fold.state.global_step} {outcome}")

    def _stop(self, outcome: str) -> NoReturn:
        for callback in self._bench.hooks.handler.callbacks:
            if isinstance(callback, ProgressCallback):
                callback._close_bars()
        cause = self._cause()
        logger.warning(
            f"Stopping for {'the ' * (cause == TIME_LIMIT)}{cause}: {outcome}. "
            'Train with resume_from_checkpoint="auto" to go on.'
        )
        raise Interruption(cause)
