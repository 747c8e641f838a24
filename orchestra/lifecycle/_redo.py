"""Steps that are taken again on purpose, for a revisit or a fork. Any difference is an error."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from enum import Enum
from pathlib import Path
from typing import Any, TypeVar

import attrs

from orchestra import events
from orchestra.callbacks import HookAdapter
from orchestra.codec import strict_json
from orchestra.core import operational_in
from orchestra.distributed import ProcessGroup
from orchestra.errors import ResumeError
from orchestra.journal import History, JournalReader, Step, fork_point
from orchestra.lifecycle._signals import Interruption
from orchestra.lifecycle._start import AUTO, ResumeRequest

T = TypeVar("T")


def harmless_in(arguments: dict[str, Any]) -> set[str]:
    """Return the names of those whose change leaves every step as it was."""
    return {*operational_in(arguments), "disable_tqdm", "report_to", "run_name", "save_total_limit"}


@attrs.frozen(kw_only=True)
class Redo:
    """The steps after *first*, up to *last*, of the history that ends in *segment*."""

    folder: Path
    first: int
    last: int
    segment: int | None = None
    failure: str
    remedy: str
    arguments: dict[str, Any] = attrs.Factory(dict)
    """For a fork, the parent's."""

    @classmethod
    def of_fork(cls, folder: Path, step: int) -> "Redo | None":
        """Return what a run that starts at *step* has yet to do as its parent did."""
        if not (point := fork_point.read(folder)) or step >= point.step:
            return None
        return cls(
            folder=folder,
            first=step,
            last=point.step,
            segment=point.segment,
            arguments=point.arguments,
            failure=f"This fork has to take the steps up to {point.step} as its parent did",
            remedy=f"Let your change act only after step {point.step}, or fork at a checkpoint.",
        )

    def steps(self) -> Iterator[Step]:
        return (each for each in self._history().steps() if each.number > self.first)

    def rolling_back(self, hooks: HookAdapter, ranks: ProcessGroup) -> list[Callable[[], None]]:
        """Return what has the guard drop, before a step, the batches that it did at the time."""
        rollbacks: list[Any] = ranks.from_leader(
            lambda: [line.events()[0] for line in self._history().skim(events.RolledBack.kind)]
        )

        def publish() -> None:
            fold, step = hooks.fold, hooks.fold.state.global_step
            known = [(each["epoch_index"], each["dropped"]) for each in fold.progress.rollbacks]
            # One that went back further has brought the earlier ones along.
            due = [n for n, each in enumerate(rollbacks, 1) if each.to_step <= step]
            for each in rollbacks[: max(due, default=0)]:
                if (each.epoch_index, each.dropped) not in known:
                    hooks.bus.publish(each)

        return [publish] if rollbacks else []

    def changed_from(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Return the parent's values of the arguments that may change a step."""
        changed = _other_than(arguments, self.arguments)
        return {name: value for name, value in changed.items() if name != "world_size"}

    def began_in_format_1(self) -> bool:
        """The argument `on_divergence` is the mark of a later release."""
        first = next(self._attempts(), None)
        return first is not None and "on_divergence" not in first["arguments"]

    def suspects(self, step: int, arguments: dict[str, Any]) -> list[str]:
        """Name the arguments with which the steps up to that one were taken otherwise."""
        since: dict[int, dict[str, Any]] = {}
        for each in self._attempts():
            if each["step"] < step:
                since[max(each["step"], self.first) + 1] = each["arguments"]
        return [
            f"the run had {name}={value!r:.80} at step {first}"
            for first, then in since.items()
            for name, value in sorted(_other_than(arguments, then).items())
        ]

    def _attempts(self) -> Iterator[dict[str, Any]]:
        history = JournalReader(self.folder, through=self.segment).history()
        return (line.data for line in history.skim(events.AttemptStarted.kind))

    def _history(self) -> History:
        journal = JournalReader(self.folder, through=self.segment)
        return journal.history(from_step=self.first).since(self.first).until(self.last)


def _other_than(arguments: dict[str, Any], then: dict[str, Any]) -> dict[str, Any]:
    names = strict_json.differing(arguments, then).keys() & then.keys()
    return {name: then[name] for name in names.difference(harmless_in(arguments))}


class OtherArguments(ResumeError):
    """A fork has yet to redo its parent's steps, and was given other arguments than those had."""

    def __init__(self, values: dict[str, Any]) -> None:
        super().__init__(values)
        self.values = values


class AtForkPoint(Interruption):
    """The run has saved there, and is to go on with its own arguments."""

    def __init__(self) -> None:
        super().__init__("fork point")


def through_fork_point(train: Callable[[Any, bool], T], request: ResumeRequest, args: Any) -> T:
    """Return `train(request, False)`. If need be, call it first with True, as the parent was."""
    try:
        return train(request, False)
    except OtherArguments as other:
        values = other.values
    with _changed(args, values), suppress(AtForkPoint):
        train(request, True)
    return train(AUTO, False)


@contextmanager
def _changed(args: Any, values: dict[str, Any]) -> Iterator[None]:
    own = {name: getattr(args, name) for name in values}
    for name, value in values.items():
        setattr(args, name, type(own[name])(value) if isinstance(own[name], Enum) else value)
    try:
        yield
    finally:
        for name, value in own.items():
            setattr(args, name, value)
