"""The state of a run at a step, from the few lines that change it."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from orchestra.core import Fold, TrainerState
from orchestra.events import Event
from orchestra.journal._history import History, Place, ends_step
from orchestra.journal._segments import interpreting
from orchestra.journal._skimming import Line

FOLDED_KINDS = tuple(each.kind for each in Fold.event_types())


def state_at(folder: str, step: int | None) -> TrainerState:
    state = folded(History(Path(folder), from_snapshot=True), folder, step)
    if step is not None and state.global_step > step:
        state = folded(History(Path(folder)), folder, step)
    if step is not None and state.global_step != step:
        limit = "has only reached" if state.global_step < step else "has a journal only from"
        raise ValueError(
            f"There is no state at step {step}: {folder} {limit} step {state.global_step}."
        )
    return state


def folded(history: History, folder: str, step: int | None) -> TrainerState:
    before = history.end if step is None else history.place_after(step)
    fold = Fold(folder)
    with interpreting(folder):
        for event in with_last_step(history, history.sparse(*FOLDED_KINDS, before=before), before):
            fold.apply(event)
    return fold.state


def with_last_step(history: History, lines: Iterable[Line], before: Place) -> Iterator[Event]:
    """Of the steps, only the last shows in a `TrainerState`, so the others need not be read."""
    last_step = next(filter(ends_step, history.backward(before)), None)
    for line in lines:
        if last_step and (last_step.segment, last_step.offset) < (line.segment, line.offset):
            yield last_step.events()[-1]
            last_step = None
        yield line.events()[0]
    if last_step:
        yield last_step.events()[-1]
