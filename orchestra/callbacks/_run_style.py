"""Subscribes to the bus, and calls the `RunCallback` hook that belongs to each event."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

from orchestra import events
from orchestra.callbacks._adapter import HookAdapter
from orchestra.callbacks._base import TrainerCallback
from orchestra.codec.packing import Packer
from orchestra.core import RunArguments, RunCallback, RunContext
from orchestra.errors import UnstorableError

_HOOKS: dict[type[events.Event], str] = {
    events.TrainBegan: "begin",
    events.EpochBegan: "epoch_begin",
    events.StepBegan: "step_begin",
    events.StepEnded: "step_end",
    events.EpochEnded: "epoch_end",
    events.TrainEnded: "end",
}
_READS_STOP = {"step_end": "on_step_end", "epoch_end": "on_epoch_end"}


class RunStyleAdapter:
    """Keeps the one live `RunContext` of a run.

    *arguments* has what does not change. `element()` returns the step's data, and `outputs(loss)`
    what the network made of it.
    """

    def __init__(
        self,
        callbacks: Sequence[RunCallback],
        arguments: RunArguments,
        *,
        element: Callable[[], Any],
        outputs: Callable[[float], Any],
    ) -> None:
        self._callbacks = callbacks
        self._arguments = arguments
        self._element = element
        self._outputs = outputs
        self.context = RunContext(arguments)
        arguments.update(mode="train", net_outputs=None, train_dataset_element=None)

    @contextmanager
    def listening(self, hooks: HookAdapter) -> Iterator[None]:
        with ExitStack() as stack:
            for event_type, hook in _HOOKS.items():
                handler = partial(self._call, hook, hooks)
                stack.callback(hooks.bus.subscribe(event_type, handler).remove)
            yield

    def state(self) -> dict[str, Any]:
        outputs = self._arguments["net_outputs"]
        with suppress(UnstorableError):
            Packer(0).pack(outputs, "net_outputs")
            return {"net_outputs": outputs}
        return {"net_outputs": None}

    def restore(self, state: dict[str, Any]) -> None:
        self._arguments.update(state)
        self.context._stop_requested = False  # one that holds is in the control

    def _call(self, hook: str, hooks: HookAdapter, event: Any) -> None:
        arguments, fold = self._arguments, hooks.fold
        arguments["epoch_num"] = fold.state.num_train_epochs
        arguments["cur_epoch_num"] = max(1, fold.progress.epoch_index + 1)
        arguments["cur_step_num"] = fold.state.global_step + (hook == "step_begin")
        if hook == "step_begin":
            arguments["train_dataset_element"] = self._element()
        elif hook == "step_end":
            arguments["net_outputs"] = self._outputs(event.loss)
        for callback in self._callbacks:
            # A TrainerCallback means something else by on_train_begin and on_train_end.
            name = hook if isinstance(callback, TrainerCallback) else f"on_train_{hook}"
            getattr(callback, name)(self.context)
        if hook in _READS_STOP and self.context.get_stop_requested():
            hooks.request_stop(_READS_STOP[hook])
