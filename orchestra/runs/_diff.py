"""Why two runs differ."""

import os
from collections.abc import Iterator
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

import attrs

from orchestra import events
from orchestra.codec import strict_json
from orchestra.core import Fold
from orchestra.events.internal import comparable
from orchestra.journal._history import History, ends_step
from orchestra.journal._lines import fields_of
from orchestra.journal._reader import JournalReader
from orchestra.journal._segments import interpreting
from orchestra.journal._steps import Step, steps_of
from orchestra.runs._rows import RowTracer

Pair = tuple[Any, Any]


@attrs.frozen
class Parting:
    """The first *step* at which something differs, with its value in each run."""

    step: int
    values: Pair


@attrs.frozen(kw_only=True)
class Diff:
    """What `Run.diff` returns. Each pair has this run's value, and then the other's."""

    same_history: bool
    arguments: dict[str, Pair]
    environment: dict[str, Pair]
    """Versions and the script's git commit. Like the arguments, they are the last attempt's."""
    steps: tuple[int, int]
    rows: Parting | None
    learning_rate: Parting | None
    loss: Parting | None
    event: Parting | None
    """The first events that differ. One is None if that history has ended."""


def diff(one: Path, other: Path) -> Diff:
    histories = History(one), History(other)
    arguments, environment = (
        _differing(*(_last_start(history).get(name, {}) for history in histories))
        for name in ("arguments", "environment")
    )
    with interpreting(f"{one} or {other}"):
        partings = _partings(histories)
        event = _first_other_event(one, other)
    return Diff(
        same_history=event is None,
        arguments=arguments,
        environment=environment,
        steps=(_last_step(histories[0]), _last_step(histories[1])),
        rows=partings.get("rows"),
        learning_rate=partings.get("learning_rate"),
        loss=partings.get("loss"),
        event=event,
    )


def _last_start(history: History) -> dict[str, Any]:
    starts = [line.record["data"] for line in history.sparse(events.AttemptStarted.kind)]
    return starts[-1] if starts else {}


def _last_step(history: History) -> int:
    return next((line.step or 0 for line in history.backward() if ends_step(line)), 0)


def _differing(one: dict[str, Any], other: dict[str, Any]) -> dict[str, Pair]:
    names = {**strict_json.differing(one, other), **strict_json.differing(other, one)}
    return {name: (one.get(name), other.get(name)) for name in sorted(names)}


def _partings(histories: tuple[History, History]) -> dict[str, Parting]:
    tracers = [RowTracer(history) for history in histories]
    found: dict[str, Parting] = {}
    for pair in _same_steps(*map(steps_of, histories)):
        for name in {"learning_rate", "loss"} - found.keys():
            first, second = (getattr(step, name) for step in pair)
            if first != second and (first == first or second == second):
                found[name] = Parting(pair[0].step, (first, second))
        if "rows" not in found and (rows := _other_rows(tracers, pair)):
            found["rows"] = Parting(pair[0].step, rows)
        if len(found) == 3:
            break
    return found


def _same_steps(one: Iterator[Step], other: Iterator[Step]) -> Iterator[tuple[Step, Step]]:
    """A journal that starts at a checkpoint lacks the steps before it."""
    first, second = next(one, None), next(other, None)
    while first and second:
        if first.step == second.step:
            yield first, second
        step = min(first.step, second.step)
        first = next(one, None) if first.step == step else first
        second = next(other, None) if second.step == step else second


def _other_rows(tracers: list[RowTracer], pair: tuple[Step, Step]) -> Pair | None:
    sides = list(zip(tracers, pair, strict=True))
    first, second = ((tracer.described(step.segment), step.batches) for tracer, step in sides)
    if first == second:
        return None
    one, other = (tracer.rows_of(step.segment, step.batches) for tracer, step in sides)
    places = [
        [(row.source, row, Path(row.file or "").name) for row in rows] for rows in (one, other)
    ]
    return None if places[0] == places[1] else (one, other)


def _first_other_event(one: Path, other: Path) -> Parting | None:
    step = max(map(_first_step, (one, other)))
    histories = [JournalReader(folder).surviving() for folder in (one, other)]
    if step:
        (first_sum, histories[0]), (second_sum, histories[1]) = (_after(h, step) for h in histories)
        if comparable(first_sum) != comparable(second_sum):
            return Parting(step, (next(histories[0], None), next(histories[1], None)))
    of_history = ((event for event in each if not event.operational) for each in histories)
    for first, second in zip_longest(*of_history):
        if type(first) is events.StepBegan:
            step = first.step
        if first != second and not _alike(first, second):
            return Parting(step + (type(first) is events.BatchDelivered), (first, second))
    return None


def _first_step(folder: Path) -> int:
    """Return the step of the checkpoint at which the journal starts, or 0."""
    opening = next(JournalReader(folder).surviving(), None)
    if isinstance(opening, events.StateRestored):
        return int(opening.snapshot["state"]["global_step"])
    return 0


def _after(history: Iterator[events.Event], step: int) -> tuple[list[Any], Iterator[events.Event]]:
    """Return what sums up the steps up to *step*, and the events from the next one's batches on."""
    fold, rest = Fold(""), history
    for event in history:
        if fold.state.global_step >= step and isinstance(event, events.BatchDelivered):
            rest = chain([event], history)
            break
        fold.apply(event)
    return [fold.state.global_step, fold.settled().total_loss], rest


def _alike(one: Any, other: Any) -> bool:
    """A user's event compares NaN as Python does."""
    if one is None or other is None or one.kind != other.kind:
        return False
    return bool(comparable(_without_folders(one)) == comparable(_without_folders(other)))


def _without_folders(event: events.Event) -> dict[str, Any]:
    """The same data may lie elsewhere on another machine."""
    fields = fields_of(event)
    if isinstance(event, events.StepRejected):
        fields["files"] = [file and Path(file).name for file in event.files]
    elif isinstance(event, events.RowSkipped) and (folder := os.path.dirname(event.row)):
        fields.update({name: fields[name].replace(folder, "") for name in ("row", "error")})
    return fields
