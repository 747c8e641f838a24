"""`Commands`: takes what `Run.steer` has left, and applies each at its step in every attempt."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from time import monotonic
from typing import Any

import msgspec

from orchestra import events
from orchestra.callbacks import HookAdapter
from orchestra.disk import durable
from orchestra.distributed import ProcessGroup
from orchestra.errors import RunFolderError
from orchestra.events.internal import Turn
from orchestra.journal import Step, commands
from orchestra.journal.commands import Command
from orchestra.lifecycle._part import Draft, Driver, Part, StepOrders
from orchestra.lifecycle._resume import Resume
from orchestra.support import logger

_SECONDS_BETWEEN_LOOKS = 0.05
_LOOKING_SHARE = 0.001
_FLAGS = {"save": "should_save", "evaluate": "should_evaluate", "stop": "should_training_stop"}


class Commands(Part):
    def __init__(
        self, hooks: HookAdapter, ranks: ProcessGroup, driver: Driver, orders: StepOrders
    ) -> None:
        self._hooks, self._ranks, self._driver, self._orders = hooks, ranks, driver, orders
        self._all: list[Command] = []
        self._announced: list[Command] = []
        self._due: list[Command] = []
        """Those for the step whose batches are being fetched."""
        self._replaced: list[tuple[Any, Any]] = []
        """The knobs that those have set, with their earlier values."""
        self._folder: Path | None = None
        self._next_look, self._left_here = 0.0, 0
        self._subscription: events.Subscription | None = None

    @contextmanager
    def following(self, folder: Path, run: str, attempt: int | None) -> Iterator[None]:
        """Apply the folder's recorded commands. An *attempt* takes new ones too."""
        recorded, problems = self._ranks.from_leader(lambda: commands.recorded(folder))
        for problem in problems:
            logger.warning(problem)
        self._folder = folder if attempt is not None and self._ranks.leads else None
        self._run, self._attempt, self._next_look = run, attempt or 0, 0.0
        self._all = []
        # One that only a checkpoint has brought was taken by no attempt in this folder.
        brought = [msgspec.structs.replace(each, attempt=0) for each in self._announced]
        self._schedule([*brought, *recorded])
        try:
            yield
        finally:
            if self._subscription:
                self._subscription.remove()
                self._orders.before_fetch.remove(self._prepare)
                self._orders.after_fetch.remove(self._announce)
            self._subscription = None

    def are_waiting(self) -> bool:
        """It looks at the disk for at most a thousandth of the time."""
        if self._folder is None:
            return False
        if (now := monotonic()) < self._next_look and self._left_here == commands.left_here[0]:
            return False
        self._left_here = commands.left_here[0]
        if commands.waiting(self._folder):
            self._next_look = 0.0
            return True
        self._next_look = now + max(_SECONDS_BETWEEN_LOOKS, (monotonic() - now) / _LOOKING_SHARE)
        return False

    def take(self, earliest: int) -> None:
        """Every rank calls it. A command without a step gets the *earliest*."""
        self._schedule(self._ranks.from_leader(lambda: list(self._taken(earliest))))

    def outdate(self, earlier: Step) -> bool:
        """Tell whether an attempt took that step without a command that came later."""
        return any(
            (c.step or 0) <= earlier.number and c.attempt > earlier.segment for c in self._all
        )

    def save(self, draft: Draft) -> None:
        if self._announced:
            draft.record["commands"], draft.format = msgspec.to_builtins(self._announced), 2

    def load(self, resume: Resume) -> None:
        self._announced = msgspec.convert(resume.record.get("commands", []), list[Command])
        self._order_scale()  # a user's loop may update the weights before its next step

    def _schedule(self, new: list[Command]) -> None:
        self._all = commands.in_order(list({each.id: each for each in [*self._all, *new]}.values()))
        if self._all and not self._subscription:
            # Before the hooks, so that the journal has the flags as it would a callback's.
            subscribe = self._hooks.bus._subscribe
            self._subscription = subscribe(events.StepEnded, self._raise_flags, Turn.JOURNAL)
            self._orders.before_fetch.append(self._prepare)
            self._orders.after_fetch.append(self._announce)

    def _taken(self, earliest: int) -> Iterator[Command]:
        folder = self._folder
        assert folder
        for path in commands.waiting(folder):
            name = path.name.removesuffix(".json")
            try:
                # After a kill, or through a bucket, it may have been recorded already.
                if not commands.is_recorded(folder, name):
                    commands.record(folder, command := self._judged(path, name, earliest))
                    if not command.refusal:
                        yield command
                if error := durable.discard(path):
                    raise error
            except (OSError, RunFolderError) as error:
                logger.warning(f"This attempt takes no more commands, since {path} stays: {error}")
                self._folder = None
                return

    def _judged(self, path: Path, name: str, earliest: int) -> Command:
        command = Command(name, self._run, "")
        try:
            command = commands.read(path)
            command = msgspec.structs.replace(command, step=command.step or earliest)
            self._check(command, earliest)
        except (ValueError, TypeError) as error:
            logger.warning(f"A command is refused, and training goes on. {error}")
            return msgspec.structs.replace(command, refusal=str(error))
        logger.info(f"Took the command {command.name} for step {command.step}.")
        fold = self._hooks.fold
        is_between = not fold.progress.in_epoch and command.step == fold.state.global_step + 1
        return msgspec.structs.replace(
            command,
            attempt=self._attempt,
            refusal=None,
            rollbacks=tuple(each["step"] for each in fold.progress.rollbacks),
            epoch=fold.progress.epoch_index + 1 if is_between else 0,
        )

    def _check(self, command: Command, earliest: int) -> None:
        commands.checked(command)
        if command.run != self._run:
            raise ValueError("It was meant for another run in this folder.")
        if (command.step or 0) < earliest:
            raise ValueError(f"Step {command.step} is past: the run has taken step {earliest - 1}.")
        if obstacle := self._driver.obstacle_to(command.name):
            raise ValueError(f"This run cannot obey {command.name}: {obstacle}")
        if command.name == "knob" and self._driver.knobs() is not None:
            self._knobs_for(command.value)

    def _knobs_for(self, values: dict[str, Any]) -> list[Any]:
        knobs = self._driver.knobs() or {}
        for name, value in values.items():
            if name not in knobs:
                raise ValueError(f"The run has no knob {name!r:.80}, only {sorted(knobs)}.")
            knobs[name]._check(value)
        return [knobs[name] for name in values]

    def _prepare(self) -> None:
        """One that was taken after an epoch is not to change whether that has a further batch."""
        epoch = self._hooks.fold.progress.epoch_index
        self._due, self._replaced = [], []
        self._set_knobs([each for each in self._of_this_step() if each.epoch <= epoch])

    def _of_this_step(self) -> list[Command]:
        """One that followed a rollback waits for it, as long as the run is on its way there."""
        fold = self._hooks.fold
        step, count = fold.state.global_step + 1, len(fold.progress.rollbacks)
        return [
            each
            for each in self._all
            if each.step == step
            and not (count < len(each.rollbacks) and step <= each.rollbacks[count])
            and all(each.id != other.id for other in self._announced)
        ]

    def _set_knobs(self, due: list[Command]) -> None:
        for command in due:
            try:
                knobs = self._knobs_for(command.value) if command.name == "knob" else []
            except (ValueError, TypeError) as error:
                logger.warning(f"The command for step {command.step} is left out. {error}")
                continue
            self._due.append(command)
            for knob in knobs:
                self._replaced.append((knob, knob._value))
                knob.set(command.value[knob.name])

    def _warn_of_missed(self, step: int) -> None:
        count = len(self._hooks.fold.progress.rollbacks)
        for each in self._all:
            if each.rollbacks[count : count + 1] == (step - 1,) and (each.step or 0) < step:
                logger.warning(
                    f"The command {each.name} for step {each.step} is left out: it followed a "
                    f"rollback from step {step - 1}, which this attempt has passed without a "
                    "fault. Give it again if you still want it."
                )

    def _announce(self, has_batches: bool) -> None:
        """At an epoch's end they wait, so that neither its hooks nor its save get to see them."""
        if not has_batches:
            for knob, value in reversed(self._replaced):
                knob.set(value)
            return
        step, orders = self._hooks.fold.state.global_step + 1, self._orders
        # The data or an earlier command has changed, and moved the step into an earlier epoch.
        epoch = self._hooks.fold.progress.epoch_index
        self._set_knobs([each for each in self._of_this_step() if each.epoch > epoch])
        self._warn_of_missed(step)
        self._announced += self._due
        for each in self._due:
            self._hooks.bus.publish(events.Steered(step=step, command=each.name, value=each.value))
        self._order_scale()
        orders.skips = any((each.name, each.step) == ("skip", step) for each in self._announced)

    def _order_scale(self) -> None:
        scales = [each.value for each in self._announced if each.name == "lr_scale"]
        self._orders.lr_scale = float(scales[-1]) if scales else 1.0

    def _raise_flags(self, event: events.StepEnded) -> None:
        for command in self._announced:
            if command.step == event.step and command.name in _FLAGS:
                setattr(self._hooks.control, _FLAGS[command.name], True)
