"""`Run`: answers questions about a run from its journal."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from orchestra.core import _checks, _plugins
from orchestra.core._fold import Fold
from orchestra.core._state import TrainerState
from orchestra.events import Event, StepBegan
from orchestra.events._base import class_of
from orchestra.journal._reader import JournalReader

Kind = str | type | None


class Run:
    """A run folder, live or not. Each call reads the journal as it is at that moment."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._folder = os.fspath(folder)
        self._journal()

    def __repr__(self) -> str:
        return f"Run({self._folder!r})"

    def events(self, kind: Kind = None, *, operational: bool = False) -> Iterator[Event]:
        """Yield the history: each event once, as if the run had never been interrupted.

        *kind* is a stored name or an event class, and keeps only such events. *operational* adds
        the attempts and commits of all attempts, as does asking for their kind.
        """
        cls = _declared(kind)
        if operational or getattr(cls, "operational", False):
            found = (e for e, gone in self._journal().everything() if e.operational or not gone)
        else:
            found = (event for event in self._journal().surviving() if not event.operational)
        return _of_kind(found, kind)

    def abandoned_events(self, kind: Kind = None) -> Iterator[Event]:
        """Yield what was done after a checkpoint and then superseded by a resume from it."""
        found = (e for e, gone in self._journal().everything() if gone and not e.operational)
        return _of_kind(found, kind)

    def state(self, step: int | None = None) -> TrainerState:
        """Return the latest state, or the one just before the step after *step* began."""
        if step is not None:
            step = _checks.whole("step", step, 0)
        state = self._folded(step, from_snapshot=True)
        if step is not None and state.global_step > step:
            state = self._folded(step, from_snapshot=False)
        if step is not None and state.global_step != step:
            limit = "has only reached" if state.global_step < step else "has a journal only from"
            raise ValueError(
                f"There is no state at step {step}: {self._folder} {limit} step "
                f"{state.global_step}."
            )
        return state

    def metrics(self) -> list[dict[str, Any]]:
        """Return the log history: a dict for each log, with its `step`."""
        return self.state().log_history

    def _journal(self) -> JournalReader:
        return JournalReader(Path(self._folder))

    def _folded(self, step: int | None, *, from_snapshot: bool) -> TrainerState:
        fold = Fold(self._folder)
        for event in self._journal().surviving(from_snapshot=from_snapshot):
            if step is not None and isinstance(event, StepBegan) and event.step > step:
                break
            fold.apply(event)
        return fold.state


def _declared(kind: Kind) -> type | None:
    """Return an event's class. Asking for a plugin's event by name loads that plugin."""
    if not isinstance(kind, str):
        return kind
    if class_of(kind) is None and any(offer.name == kind for offer in _plugins.offers()):
        _plugins.load(kind, "event", "Run.events")
    return class_of(kind)


def _of_kind(found: Iterator[Event], kind: Kind) -> Iterator[Event]:
    if kind is None:
        return found
    if isinstance(kind, str):
        return (event for event in found if event.kind == kind)
    if isinstance(kind, type):
        return (event for event in found if isinstance(event, kind))
    raise TypeError(f"kind must be an event's class or its stored name, but got {kind!r}.")
