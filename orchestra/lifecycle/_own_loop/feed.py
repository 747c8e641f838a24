"""The data of one `run.batches` loop, from epoch to epoch."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from orchestra import events
from orchestra.codec.arrays import fingerprint
from orchestra.dataset import Dataset, Knob
from orchestra.dataset.internal import (
    Executor,
    Layout,
    LoaderSource,
    Node,
    StreamSource,
    check_state,
    only_values,
    plan_difference,
    source_node,
)
from orchestra.errors import ResumeError
from orchestra.lifecycle._own_loop.hazards import LastingIterators, UntoldSamplers
from orchestra.support import logger


class OwnFeed:
    """The loop may build its data anew for each epoch. If the plan is the same, that goes on from
    the old one's state, just as it would after a resume."""

    def __init__(self, saved: dict[str, Any] | None = None) -> None:
        self._saved = saved
        self._data: Any = None
        self._plan_at_open: list[dict[str, Any]] = []
        """A loader's length may go by the epoch, so a resume may find this, or the first one."""
        self._lasting, self._untold = LastingIterators(), UntoldSamplers()
        self.executor: Executor | None = None
        self._heard: dict[Knob, Any] = {}
        """It listens to its knobs only during its loop, since after a resume it is not built
        until then. These are the latest values that it knows of."""

    def open(
        self,
        data: Any,
        seed: int,
        bus: events.EventBus,
        *,
        epoch: int,
        is_resumed: bool,
        parts: list[Any],
    ) -> Executor:
        """Return its reader, at the start of the *epoch* or where it was saved."""
        self._lasting.check(data)
        self._untold.check(data)
        plan = _plan_of(data)
        wanted = _values_of(plan)
        if self.executor is None or data is not self._data:
            saved = self.state()
            self.stop()
            self._data, self.executor = data, Executor(plan, seed, bus, is_of_own_loop=True)
            self._restore(self.executor, saved, is_resumed=is_resumed)
            self._heard = _values_of(plan)
            for knob in () if saved else wanted:
                if not any(knob is part for part in parts):
                    _warn_of(knob)
        self._plan_at_open = plan.describe()
        self.executor.feedback.knobs.listen()
        if not is_resumed:
            self.executor.go_to_epoch(epoch)
            for knob, value in wanted.items():
                if fingerprint(value) != fingerprint(self._heard[knob]):
                    knob.set(value)
        return self.executor

    @property
    def unit(self) -> str:
        """What `Run.rows` can tell of it."""
        has_rows = isinstance(self._data, Dataset) or LoaderSource.takes(self._data)
        return "row" if has_rows else "batch"

    def items(self, epoch: int, group: int | None) -> Iterator[Any]:
        executor, is_pipeline = self.executor, isinstance(self._data, Dataset)
        assert executor

        def batches() -> Iterator[Any]:
            while executor.epoch == epoch and (row := executor.next_row()) is not None:
                yield only_values(row) if is_pipeline else row.columns[0][0]

        each = batches()
        return each if group is None else iter(lambda: list(islice(each, group)), [])

    def leave(self, epoch: int) -> None:
        assert self.executor
        self.executor.leave_epoch()
        self.executor.go_to_epoch(epoch + 1)
        self.executor.feedback.knobs.stop_listening()
        self._heard = _values_of(self.executor.plan)

    def state(self) -> dict[str, Any] | None:
        if self.executor is None:
            return self._saved
        state = self.executor.state()
        if self._plan_at_open != state["plan"]:
            state["plan_at_open"] = self._plan_at_open
        return state

    def stop(self) -> None:
        if self.executor:
            self.executor.stop()

    def _restore(
        self, executor: Executor, saved: dict[str, Any] | None, *, is_resumed: bool
    ) -> None:
        plan = executor.plan.describe()
        difference = saved and plan_difference(check_state(saved)["plan"], plan)
        if saved and saved.get("plan_at_open") == plan:
            difference = None
        if saved and is_resumed:
            difference = executor.changed_file(saved) or difference
        if saved and not difference:
            executor.restore(saved)
        elif is_resumed:
            raise ResumeError(
                f"Cannot resume this loop over batches: {difference or 'it had no data'}, so the "
                "steps would get other rows than in an unbroken run. Build the data as it was."
            )


def _plan_of(data: Any) -> Node:
    if isinstance(data, Dataset):
        return data._plan
    if LoaderSource.takes(data):
        return LoaderSource(loader=data)
    plan: Node = source_node("The data", data, Layout(opaque=True), shuffle=False)
    # Even a list is replayed, which finds out if the epoch's code has built another one.
    if not hasattr(data, "__iter__"):
        return plan
    return StreamSource(
        stream=data, layout=Layout(opaque=True), is_inert=type(data) in (list, tuple, range)
    )


def _values_of(plan: Node) -> dict[Knob, Any]:
    return {use.knob: use.knob.value for use in plan.all_knob_uses()}


def _warn_of(knob: Knob) -> None:
    logger.warning(
        f"The knob {knob.name!r} is not among the parts, so a resume may lose its value. Add it."
    )
