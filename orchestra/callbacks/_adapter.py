"""Subscribes to the bus, and calls the `TrainerCallback` hook that belongs to each event."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

from orchestra import events
from orchestra.callbacks._base import STEP_HOOKS
from orchestra.callbacks._handler import CallbackHandler
from orchestra.codec import strict_json, to_plain
from orchestra.core import (
    TO_LOG,
    Fold,
    TrainerControl,
    TrainingArguments,
    flags_of,
    warn_of_dead_flag,
    watched_metric,
)
from orchestra.distributed import ProcessGroup
from orchestra.events.internal import Turn
from orchestra.support import logger

# For each event: its hook, and the flags that are cleared just before it.
HOOKS: dict[type[events.Event], tuple[str, tuple[str, ...]]] = {
    events.TrainerInitialized: ("on_init_end", ()),
    events.TrainBegan: ("on_train_begin", ("should_training_stop",)),
    events.EpochBegan: ("on_epoch_begin", ("should_epoch_stop",)),
    events.StepBegan: ("on_step_begin", ("should_log", "should_evaluate", "should_save")),
    events.SubstepEnded: ("on_substep_end", ()),
    events.GradientsReady: ("on_pre_optimizer_step", ()),
    events.OptimizerStepped: ("on_optimizer_step", ()),
    events.StepEnded: ("on_step_end", ()),
    events.EpochEnded: ("on_epoch_end", ()),
    events.Logged: ("on_log", ("should_log",)),
    events.PredictionStepped: ("on_prediction_step", ()),
    events.Evaluated: ("on_evaluate", ("should_evaluate",)),
    events.Predicted: ("on_predict", ()),
    events.Saved: ("on_save", ("should_save",)),
    events.TrainEnded: ("on_train_end", ()),
}
VALUES_KEYWORD = {"on_log": "logs", "on_evaluate": "metrics", "on_predict": "metrics"}

_INSIDE_A_STEP = STEP_HOOKS[:-1]
_HARMLESS_PACKAGES = ("orchestra.callbacks.", "orchestra.integrations.")

LogSource = Literal["training", "evaluation", "summary", "user"]


class HookAdapter:
    """Has a bus with its fold. Owns the control, and records what hooks write to it and to logs.

    A Trainer keeps one from run to run, since it also evaluates between them.
    """

    def __init__(
        self, handler: CallbackHandler, args: TrainingArguments, ranks: ProcessGroup
    ) -> None:
        self.handler = handler
        self.args = args
        bus = self.bus = handler.bus = events.EventBus()
        self.fold = Fold(args.output_dir, ranks.rank, ranks.local_rank)
        folded = self.fold.event_types()
        for event_type in folded:
            if event_type.__base__ not in folded:  # or its base's subscription brings it
                bus._subscribe(event_type, self.fold.apply, Turn.FOLD)
        self.log_override: Callable[[dict[str, Any]], None] | None = None
        """A subclass's own `Trainer.log`, which sees every log on its way."""
        self.log_source: LogSource = "user"
        """That of the log which is on its way."""
        self._values: dict[str, Any] | None = None
        self._is_logging_for_on_log = False
        self._judged_attributes: set[str] = set()
        self._judged_keys: set[str] = set()
        self.warns_of_unlogged = True
        self.defers_on_save = False
        """Whether `Saved` leaves its hook to the one who commits the checkpoint."""
        self.set_control(TrainerControl())
        calls = {**dict.fromkeys(VALUES_KEYWORD, self._call_with_values), "on_save": self._on_save}
        for event_type, (hook, cleared) in HOOKS.items():
            call = calls.get(hook, self._call)
            bus.subscribe(event_type, partial(call, hook, dict.fromkeys(cleared, False)))

    def set_control(self, control: TrainerControl) -> None:
        """Replace the control, without recording its flags as a callback's writes."""
        self.control = control
        self._remember_control()

    def log(self, logs: dict[str, Any], source: LogSource) -> None:
        """Add *logs* to the history. It gains the epoch, and whatever `on_log` writes to it."""
        self.log_source = source
        try:
            (self.log_override or self.record_log)(logs)
        finally:
            self.log_source = "user"

    def record_log(self, logs: dict[str, Any]) -> None:
        source, self.log_source = self.log_source, "user"
        logs["epoch"] = self.fold.state.epoch
        self.announce(events.Logged, "logs", logs, source=source)

    def log_evaluation(self, metrics: dict[str, Any]) -> None:
        self.log(metrics, "evaluation")
        self.announce(events.Evaluated, "metrics", metrics)

    def announce(
        self, kind: Callable[..., events.Event], name: str, values: dict[str, Any], **fields: Any
    ) -> None:
        """Publish an event with a copy of *values*, while its hook gets that very dict."""
        values.update(to_plain(values, name))
        outer, self._values = self._values, values
        try:
            fields[name] = to_plain(values, name)
            self.bus.publish(kind(step=self.fold.state.global_step, **fields))
        finally:
            self._values = outer
        values.update(to_plain(values, name))

    def set_flags(self, **flags: bool) -> None:
        """Write flags on the loop's own account."""
        vars(self.control).update(flags)
        self._recorded.update(flags)

    def request_stop(self, hook: str) -> None:
        """Stop training, as if a callback had asked for it in *hook*."""
        self.control.should_training_stop = True
        self._record_control(hook)

    def adopt_flags(self, names: list[str], *, stop_is_requested: bool) -> None:
        """Raise the flags that another rank's callbacks have raised."""
        vars(self.control).update(dict.fromkeys(names, True))
        if stop_is_requested:
            self.control.should_training_stop = True
        if names:
            self._record_control("another rank")

    def is_cut_short(self) -> bool:
        """Tell whether a callback has asked to end the epoch or the run."""
        return bool(self.control.should_epoch_stop or self.control.should_training_stop)

    def has_gradient_listeners(self) -> bool:
        """Tell whether user code runs while a step's gradients are there."""
        hooks, listeners = self.handler._current_hooks(), self.bus._listeners
        # This adapter is one listener.
        return bool(
            hooks["on_pre_optimizer_step"]
            or hooks["on_optimizer_step"]
            or listeners[events.GradientsReady] > 1
            or listeners[events.OptimizerStepped] > 1
        )

    def has_begin_listeners(self) -> bool:
        """Tell whether user code runs when a resume repeats the begin of the run or the epoch."""
        begins = (events.TrainResumed, events.EpochResumed)
        hooked = [
            c
            for name in ("on_train_begin", "on_epoch_begin")
            for c in self.handler._overriding(name)
        ]
        are_ours = all(type(each).__module__.startswith(_HARMLESS_PACKAGES) for each in hooked)
        return not are_ours or any(self.bus._listeners[each] > 1 for each in begins)

    def has_substep_listeners(self) -> bool:
        """Tell whether user code runs between a step's batches."""
        has_hooks = bool(self.handler._current_hooks()["on_substep_end"])
        return has_hooks or self.bus._listeners[events.SubstepEnded] > 1

    def has_loss_listeners(self) -> bool:
        """Tell whether user code sees a step's loss as soon as it ends."""
        return self.handler._wants("loss") or self.bus._listeners[events.StepEnded] > 1

    def _call(self, hook: str, cleared: dict[str, bool], event: events.Event) -> None:
        if cleared:
            self.control.__dict__.update(cleared)
            self._recorded.update(cleared)
        self.control = self.handler.call_event(hook, self.args, self.fold.state, self.control)
        if self.control.__dict__ != self._recorded:
            self._record_control(hook)
            self._log_own_values(hook, event)

    def _on_save(self, hook: str, cleared: dict[str, bool], event: Any) -> None:
        if self.defers_on_save:
            self.set_flags(**cleared)
        else:
            self._call(hook, cleared, event)

    def _call_with_values(self, hook: str, cleared: dict[str, bool], event: Any) -> None:
        keyword = VALUES_KEYWORD[hook]
        before = getattr(event, keyword)
        values = to_plain(before, keyword) if self._values is None else self._values
        self.set_flags(**cleared)
        state, extra = self.fold.state, {keyword: values}
        self.control = self.handler.call_event(hook, self.args, state, self.control, **extra)
        self._record_control(hook)
        self._record_values(hook, before, values)
        self._log_own_values(hook, event)

    def _log_own_values(self, hook: str, event: events.Event) -> None:
        """Log what the hooks have given to `control.log`."""
        if TO_LOG not in vars(self.control) or hook in _INSIDE_A_STEP:
            return
        values = vars(self.control).pop(TO_LOG)
        is_repeated = isinstance(event, events.TrainResumed | events.EpochResumed)
        is_endless = hook == "on_log" and self._is_logging_for_on_log
        if is_repeated or is_endless:
            return
        was_due, outer = self.control.should_log, self._is_logging_for_on_log
        self._is_logging_for_on_log |= hook == "on_log"
        try:
            with self.bus._nested():
                self.log(values, "user")
        finally:
            self._is_logging_for_on_log = outer
        if was_due:  # this entry is not the one that the flag asks for
            self.control.should_log = True
            self._record_control(hook)

    def _remember_control(self) -> None:
        self._recorded = dict(vars(self.control))
        self._recorded.pop(TO_LOG, None)  # so that waiting values count as a change at each hook

    def _record_control(self, hook: str) -> None:
        flags = flags_of(self.control).items()
        changed = {name: value for name, value in flags if value != self._recorded[name]}
        if not self._judged_attributes.issuperset(vars(self.control)):
            self._judge_attributes()
        self._remember_control()
        if changed:
            self.bus.publish(events.ControlWritten(hook=hook, flags=changed))

    def _judge_attributes(self) -> None:
        control = self.control
        for name in sorted(vars(control).keys() - self._judged_attributes):
            if name not in control.__dataclass_fields__:
                warn_of_dead_flag(name, vars(control)[name], self.handler.callbacks)
        self._judged_attributes.update(vars(control))

    def _record_values(self, hook: str, before: dict[str, Any], values: dict[str, Any]) -> None:
        after = to_plain(values, VALUES_KEYWORD[hook])
        written = strict_json.differing(after, before)
        removed = [key for key in before if key not in after]
        if written or removed:
            self.bus.publish(events.LogsWritten(hook=hook, written=written, removed=removed))
        if added := written.keys() - before.keys() - self._judged_keys:
            self._warn_of_unlogged(hook, added)

    def _warn_of_unlogged(self, hook: str, added: set[str]) -> None:
        """A prediction is never logged, and the best model does go by what is added."""
        if hook == "on_predict" or not self.warns_of_unlogged:
            return
        self._judged_keys |= added
        history = self.fold.state.log_history
        logged = {*vars(self.control).get(TO_LOG, ()), *(history[-1] if history else ())}
        if lost := sorted(added - logged - {watched_metric(self.args)}):
            logger.warning(
                f"{hook} added {', '.join(map(repr, lost))} to its {VALUES_KEYWORD[hook]}, which "
                "are in the history already, so no history, export or tracker gets that. "
                f"To log a value of your own, call control.log({{{lost[0]!r}: value}}) in the hook."
            )
