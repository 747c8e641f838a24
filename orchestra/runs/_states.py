"""The state of a run at a step, from the few lines that change it."""

from pathlib import Path

from orchestra.core._fold import Fold
from orchestra.core._state import TrainerState
from orchestra.journal._history import History, ends_step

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


def folded(
    history: History, folder: str, step: int | None = None, kinds: tuple[str, ...] = FOLDED_KINDS
) -> TrainerState:
    """Of the steps, only the last shows in a `TrainerState`, so the others are not read."""
    before = history.end if step is None else history.place_after(step)
    last_step = next(filter(ends_step, history.backward(before)), None)
    fold = Fold(folder)
    for line in history.sparse(*kinds, before=before):
        if last_step and (last_step.segment, last_step.offset) < (line.segment, line.offset):
            fold.apply(last_step.events()[-1])
            last_step = None
        fold.apply(line.events()[0])
    if last_step:
        fold.apply(last_step.events()[-1])
    return fold.state
