"""Runs a plan epoch by epoch, publishes what it delivers, and saves and restores its place."""

import copy
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from orchestra import events
from orchestra.core import _checks
from orchestra.core._logging import logger
from orchestra.dataset._context import Context
from orchestra.dataset._draws import Shelter
from orchestra.dataset._optimizer import optimized
from orchestra.dataset._plan import Node
from orchestra.dataset._positions import TAG_STRIDE, skips_in, source_positions
from orchestra.dataset._rows import Rows
from orchestra.errors import PipelineError, ResumeError

_STATE_VERSION = 1


class Executor:
    _pass: int | None
    """The epoch whose pass the cursors last began."""
    _in_epoch: bool
    _failed: bool

    def __init__(self, plan: Node, seed: int, bus: events.EventBus | None = None) -> None:
        self.plan = plan
        self._bus = bus
        self._description = plan.describe()
        self._open(seed)
        self.epoch = 0
        """The epoch under way, or between epochs the next one."""
        self._announced = self._has_warned = False

    @property
    def seed(self) -> int:
        return self._context.seed

    def next_row(self) -> Rows | None:
        """Return the next row, or None at the end of an epoch, after which the next one begins."""
        if self._failed:
            raise PipelineError(
                "This iterator failed or was interrupted in the middle of a row, so its place is "
                "lost. Create a new one, or go back to a saved place with load_state_dict()."
            )
        if not self._in_epoch:
            self._begin_epoch()
        self._failed = True
        try:
            if self._shelter is None:
                row = self._cursor.take(1)
            else:
                with self._shelter:
                    row = self._cursor.take(1)
        except BaseException:
            self.close()
            raise
        self._failed = False
        if not row.positions:
            self._end_epoch()
            return None
        if self._context.may_skip_rows:
            self._report(skips_in(row.positions))
        if self._bus is not None:
            self._bus.publish(_delivered(row))
        return row

    def go_to_epoch(self, epoch: int) -> None:
        """Leave the epoch under way. The next row is the first of *epoch*."""
        self.epoch, self._in_epoch = epoch, False

    def state(self) -> dict[str, Any]:
        if self._failed:
            raise PipelineError(
                "This iterator failed in the middle of a row, so it has no place to save. "
                "Use a state that was taken before the error."
            )
        return {
            "version": _STATE_VERSION,
            "seed": self.seed,
            "plan": copy.deepcopy(self._description),
            "epoch": self.epoch,
            "in_epoch": self._in_epoch,
            "pass": self._pass,
            "stages": self._stages_state() if self._has_place() else None,
        }

    def restore(self, state: dict[str, Any]) -> None:
        """Go to a saved place, and take on its seed. The caller has compared the plans."""
        self.close()
        self._open(state["seed"])
        self._failed = True
        if state["stages"] is not None:
            self._context.reads_ahead = False
            with self._sheltered():
                self._cursor.restore(state["pass"] or 0, copy.deepcopy(state["stages"]))
            self._context.reads_ahead = True
        self.epoch, self._in_epoch, self._pass = state["epoch"], state["in_epoch"], state["pass"]
        self._announced = state["pass"] is not None
        self._failed = False

    def close(self) -> None:
        self._cursor.close()

    def _open(self, seed: int) -> None:
        self._context = Context(seed)
        self._cursor = optimized(self.plan).open(self._context)
        self._shelter = Shelter() if self._context.runs_user_code else None
        self._pass = None
        self._in_epoch = self._failed = False

    def _stages_state(self) -> dict[str, Any]:
        self._context.is_saving = True
        try:
            return copy.deepcopy(self._cursor.state())
        finally:
            self._context.is_saving = False

    def _has_place(self) -> bool:
        # Between epochs, only a source with a state of its own has anything to remember.
        return self._in_epoch or self.plan.has_own_state()

    def _sheltered(self) -> AbstractContextManager[None]:
        return self._shelter or nullcontext()

    def _begin_epoch(self) -> None:
        if not self._announced:
            self._announced = True
            self._publish(events.PipelineStarted(plan=self._description, seed=self.seed))
        self._cursor.begin(self.epoch)
        self._pass, self._in_epoch = self.epoch, True
        self._publish(events.DataEpochBegan(index=self.epoch))

    def _end_epoch(self) -> None:
        if self._context.may_skip_rows:
            with self._sheltered():
                trailing = self._cursor.trailing_skips()
            self._report(trailing)
        self._in_epoch = False
        self.epoch += 1
        self._publish(events.DataEpochEnded(index=self.epoch - 1))

    def _report(self, skips: Iterable[events.RowSkipped]) -> None:
        for skip in skips:
            if not self._has_warned:
                self._has_warned = True
                logger.warning(
                    f"{skip.stage} skips {skip.row}: {skip.error.rstrip('.')}. This and any "
                    "further skips are published as RowSkipped events."
                )
            self._publish(skip)

    def _publish(self, event: events.Event) -> None:
        if self._bus is not None:
            self._bus.publish(event)


def check_state(state: object) -> dict[str, Any]:
    if isinstance(state, dict) and isinstance(state.get("version"), int):
        _checks.refuse_newer("This iterator state", "format", state["version"], _STATE_VERSION)
        if state.keys() >= {"seed", "plan", "epoch", "in_epoch", "pass", "stages"}:
            return state
    raise ResumeError("This is not an iterator's state. Give what its state_dict() returned.")


def plan_difference(saved: list[dict[str, Any]], current: list[dict[str, Any]]) -> str | None:
    """Say how two plan descriptions differ, with both values."""
    if [stage["op"] for stage in saved] != [stage["op"] for stage in current]:
        before, now = (" > ".join(stage["op"] for stage in plan) for plan in (saved, current))
        return f"it was saved with the plan [{before}], but the plan is now [{now}]"
    for old, new in zip(saved, current, strict=True):
        for name in {**old, **new}:
            if old.get(name) != new.get(name):
                return (
                    f"it was saved with {name}={old.get(name)} in the stage '{old['op']}', "
                    f"which now has {name}={new.get(name)}"
                )
    return None


def _delivered(row: Rows) -> events.BatchDelivered:
    position = row.positions[0]
    if type(position) is range and position.step == 1:
        return events.BatchDelivered(first=position.start, count=len(position))
    if type(position) is int:
        return events.BatchDelivered(first=position % TAG_STRIDE, count=1)
    positions = [each % TAG_STRIDE for each in source_positions(position)]
    first, count = positions[0], len(positions)
    is_consecutive = positions == list(range(first, first + count))
    listed = None if is_consecutive else tuple(positions)
    return events.BatchDelivered(first=first, count=count, positions=listed)
