"""`CallbackHandler`: the list of callbacks, and the calling of their hooks."""

import dis
import functools
import inspect
from collections.abc import Callable, Iterable
from types import CodeType
from typing import Any

from orchestra.callbacks._base import HOOK_NAMES, TrainerCallback
from orchestra.callbacks._flow import DefaultFlowCallback
from orchestra.core._arguments import TrainingArguments
from orchestra.core._control import TrainerControl
from orchestra.core._logging import logger
from orchestra.core._run_callback import RunCallback
from orchestra.core._state import TrainerState
from orchestra.events import EventBus

CallbackOrClass = TrainerCallback | RunCallback | type[TrainerCallback] | type[RunCallback]
Hook = tuple[Callable[..., Any], bool]
"""A bound hook, and whether it can tell if it is given the keywords."""


class CallbackHandler:
    """Holds `callbacks`, a plain list in calling order, and the keywords that their hooks get."""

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
        self._find_hooks()
        for callback in callbacks:
            self.add_callback(callback)
        if not any(isinstance(callback, DefaultFlowCallback) for callback in self.callbacks):
            logger.warning(
                "These callbacks include no DefaultFlowCallback, so nothing will ask for logs, "
                "evaluations or saves, or stop at max_steps. Add one before training."
            )

    def add_callback(self, callback: CallbackOrClass) -> None:
        """Append a callback, or a new instance of a callback class."""
        instance: Any = callback() if isinstance(callback, type) else callback
        if not any(hasattr(instance, name) for name in HOOK_NAMES):
            raise TypeError(
                f"{callback!r} is not a callback: it has no hook such as on_step_end. "
                "Subclass orchestra.TrainerCallback."
            )
        if hasattr(instance, "on_train_batch_end") and hasattr(instance, "set_params"):
            raise TypeError(
                f"{type(instance).__name__} is a hapi.Callback, whose hooks only hapi.Model calls. "
                "Use Model.fit, or subclass orchestra.TrainerCallback."
            )
        if any(type(present) is type(instance) for present in self.callbacks):
            logger.warning(f"Adding a {type(instance)} to callbacks that already include one.")
        self.callbacks.append(instance)

    def pop_callback(self, callback: CallbackOrClass) -> TrainerCallback | None:
        """Remove and return the first instance of a class, or the first equal to an instance."""
        for index, present in enumerate(self.callbacks):
            if isinstance(present, callback) if isinstance(callback, type) else present == callback:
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
        for hook, reads_keywords in self._current_hooks()[event]:
            if reads_keywords:
                result = hook(
                    args,
                    state,
                    control,
                    model=self.model,
                    processing_class=self.processing_class,
                    optimizer=self.optimizer,
                    lr_scheduler=self.lr_scheduler,
                    train_dataloader=self.train_dataloader,
                    eval_dataloader=self.eval_dataloader,
                    bus=self.bus,
                    **kwargs,
                )
            else:
                result = hook(args, state, control)
            if result is not None and result is not control:
                control = _as_control(result, hook)
        return control

    def _current_hooks(self) -> dict[str, list[Hook]]:
        # The list is public, so any edit of it must show at the next hook.
        if self._hooks_are_of != self.callbacks:
            self._find_hooks()
        return self._hooks

    def _find_hooks(self) -> None:
        # Lists compare by identity first, which is fast; the wrapper makes that the only way.
        self._hooks_are_of: list[Any] = [
            each if type(each).__eq__ is object.__eq__ else _Identical(each)
            for each in self.callbacks
        ]
        self._hooks = {name: _overrides(self.callbacks, name) for name in HOOK_NAMES}


class _Identical:  # noqa: PLW1641
    """Stands for a callback with an `__eq__` of its own, and equals that one object alone."""

    def __init__(self, callback: object) -> None:
        self._callback = callback

    def __eq__(self, other: object) -> bool:
        return other is self._callback


def _overrides(callbacks: list[TrainerCallback], name: str) -> list[Hook]:
    empty = (None, getattr(TrainerCallback, name), getattr(RunCallback, name, None))
    own_style = (
        each
        for each in callbacks
        if isinstance(each, TrainerCallback) or not isinstance(each, RunCallback)
    )
    found: list[Any] = [getattr(callback, name, None) for callback in own_style]
    hooks = [hook for hook in found if getattr(hook, "__func__", hook) not in empty]
    return [(hook, not _ignores_keywords(hook)) for hook in hooks]


def _ignores_keywords(hook: Any) -> bool:
    """Tell a method `(self, args, state, control, **kwargs)` that never mentions `kwargs`.

    Most hooks are such, and building their keywords would be most of the cost of calling them.
    """
    if not (inspect.ismethod(hook) and inspect.isfunction(hook.__func__)):
        return False
    code = hook.__func__.__code__
    extras = code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
    if (code.co_argcount, code.co_kwonlyargcount, extras) != (4, 0, inspect.CO_VARKEYWORDS):
        return False
    return _never_reads(code, code.co_varnames[4])


@functools.lru_cache(maxsize=1024)
def _never_reads(code: CodeType, name: str) -> bool:
    operands = (instruction.argval for instruction in dis.get_instructions(code))
    mentioned = [each for op in operands for each in (op if type(op) is tuple else (op,))]
    return not any(
        each in (name, "locals", "vars", "eval", "exec", "breakpoint")
        for each in mentioned
        if isinstance(each, str)
    )


def _as_control(result: object, hook: Callable[..., Any]) -> TrainerControl:
    if not isinstance(result, TrainerControl):
        raise TypeError(
            f"{getattr(hook, '__qualname__', hook)} returned a {type(result).__name__}. "
            "A hook returns None or a TrainerControl."
        )
    return result
