"""Where a run stands: what `orchestra show` prints."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import attrs

from orchestra import events
from orchestra.checkpoint._store import CheckpointStore
from orchestra.core import Fold
from orchestra.journal import _lock, _survey
from orchestra.journal._history import History, ends_step
from orchestra.journal._reader import JournalReader
from orchestra.journal._segments import segment_numbers, segment_path
from orchestra.journal._skimming import Line, Segment
from orchestra.runs._states import FOLDED_KINDS, with_last_step

Status = Literal["running", "finished", "interrupted", "rolled back", "failed", "dead", "forked"]

_OF_ATTEMPTS = tuple(
    cls.kind
    for cls in (events.AttemptStarted, events.AttemptEnded, events.Forked, events.TimeSpent)
)


@attrs.frozen(kw_only=True)
class Attempt:
    """One call of `train()`. Times are in seconds since 1970."""

    number: int
    started: float
    last_written: float
    first_step: int
    last_step: int
    lost_steps: int
    """Those that a later attempt had to take again."""
    resumed_from: str | None
    outcome: Status
    error: str | None
    interruption: str | None
    seconds: float | None
    """In the loop, as of its last measurement."""
    data_wait_seconds: float | None
    arguments: dict[str, Any]
    environment: dict[str, Any]


@attrs.frozen(kw_only=True)
class Summary:
    folder: str
    run: str | None
    status: Status
    """A dead run was killed, and a failed one raised. A forked one has yet to be resumed."""
    step: int
    max_steps: int | None
    epoch: float
    epochs: int
    metric_for_best_model: str | None
    best_metric: float | None
    best_step: int | None
    latest: dict[str, Any]
    """The latest value of each key of the logs."""
    rejected_steps: int
    last_rejected: dict[str, Any] | None
    """The fields of the latest `StepRejected`."""
    attempts: list[Attempt]
    checkpoints: list[str]
    data_wait_share: float | None
    forked_from: dict[str, Any] | None


def summarize(folder: str | os.PathLike[str]) -> Summary:
    path = Path(folder)
    # Asked first: a run that ends meanwhile then shows its end, and never looks dead.
    is_live = _lock.is_locked(path)
    history, skimmed = History(path, from_snapshot=True), _Skimmed(path)
    fold = Fold(str(path))
    for event in with_last_step(history, skimmed.read(history), history.end):
        fold.apply(event)
    state, attempts, status = fold.state, skimmed.attempts, skimmed.status
    if is_live and status in ("dead", "rolled back"):
        status = "running"
        attempts[-1:] = [attrs.evolve(each, outcome=status) for each in attempts[-1:]]
    seconds = sum(each.seconds or 0 for each in attempts)
    waited = sum(each.data_wait_seconds or 0 for each in attempts)
    return Summary(
        folder=os.fspath(folder),
        run=_survey.run_id(path),
        status=status,
        step=state.global_step,
        max_steps=state.max_steps if state.max_steps > 0 else None,
        epoch=state.epoch,
        epochs=state.num_train_epochs,
        metric_for_best_model=attempts[-1].arguments.get("metric_for_best_model")
        if attempts
        else None,
        best_metric=state.best_metric,
        best_step=state.best_global_step,
        latest=skimmed.latest,
        rejected_steps=skimmed.rejected_steps,
        last_rejected=skimmed.last_rejected,
        attempts=attempts,
        checkpoints=[save.path.name for save in CheckpointStore(path).saves()],
        data_wait_share=waited / seconds if seconds else None,
        forked_from=skimmed.fork,
    )


class _Skimmed:
    """All that a summary needs, from one pass over the journal."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.attempts: list[Attempt] = []
        self.latest: dict[str, Any] = {}
        self.rejected_steps = 0
        self.last_rejected: dict[str, Any] | None = None
        self.fork: dict[str, Any] | None = None
        self.status: Status = "dead"

    def read(self, history: History) -> Iterator[Line]:
        """Yield the lines of the history that change the state, other than logs and rejections."""
        ends = JournalReader(self._folder).ends
        stops = {segment.number: segment.stop for segment in history.segments}
        for number in segment_numbers(self._folder):
            segment = Segment(number, segment_path(self._folder, number))
            of_attempt: dict[str, Line] = {}
            for line in segment.sparse((*_OF_ATTEMPTS, *FOLDED_KINDS)):
                if line.kind in _OF_ATTEMPTS:
                    of_attempt[line.kind] = line
                elif line.offset < stops.get(number, 0):
                    if line.kind == events.Logged.kind:
                        self.latest.update(line.record["data"]["logs"])
                    elif line.kind in (events.StepRejected.kind, events.RolledBack.kind):
                        self.rejected_steps += 1
                        self.last_rejected = line.record["data"]
                    else:
                        yield line
            self._conclude(segment, of_attempt, ends.get(number, 0))

    def _conclude(self, segment: Segment, lines: dict[str, Line], end: int | None) -> None:
        if forked := lines.get(events.Forked.kind):
            self.fork, self.status = forked.record["data"], "forked"
            self.attempts[-1:] = [attrs.evolve(a, outcome="forked") for a in self.attempts[-1:]]
        elif events.AttemptStarted.kind in lines:
            self.attempts.append(attempt_of(segment, lines, end))
            self.status = self.attempts[-1].outcome


def attempt_of(segment: Segment, lines: dict[str, Line], surviving_end: int | None) -> Attempt:
    start = lines[events.AttemptStarted.kind]
    data: dict[str, dict[str, Any]] = {kind: line.record["data"] for kind, line in lines.items()}
    started = data[start.kind]
    ended, timed = data.get(events.AttemptEnded.kind, {}), data.get(events.TimeSpent.kind, {})
    last_step = kept_step = _last_step(segment.backward(), started["step"])
    if surviving_end is not None:
        cut = segment.bisect(lambda line: line.seq >= surviving_end)
        kept_step = _last_step(segment.backward(cut), started["step"])
    return Attempt(
        number=segment.number,
        started=start.time,
        last_written=next(segment.backward()).time,
        first_step=started["step"],
        last_step=last_step,
        lost_steps=last_step - kept_step,
        resumed_from=started["resumed_from"],
        outcome=_outcome(ended),
        error=ended.get("error"),
        interruption=ended.get("interruption"),
        seconds=timed.get("seconds"),
        data_wait_seconds=timed.get("data_wait_seconds"),
        arguments=started["arguments"],
        environment=started["environment"],
    )


def _outcome(ended: dict[str, Any]) -> Status:
    if cause := ended.get("interruption"):
        return "rolled back" if cause == "rollback" else "interrupted"
    return "dead" if not ended else "failed" if ended["error"] else "finished"


def _last_step(lines: Iterator[Line], default: int) -> int:
    return next((line.step or default for line in lines if ends_step(line)), default)
