"""Where a run stands: what `orchestra show` prints."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import attrs

from orchestra import events
from orchestra.checkpoint._store import CheckpointStore
from orchestra.journal import _lock, _survey
from orchestra.journal._history import History, ends_step
from orchestra.journal._reader import JournalReader
from orchestra.journal._segments import segment_numbers, segment_path
from orchestra.journal._skimming import Line, Segment
from orchestra.runs._states import FOLDED_KINDS, folded

Status = Literal["running", "finished", "failed", "dead", "forked"]

_WITHOUT_LOGS = tuple(set(FOLDED_KINDS) - {events.Logged.kind, events.SaveBegan.kind})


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
    attempts: list[Attempt]
    checkpoints: list[str]
    data_wait_share: float | None
    forked_from: dict[str, Any] | None


def summarize(folder: str | os.PathLike[str]) -> Summary:
    path = Path(folder)
    # Asked first: a run that ends meanwhile then shows its end, and never looks dead.
    is_live = _lock.is_locked(path)
    history, ends = History(path, from_snapshot=True), JournalReader(path).ends
    state = folded(history, str(path), kinds=_WITHOUT_LOGS)
    attempts: list[Attempt] = []
    fork: dict[str, Any] | None = None
    status: Status = "dead"
    for number in segment_numbers(path):
        segment = Segment(number, segment_path(path, number))
        lines = {
            line.kind: line
            for line in segment.sparse(("run.attempt", "run.fork", "telemetry.time"))
        }
        if forked := lines.get(events.Forked.kind):
            fork, status = forked.record["data"], "forked"
            attempts[-1:] = [attrs.evolve(each, outcome="forked") for each in attempts[-1:]]
        elif events.AttemptStarted.kind in lines:
            attempts.append(_attempt(segment, lines, ends.get(number, 0)))
            status = attempts[-1].outcome
    if is_live and status == "dead":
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
        latest=_latest(history),
        attempts=attempts,
        checkpoints=[save.path.name for save in CheckpointStore(path).saves()],
        data_wait_share=waited / seconds if seconds else None,
        forked_from=fork,
    )


def _attempt(segment: Segment, lines: dict[str, Line], surviving_end: int | None) -> Attempt:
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
        outcome="dead" if not ended else "failed" if ended["error"] else "finished",
        error=ended.get("error"),
        seconds=timed.get("seconds"),
        data_wait_seconds=timed.get("data_wait_seconds"),
        arguments=started["arguments"],
        environment=started["environment"],
    )


def _last_step(lines: Iterator[Line], default: int) -> int:
    return next((line.step or default for line in lines if ends_step(line)), default)


def _latest(history: History) -> dict[str, Any]:
    latest: dict[str, Any] = {}
    for line in history.sparse(events.Logged.kind):
        latest.update(line.record["data"]["logs"])
    return latest
