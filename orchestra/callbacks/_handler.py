"""`CallbackHandler`: the list of callbacks, and the calling of their hooks."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from orchestra.callbacks._base import HOOK_NAMES, STEP_HOOKS, TrainerCallback
from orchestra.callbacks._flow import DefaultFlowCallback
from orchestra.callbacks._hooks import Guard, Hook, hooks_of
from orchestra.callbacks._registering import callback_named, has_hooks, warn_of_unknown_hooks
from orchestra.core import TO_LOG, TrainerControl, TrainerState, TrainingArguments
from orchestra.events import EventBus
from orchestra.support import logger

CallbackOrClass = Any
"""An instance or a class of any of the callback styles, or a plugin's name."""

_LIVE_KEYWORDS = (
    *("model", "processing_class", "optimizer", "lr_scheduler"),
    *("train_dataloader", "eval_dataloader", "bus"),
)
_STEP_KEYWORDS = ("batch", "loss", "outputs")
"""Fetched only for a hook that takes them: the loss can cost a wait, and the outputs memory."""


class CallbackHandler:
    """Holds `callbacks`, a plain list in calling order, and the keywords that their hooks get."""

    _live: Mapping[str, Any] = dict.fromkeys(_LIVE_KEYWORDS)

    def __init__(
        self,
        callbacks: Iterable[CallbackOrClass],
        model: Any,
        processing_class: Any,
        optimizer: Any,
        lr_scheduler: Any,
    ) -> None:
        self.callbacks: list[TrainerCallback] = []
        self.model = model
        self.processing_class = processing_class
        self.optimizer = optimizer
        self.lr_scheduler = lr_scheduler
        self.train_dataloader: Any = None
        self.eval_dataloader: Any = None
        self.bus: EventBus | None = None
        self._guard = Guard()
        self._step_value: Callable[[str, str], Any] = lambda hook, keyword: None
        """The loop's `batch`, `loss` or `outputs` for a step hook."""
        self._find_hooks()
        for callback in callbacks:
            self.add_callback(callback)
        if not any(isinstance(callback, DefaultFlowCallback) for callback in self.callbacks):
            logger.warning(
                "These callbacks include no DefaultFlowCallback, so nothing will ask for logs, "
                "evaluations or saves, or stop at max_steps. Add one before training."
            )

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in _LIVE_KEYWORDS:
            self._live = {**self._live, name: value}

    def add_callback(self, callback: CallbackOrClass) -> None:
        """Append a callback, or a new instance of a callback class or of a named plugin."""
        if isinstance(callback, str):
            callback = callback_named(callback, "callbacks")
        instance: Any = callback() if isinstance(callback, type) else callback
        if not has_hooks(instance):
            raise TypeError(
                f"{callback!r} is not a callback: it has no hook such as on_step_end. "
                "Subclass orchestra.TrainerCallback."
            )
        if hasattr(instance, "on_train_batch_end") and hasattr(instance, "set_params"):
            raise TypeError(
                f"{type(instance).__name__} is a hapi.Callback, whose hooks only hapi.Model calls. "
                "Use Model.fit, or subclass orchestra.TrainerCallback."
            )
        warn_of_unknown_hooks(instance)
        if any(type(present) is type(instance) for present in self.callbacks):
            logger.warning(f"Adding a {type(instance)} to callbacks that already include one.")
        self.callbacks.append(instance)

    def pop_callback(self, callback: CallbackOrClass) -> TrainerCallback | None:
        """Remove and return the first instance of a class, or the first equal to an instance."""
        for index, present in enumerate(self.callbacks):
            if _is_of(present, callback) if isinstance(callback, type) else present == callback:
                return self.callbacks.pop(index)
        return None

    def remove_callback(self, callback: CallbackOrClass) -> None:
        """As `pop_callback`, but an instance that is not in the list is a ValueError."""
        if self.pop_callback(callback) is None and not isinstance(callback, type):
            raise ValueError(
                f"Cannot remove {callback!r}: it is not among the callbacks. "
                "To remove whichever instance is there, give its class."
            )

    def call_event(
        self,
        event: str,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        **kwargs: Any,
    ) -> TrainerControl:
        """Call the hook named *event* on each callback that overrides it. Return the control."""
        hooks = self._current_hooks()[event]
        for name in self._step_keywords.get(event, ()):
            if name not in kwargs:
                kwargs[name] = self._step_value(event, name)
        live = None
        for hook, taken in hooks:
            if live is not self._live:  # a hook may have set one of them
                live = self._live
                keywords = {**live, **kwargs}
            if taken is None:
                result = hook(args, state, control, **keywords)
            elif not taken:
                result = hook(args, state, control)
            else:
                named = {name: keywords[name] for name in taken if name in keywords}
                result = hook(args, state, control, **named)
            if result is not None and result is not control:
                control = _replacing(control, _as_control(result, hook))
        return control

    def _overriding(self, hook: str) -> list[TrainerCallback]:
        return [each for each in self.callbacks if any(hooks_of([each], hook, self._guard))]

    def _wants(self, keyword: str) -> bool:
        """Tell whether a hook after the forward pass may read this keyword."""
        self._current_hooks()
        return keyword in self._wanted

    def _current_hooks(self) -> dict[str, list[Hook]]:
        # The list is public, so any edit of it must show at the next hook.
        if self._hooks_are_of != self.callbacks:
            self._find_hooks()
        return self._hooks

    def _find_hooks(self) -> None:
        for callback in self.callbacks:
            warn_of_unknown_hooks(callback)
        # Lists compare by identity first, which is fast; the wrapper makes that the only way.
        self._hooks_are_of: list[Any] = [
            each if type(each).__eq__ is object.__eq__ else _Identical(each)
            for each in self.callbacks
        ]
        self._hooks = {
            name: list(hooks_of(self.callbacks, name, self._guard)) for name in HOOK_NAMES
        }
        self._step_keywords = {
            name: [key for key in _STEP_KEYWORDS if any(h.takes(key) for h in self._hooks[name])]
            for name in STEP_HOOKS
        }
        self._wanted = {key for name in STEP_HOOKS[1:] for key in self._step_keywords[name]}


class _Identical:  # noqa: PLW1641
    """Stands for a callback with an `__eq__` of its own, and equals that one object alone."""

    def __init__(self, callback: object) -> None:
        self._callback = callback

    def __eq__(self, other: object) -> bool:
        return other is self._callback


def _is_of(callback: object, cls: type) -> bool:
    """A script may name a built-in callback by Transformers' class of the same name."""
    own = type(callback)
    are_namesakes = own.__name__ == cls.__name__ and own.__module__.startswith("orchestra.")
    return isinstance(callback, cls) or (
        are_namesakes and cls.__module__.startswith("transformers.")
    )


def _replacing(old: TrainerControl, new: TrainerControl) -> TrainerControl:
    if waiting := vars(old).pop(TO_LOG, None):
        vars(new)[TO_LOG] = {**waiting, **vars(new).get(TO_LOG, {})}
    return new


def _as_control(result: object, hook: Callable[..., Any]) -> TrainerControl:
    flags = TrainerControl.__dataclass_fields__
    if not isinstance(result, TrainerControl) and all(hasattr(result, name) for name in flags):
        return TrainerControl(**{name: getattr(result, name) for name in flags})  # Transformers'
    if not isinstance(result, TrainerControl):
        raise TypeError(
            f"{getattr(hook, '__qualname__', hook)} returned a {type(result).__name__}. "
            "A hook returns None or a TrainerControl."
        )
    return result
