"""Callbacks by name, and the warning of hooks that would never be called."""

from collections.abc import Callable
from typing import Any, TypeVar

from orchestra.callbacks._base import HOOK_NAMES, TrainerCallback
from orchestra.core import RUN_HOOKS, RunCallback, warn_of_dead_hooks
from orchestra.support import plugins

T = TypeVar("T")


def register_callback(name: str) -> Callable[[T], T]:
    """Let a callback class be named in `callbacks=["name"]` and `report_to=["name"]`.

    A function that takes no argument and returns a callback will also do.
    """

    def check(value: Any) -> None:
        if not callable(value) or (isinstance(value, type) and not has_hooks(value)):
            raise TypeError(
                f"Cannot register {value!r} as {name!r}: it is not a callback class. "
                "Subclass orchestra.TrainerCallback."
            )
        if isinstance(value, type):
            warn_of_unknown_hooks(value, strict=True)

    return plugins.registrar("callback", name, check)


def callback_named(name: str, asked_by: str) -> Any:
    callback = plugins.load(name, "callback", asked_by)()
    warn_of_unknown_hooks(callback, strict=True)
    return callback


def has_hooks(value: object) -> bool:
    return any(hasattr(value, name) for name in HOOK_NAMES)


def warn_of_unknown_hooks(callback: object, *, strict: bool = False) -> None:
    """*callback* is one of a Trainer's list, or its class."""
    cls = callback if isinstance(callback, type) else type(callback)
    is_run_style = issubclass(cls, RunCallback) and not issubclass(cls, TrainerCallback)
    warn_of_dead_hooks(callback, RUN_HOOKS if is_run_style else HOOK_NAMES, strict=strict)
