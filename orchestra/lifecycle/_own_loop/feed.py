"""The data of one `run.batches` loop, from epoch to epoch."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from orchestra import events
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
from orchestra.support import logger


class OwnFeed:
    """The loop may build its data anew for each epoch. If the plan is the same, that goes on from
    the old one's state, just as it would after a resume."""

    def __init__(self, saved: dict[str, Any] | None = None) -> None:
        self._saved = saved
        self._data: Any = None
        self.executor: Executor | None = None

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
        if self.executor is None or data is not self._data:
            saved, plan = self.state(), _plan_of(data)
            self.stop()
            knobs = {use.knob: None for use in plan.all_knob_uses()}
            news = [] if is_resumed else [(k, k.value) for k in knobs if k._is_unheard]
            self._data, self.executor = data, Executor(plan, seed, bus)
            self._restore(self.executor, saved, is_resumed=is_resumed)
            for knob in knobs:
                knob._is_unheard = False
                if not (saved or any(knob is part for part in parts)):
                    _warn_of(knob)
            for knob, value in news if saved else ():
                knob.set(value)
        if not is_resumed:
            self.executor.go_to_epoch(epoch)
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

    def state(self) -> dict[str, Any] | None:
        return self.executor.state() if self.executor else self._saved

    def stop(self) -> None:
        if self.executor:
            self.executor.stop()

    def _restore(
        self, executor: Executor, saved: dict[str, Any] | None, *, is_resumed: bool
    ) -> None:
        difference = saved and plan_difference(check_state(saved)["plan"], executor.plan.describe())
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
    return (
        StreamSource(stream=data, layout=Layout(opaque=True)) if hasattr(data, "__iter__") else plan
    )


def _warn_of(knob: Knob) -> None:
    logger.warning(
        f"The knob {knob.name!r} is not among the parts, so after a resume it has its saved value "
        "only once run.batches has been given its pipeline. Add it to the parts."
    )
