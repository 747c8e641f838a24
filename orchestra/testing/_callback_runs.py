"""Trains once with a new callback, as a new process would, and notes what it remembers."""

import shutil
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

import attrs

from orchestra import events
from orchestra.core import TrainingArguments, is_exportable
from orchestra.errors import JournalError
from orchestra.lifecycle import set_seed
from orchestra.runs import Run
from orchestra.testing._memory import Memory, memory_of
from orchestra.testing._snapshots import Camera, Snapshot
from orchestra.training import Trainer

MakeTrainer = Callable[[TrainingArguments, Any], Trainer]


class _Killed(BaseException):
    pass


@attrs.define
class Observed:
    """What one call of `train()` showed."""

    exported: Collection[str] | None = None
    """The names that the callback's `state()` lists, if it is exportable."""
    built: Memory = attrs.Factory(dict)
    """What the callback held before training."""
    memories: list[tuple[str, Memory]] = attrs.Factory(list)
    """Each with its moment, in words."""
    first_moments: int = 0
    """How many of those came before a whole step was done."""
    published: list[events.Event] = attrs.Factory(list)
    """The events at which it could be killed."""
    history: list[events.Event] = attrs.Factory(list)
    """The whole run's, with that of earlier attempts."""
    resumed_from: str | None = None
    weights: Snapshot = None
    error: Exception | None = None
    was_killed: bool = False


@attrs.frozen
class Script:
    """All that a user's script does. Running it twice is running the same command twice."""

    factory: Callable[[], Any]
    make_trainer: MakeTrainer
    folder: Path
    arguments: dict[str, Any]
    ignored: Collection[str]

    def run_anew(self, kill_at: int | None = None) -> Observed:
        """Start in an empty folder. Its path is always the same, since a callback may keep that."""
        shutil.rmtree(self.folder, ignore_errors=True)
        return self.run(kill_at)

    def run(self, kill_at: int | None = None) -> Observed:
        """Train to the end, or until the event of the history with the index *kill_at*."""
        args = TrainingArguments(str(self.folder), **{"disable_tqdm": True, **self.arguments})
        set_seed(args.seed)
        callback = self.factory()
        trainer = self.make_trainer(args, callback)
        _check_trainer(trainer, args, callback)
        observer = _Observer(trainer, callback, self.ignored, kill_at)
        observed = observer.observed
        try:
            trainer.train(resume_from_checkpoint="auto")
            observer.finish()
        except _Killed:
            observed.was_killed = True
        except Exception as error:
            observed.error = error
        with suppress(JournalError):  # it failed before it had a journal
            observed.history = list(Run(self.folder).events())
        return observed


class _Observer:
    def __init__(
        self, trainer: Trainer, callback: Any, ignored: Collection[str], kill_at: int | None
    ) -> None:
        self._trainer, self._callback = trainer, callback
        self._ignored, self._kill_at = ignored, kill_at
        self._has_stepped = False
        self.observed = Observed(built=self._memory())
        trainer.bus.subscribe(events.Event, self._see)

    def finish(self) -> None:
        self._note("at the end")
        model = self._trainer.model
        self.observed.weights = Camera().take(getattr(model, "params", model))
        if is_exportable(self._callback):
            state = self._callback.state()
            self.observed.exported = {*state, *state.get("args", ()), *state.get("attributes", ())}

    def _see(self, event: events.Event) -> None:
        observed = self.observed
        match event:
            case events.AttemptStarted():
                observed.resumed_from = event.resumed_from
            case events.StepBegan():
                self._note(f"as step {event.step} begins")
            case events.Saved():
                self._note(f"after the save of {event.name}")
            case events.StepEnded():
                self._has_stepped = True
        if not event.operational:
            if len(observed.published) == self._kill_at:
                raise _Killed
            observed.published.append(event)

    def _note(self, moment: str) -> None:
        self.observed.memories.append((moment, self._memory()))
        if not self._has_stepped:
            self.observed.first_moments = len(self.observed.memories)

    def _memory(self) -> Memory:
        trainer = self._trainer
        handles = [trainer, trainer.model, trainer.optimizer, trainer.lr_scheduler, trainer.args]
        package = type(self._callback).__module__.partition(".")[0]
        camera = Camera({package} - {"orchestra"}, [*handles, self._callback])
        memory = memory_of(self._callback, camera)
        return {name: each for name, each in memory.items() if name not in self._ignored}


def _check_trainer(trainer: object, args: TrainingArguments, callback: object) -> None:
    if not (
        isinstance(trainer, Trainer)
        and trainer.args.output_dir == args.output_dir
        and any(each is callback for each in trainer.callback_handler.callbacks)
    ):
        raise TypeError(
            "make_trainer must return a Trainer with the arguments and the callback that it is "
            "given, as in lambda args, callback: Trainer(Net(), args, ..., callbacks=[callback])."
        )
