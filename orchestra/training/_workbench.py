"""What a Trainer's calls share: the bus, the fold, the callbacks and the model's backend."""

from collections.abc import Callable
from typing import Any, Literal

import attrs

from orchestra import events
from orchestra.backends import Backend
from orchestra.callbacks import CallbackHandler, HookAdapter, callback_states
from orchestra.codec import to_plain
from orchestra.core import Fold, TrainingArguments
from orchestra.distributed import ProcessGroup
from orchestra.events.internal import Turn
from orchestra.rng import rng_keys

LogSource = Literal["training", "evaluation", "summary", "user"]


@attrs.frozen
class CallbackRestoration:
    """What restoring the callbacks needs during a resume, besides the trainer's state."""

    arrays: dict[str, Any]
    changed_arguments: callback_states.Arguments


class Workbench:
    def __init__(self, backend: Backend, args: TrainingArguments, handler: CallbackHandler) -> None:
        self.backend = backend
        self.bus = handler.bus = events.EventBus()
        self.process_group = backend._ranks.process_group if backend._ranks else ProcessGroup()
        self.fold = Fold(args.output_dir, self.process_group.rank, self.process_group.local_rank)
        folded = self.fold.event_types()
        for event_type in folded:
            if event_type.__base__ not in folded:  # or its base's subscription brings it
                self.bus._subscribe(event_type, self.fold.apply, Turn.FOLD)
        self.hooks = HookAdapter(self.bus, handler, args, self.fold)
        self.collator_tokenizer: Any = None
        self.log_override: Callable[[dict[str, Any]], None] | None = None
        """A subclass's own `Trainer.log`, which sees every log on its way."""
        self._log_source: LogSource = "user"
        self.evaluations_under_way = 0
        self.can_leave_evaluations = True
        """False if they run inside an override, which may have swapped the weights for them."""
        self.between_evaluated_batches: Callable[[], None] = lambda: None
        self.companions: list[object] = []
        """What is checkpointed like a callback, but is not in the handler's list."""

    @property
    def args(self) -> TrainingArguments:
        return self.hooks.args

    def exportables(self) -> list[object]:
        return [*self.hooks.handler.callbacks, *self.companions]

    def restore_in_place(self, restoration: CallbackRestoration) -> None:
        """Give the exportables and the control their state from `state.stateful_callbacks`."""
        states = self.fold.state.stateful_callbacks
        callback_states.restore_in_place(
            self.exportables(),
            callback_states.Exported(states, restoration.arrays),
            restoration.changed_arguments,
            self.backend.weights().values(),
        )
        self.hooks.set_control(callback_states.saved_control(states) or self.hooks.control)

    def seed_for(self, *place: int | str) -> int:
        """Return a seed that is this rank's own."""
        rank = ("rank", self.process_group.rank) if self.process_group.rank else ()
        return rng_keys.derive_int(self.args.seed, *place, *rank, bits=32)

    def end_evaluated_batches(self, first: int, count: int = 1) -> None:
        for index in range(first, first + count):
            self.bus.publish(events.PredictionStepped(index=index))
        self.between_evaluated_batches()

    def log(self, logs: dict[str, Any], source: LogSource) -> None:
        """Add *logs* to the history. It gains the epoch, and whatever `on_log` writes to it."""
        self._log_source = source
        try:
            (self.log_override or self.record_log)(logs)
        finally:
            self._log_source = "user"

    def is_passing_log(self) -> bool:
        """Tell whether one of the loop's own logs is on its way through the override."""
        return self._log_source != "user"

    def record_log(self, logs: dict[str, Any]) -> None:
        state, source, self._log_source = self.fold.state, self._log_source, "user"
        logs["epoch"] = state.epoch
        self.announce(
            logs,
            "logs",
            lambda copy: events.Logged(step=state.global_step, source=source, logs=copy),
        )

    def announce(
        self, values: dict[str, Any], name: str, make_event: Callable[[Any], events.Event]
    ) -> None:
        """Publish an event with a copy of *values*, while its hook gets that very dict."""
        values.update(to_plain(values, name))
        with self.hooks.passing(values):
            self.bus.publish(make_event(to_plain(values, name)))
        values.update(to_plain(values, name))
