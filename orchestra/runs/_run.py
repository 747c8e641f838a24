"""`Run`: answers questions about a run from its journal."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from orchestra.core import TrainerState
from orchestra.errors import JournalError
from orchestra.events import Event
from orchestra.events.internal import class_of
from orchestra.journal import JournalReader, survey
from orchestra.runs._diff import Diff, diff
from orchestra.runs._fork import fork
from orchestra.runs._places import in_sandbox, reading
from orchestra.runs._replay import Replay, replay
from orchestra.runs._rows import RowTracer, SourceRow
from orchestra.runs._states import state_at
from orchestra.runs._steering import steer
from orchestra.runs._verify import findings_in
from orchestra.support import checks, plugins, sandbox, urls

Kind = str | type | None


class Run:
    """Reads a run: live, crashed or finished. It needs neither the run's code, its data nor torch.

    Each call reads the run as it is at that moment. Of a run in a bucket, only `verify` and `fork`
    download checkpoints.

    Args:
        folder: The run's `output_dir`, or its `s3://`, `gs://` or `az://` URL.

    Raises:
        JournalError: The folder has no journal. The methods raise it too, if they meet damage.

    Examples:
        >>> import orchestra
        >>> with orchestra.LiveRun("runs/falling", {}) as live:
        ...     for step in live.steps(4):
        ...         live.log(loss=12 / step)
        {'train_runtime': ...}
        >>> run = orchestra.Run("runs/falling")
        >>> [event.loss for event in run.events("train.step_ended")]
        [12.0, 6.0, 4.0, 3.0]
        >>> run.verify()
        []
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._place = os.fspath(in_sandbox(folder))
        with reading(self._place) as now:
            try:
                JournalReader(now)
            except JournalError:
                # A damaged run still opens, so that `verify` can say what is wrong with it.
                if not survey.has_journal(now):
                    raise

    def __repr__(self) -> str:
        return f"Run({urls.name_of(self._place)!r})"

    def events(self, kind: Kind = None, *, operational: bool = False) -> Iterator[Event]:
        """Yield the history: each event once, as if the run had never been interrupted.

        Args:
            kind: Keep only the events of this class, or of this stored name, such as
                `"train.step_ended"`.
            operational: Also yield the events that tell how the run was carried out, such as each
                attempt's start. Asking for such a *kind* has the same effect.
        """
        cls = _declared(kind)
        if operational or getattr(cls, "operational", False):
            found = (e for e, gone in self._journal().all_events() if e.operational or not gone)
        else:
            found = (event for event in self._journal().events() if not event.operational)
        return _of_kind(found, kind)

    def abandoned_events(self, kind: Kind = None) -> Iterator[Event]:
        """Yield the events that a resume replaced: those between its checkpoint and the kill."""
        found = (e for e, gone in self._journal().all_events() if gone and not e.operational)
        return _of_kind(found, kind)

    def state(self, step: int | None = None) -> TrainerState:
        """Return the `TrainerState` as it is now, or as it was once *step* was over."""
        step = None if step is None else checks.whole("step", step, 0)
        with self._reading() as folder:
            return state_at(folder, step)

    def metrics(self) -> list[dict[str, Any]]:
        """Return the log history: a dict for each log, with its `step`."""
        return self.state().log_history

    def rows(self, step: int) -> list[SourceRow]:
        """Find out which rows of the data a step trained on.

        Args:
            step: The step's number, from 1.

        Returns:
            The rows in the order of the step's batches. Each is an int, its index in its source,
            and also has the attributes `source` and `file`.
        """
        step = checks.whole("step", step, 1)
        with urls.in_errors():
            return RowTracer(self._journal().history(from_step=step)).rows_of_step(step)

    def steps_with(self, row: int, source: int | None = None, file: str | None = None) -> list[int]:
        """Return the steps that saw a row. *source* and the end of a *file*'s path narrow it."""
        source = None if source is None else checks.whole("source", source, 0)
        with urls.in_errors():
            tracer = RowTracer(self._journal().history())
            return tracer.steps_with(checks.whole("row", row, 0), source, file)

    def replay(self, callbacks: Iterable[Any]) -> Replay:
        """Find out what other callbacks would have decided, without training.

        Their hooks are called on the recorded history, up to the first decision that differs.

        Args:
            callbacks: A list of new callbacks.

        Returns:
            An object with the `state` at which the replay ended, and a `difference`. That is None,
            or has the `step`, the `hook`, the flag's `name`, and its `recorded` and `replayed`
            values.

        Raises:
            ReplayError: A callback uses the model, the optimiser or the data.
        """
        if not isinstance(callbacks, Iterable) or isinstance(callbacks, str):
            raise TypeError(f"callbacks must be a list. Write replay([{callbacks!r}]).")
        with self._reading() as folder:
            return replay(folder, callbacks)

    def diff(self, other: "Run | str | os.PathLike[str]") -> Diff:
        """Compare the arguments, the versions and the histories of this run and another.

        Args:
            other: A `Run`, a folder or a URL.

        Returns:
            An object with `same_history`. Its `arguments`, `environment`, `steps` and `commands`
            have both runs' values. Its `rows`, `learning_rate`, `loss` and `event` are each None,
            or have the first `step` at which that differs, and the two `values`.
        """
        place = other._place if isinstance(other, Run) else in_sandbox(other)
        with reading(self._place) as ours, reading(place) as theirs:
            return diff(ours, theirs)

    def fork(self, step: int, to: str | os.PathLike[str]) -> "Run":
        """Branch the run into a new folder, where a script can resume it with `"auto"`.

        If *step* has no checkpoint, the script first redoes the steps since the one before, as this
        run took them. A stop that a callback had asked for no longer holds. Either run may be in a
        bucket, so this also downloads a checkpoint, or uploads one.

        Args:
            step: The last step that the two runs share.
            to: A new or empty folder outside this one, or a URL.

        Returns:
            The new run.
        """
        to = urls.name_of(sandbox.current.to_write(urls.to_local(to)))
        with urls.in_errors():
            fork(self._place, checks.whole("step", step, 0), to)
        return Run(to)

    def steer(self, command: str, value: Any = None, *, step: int | None = None) -> None:
        """Leave a command that acts on *step*, or else on the next. It does not wait for the run.

        A run that is not live takes it when it is resumed. Every later attempt, and every revisit,
        applies it at the same step.

        Args:
            command: `"save"`, `"evaluate"` or `"stop"`, after that step; `"skip"`, which drops its
                update; `"lr_scale"`, which multiplies the scheduled rate from then on by *value*;
                or `"knob"`, whose *value* is `{name: new value}`.

        Raises:
            ValueError: For a past step, an unknown command or knob, or a bad value.
        """
        steer(self._place, command, value, step)

    def verify(self) -> list[str]:
        """Return a sentence for each part of the journal or the checkpoints that is not intact."""
        return findings_in(self._place).problems

    def _journal(self) -> JournalReader:
        with reading(self._place) as folder:
            return JournalReader(folder)

    @contextmanager
    def _reading(self) -> Iterator[str]:
        """A folder keeps its spelling, since a state's paths begin with it."""
        with reading(self._place) as folder:
            yield self._place if folder == Path(self._place) else str(folder)


def _declared(kind: Kind) -> type | None:
    """Return an event's class. Asking for a plugin's event by name loads that plugin."""
    if not isinstance(kind, str):
        return kind
    if class_of(kind) is None and any(offer.name == kind for offer in plugins.offers()):
        plugins.load(kind, "event", "Run.events")
    return class_of(kind)


def _naming_urls(found: Iterator[Event]) -> Iterator[Event]:
    with urls.in_errors():
        yield from found


def _of_kind(found: Iterator[Event], kind: Kind) -> Iterator[Event]:
    found = _naming_urls(found)
    if kind is None:
        return found
    if isinstance(kind, str):
        return (event for event in found if event.kind == kind)
    if isinstance(kind, type):
        return (event for event in found if isinstance(event, kind))
    raise TypeError(f"kind must be an event's class or its stored name, but got {kind!r}.")
