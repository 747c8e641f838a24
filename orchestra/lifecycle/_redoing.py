"""`Redoing`: the steps that an attempt takes again on purpose, and what holds among them."""

from functools import partial
from pathlib import Path
from typing import Any

from orchestra.callbacks import HookAdapter
from orchestra.core import is_at_limit
from orchestra.distributed import ProcessGroup
from orchestra.errors import DivergenceError
from orchestra.lifecycle._check import SelfCheck
from orchestra.lifecycle._part import Driver, StepOrders
from orchestra.lifecycle._redo import OtherArguments, Redo
from orchestra.lifecycle._revisit import Visit


class Redoing:
    """A revisit redoes all its steps, a fork those up to its fork point, and any other run none."""

    def __init__(self, hooks: HookAdapter, ranks: ProcessGroup, driver: Driver) -> None:
        self._hooks, self._ranks, self._driver = hooks, ranks, driver
        self.visit: Visit | None = None
        self.fork: Redo | None = None
        """The parent's steps, until the fork has saved after them."""

    def find_fork_point(self, folder: Path, step: int, arguments: dict[str, Any]) -> None:
        self.fork = self._ranks.from_leader(partial(Redo.of_fork, folder, step))
        changed = self.fork.changed_from(arguments) if self.fork else None
        if changed and self._driver.is_as_parent is False:
            raise OtherArguments(changed)

    def hold_to_history(
        self, check: SelfCheck, orders: StepOrders, arguments: dict[str, Any]
    ) -> bool:
        """Have *check* compare the redone steps with the journal's. Tell whether there are any."""
        if not (redo := self.visit.redo(self._step) if self.visit else self.fork):
            return False
        if not self._step and self._ranks.from_leader(redo.began_in_format_1):
            self._driver.begin_as_in_format_1()
        check.follow(redo, arguments)
        if self.visit:
            check.on_passed = self.visit.arrive
        orders.before_fetch[:0] = redo.rolling_back(self._hooks, self._ranks)
        return True

    def has_latest_step(self) -> bool:
        return bool(self.visit or (self.fork and self._step <= self.fork.last))

    def has_next_step(self) -> bool:
        return bool(self.visit or (self.fork and self._step < self.fork.last))

    def first_free_step(self) -> int:
        """Return the earliest that a command may change."""
        return max(self._step, self.fork.last if self.fork else 0) + 1

    def go_past_stop(self) -> None:
        """Among redone steps a stop does not hold, since the history has gone on from there."""
        control = self._hooks.control
        if control.should_training_stop and self.has_latest_step():
            control.should_training_stop = False
            self._hooks.set_flags(should_training_stop=is_at_limit(self._hooks.fold.state))

    def leave_fork_point(self) -> bool:
        """Tell, once, that a fork has taken the last of its parent's steps."""
        if is_there := not self.has_next_step():
            self.fork = None
        return is_there

    def require_done(self) -> None:
        """Training is at its end."""
        if self.visit:
            raise self.visit.ended_early()
        if self.fork and self.has_next_step():
            raise DivergenceError(
                f"{self.fork.failure}, but it ends at step {self._step}. {self.fork.remedy}"
            )

    @property
    def _step(self) -> int:
        return self._hooks.fold.state.global_step
