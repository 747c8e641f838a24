"""What a Trainer's calls share: the bus, the fold, the callbacks and the model's backend."""

from collections.abc import Callable
from typing import Any, Literal

from orchestra import events
from orchestra.backends._protocol import Backend
from orchestra.callbacks._adapter import HookAdapter
from orchestra.callbacks._handler import CallbackHandler
from orchestra.core._arguments import TrainingArguments
from orchestra.core._fold import Fold
from orchestra.core._plain import to_plain
from orchestra.events._bus import Turn

LogSource = Literal["training", "evaluation", "summary", "user"]


class Workbench:
    def __init__(self, backend: Backend, args: TrainingArguments, handler: CallbackHandler) -> None:
        self.backend = backend
        self.bus = handler.bus = events.EventBus()
        self.fold = Fold(args.output_dir)
        for event_type in self.fold.event_types():
            self.bus._subscribe(event_type, self.fold.apply, Turn.FOLD)
        self.hooks = HookAdapter(self.bus, handler, args, self.fold)

    @property
    def args(self) -> TrainingArguments:
        return self.hooks.args

    def log(self, logs: dict[str, Any], source: LogSource) -> None:
        """Add *logs* to the history. It gains the epoch, and whatever `on_log` writes to it."""
        state = self.fold.state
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
