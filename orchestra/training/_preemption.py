"""Saves for a resume when a signal or a timer says so, at places from which a resume is exact."""

import math
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from time import monotonic
from typing import Any, NamedTuple, NoReturn

from orchestra import events
from orchestra.callbacks import ProgressCallback
from orchestra.errors import UnstorableError
from orchestra.support import logger
from orchestra.training._interruption import TIME_LIMIT, Interruption
from orchestra.training._saving import Saver
from orchestra.training._signals import Signals
from orchestra.training._snapshot import Snapshot
from orchestra.training._workbench import Workbench

Evaluate = Callable[[], dict[str, Any]]


class Due(NamedTuple):
    signal: int
    is_late: int
    is_timed: int
    is_writing: int


class _LeftEvaluation(BaseException):
    def __init__(self, signal: int) -> None:
        self.signal = signal


class Preemption:
    def __init__(self, bench: Workbench, saver: Saver, signals: Signals, started: float) -> None:
        """The time limit counts from *started*, on the monotonic clock."""
        self._bench = bench
        self._saver = saver
        self._signals = signals
        self._deadline = started + (bench.args.time_limit_seconds or math.inf)
        self._interval = bench.args.save_every_seconds or math.inf
        self._is_timed = bool(bench.args.time_limit_seconds or bench.args.save_every_seconds)
        self._first_step = bench.fold.state.global_step
        self._is_evaluating = self._can_leave_evaluation = False
        self._kept_logs = 0
        self.agreed: Due | None = None
        """Among several ranks: the most that any of them had due when they last agreed."""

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

    def due(self) -> Due:
        """Return what this rank alone would do now."""
        now, committer, received = monotonic(), self._saver.committer, self._signals.received
        is_timed = now - committer.left_at >= self._interval
        return Due(
            received[0] if received else 0, now >= self._deadline, is_timed, committer.is_writing()
        )

    def before_steps(self) -> None:
        """Leave if a signal has come already. There is nothing new to save."""
        self._signals.catch()
        if number := (self.agreed or self.due()).signal:
            self._stop(number, "there is nothing new to save")

    def between_steps(self) -> None:
        if not (
            self._is_timed
            or self._signals.received
            or self.agreed
            or self._saver.committer.under_way
        ):
            return
        due = self.agreed or self.due()
        if not due.is_writing:
            self._saver.committer.wait()
        if due.signal or due.is_late:
            self._leave(due.signal, None)
        if due.is_timed and not due.is_writing:
            self._saver.save_for_resume(in_background=self._bench.args.save_async)

    def evaluate(self, evaluate: Evaluate) -> dict[str, Any]:
        """Run an evaluation that is due. If it is left, what is saved is the state before it."""
        snapshot = None
        if self._bench.can_leave_evaluations:
            with suppress(UnstorableError):  # a run that never saves may have such state
                snapshot = self._saver.snapshot("evaluation")
        self._kept_logs = snapshot.log_count if snapshot else 0
        try:
            return self._leavably(evaluate, can_leave=snapshot is not None)
        except _LeftEvaluation as left:
            self._leave(left.signal, snapshot)

    def evaluate_on_start(self, evaluate: Evaluate) -> None:
        try:
            self._leavably(evaluate, can_leave=True)
        except _LeftEvaluation as left:
            self._stop(left.signal, "there is nothing new to save")

    def _leavably(self, evaluate: Evaluate, *, can_leave: bool) -> dict[str, Any]:
        self._is_evaluating, self._can_leave_evaluation = True, can_leave
        try:
            return evaluate()
        finally:
            self._is_evaluating = False

    def _after_evaluated_batch(self) -> None:
        # A hook that evaluates on its own account may have swapped the weights for that.
        if not self._is_evaluating or self._bench.evaluations_under_way > 1:
            return
        due = self.due()
        number, is_late, must_finish = self._bench.process_group.maxima(
            [due.signal, due.is_late, not self._can_leave_evaluation]
        )
        # An evaluation that takes longer than the limit must still end some time.
        has_stepped = self._bench.fold.state.global_step > self._first_step
        if (number or (is_late and has_stepped)) and not must_finish:
            raise _LeftEvaluation(number)

    def _after_skipped_row(self, _: events.RowSkipped) -> None:
        if self._signals.received:
            self._stop(
                self._signals.received[0],
                "nothing is saved, since the signal itself may have failed a row",
            )

    def _after_log_edit(self, event: events.LogHistoryWritten) -> None:
        self._can_leave_evaluation &= event.start >= self._kept_logs  # a snapshot has no copy

    def _leave(self, number: int, snapshot: Snapshot | None) -> NoReturn:
        try:
            outcome = f"is saved as {self._saver.save_for_resume(snapshot)}"
        except UnstorableError as error:
            outcome = f"is not saved. {error}".rstrip(".")
        self._stop(number, f"step {self._bench.fold.state.global_step} {outcome}")

    def _stop(self, number: int, outcome: str) -> NoReturn:
        """*number* is the signal's, or 0 for the time limit."""
        for callback in self._bench.hooks.handler.callbacks:
            if isinstance(callback, ProgressCallback):
                callback._close_bars()
        cause = signal.Signals(number).name if number else TIME_LIMIT
        logger.warning(
            f"Stopping for {'the ' * (cause == TIME_LIMIT)}{cause}: {outcome}. "
            'Train with resume_from_checkpoint="auto" to go on.'
        )
        raise Interruption(cause)
