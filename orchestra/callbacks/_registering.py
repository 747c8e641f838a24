"""Callbacks by name, and the warning of hooks that would never be called."""

import difflib
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from orchestra.callbacks._base import HOOK_NAMES
from orchestra.core import RunCallback
from orchestra.support import checks, logger, plugins

T = TypeVar("T")

_checked: weakref.WeakSet[type] = weakref.WeakSet()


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
            warn_of_unknown_hooks(value, only_near=False)

    return plugins.registrar("callback", name, check)


def callback_named(name: str, asked_by: str) -> Any:
    callback = plugins.load(name, "callback", asked_by)()
    warn_of_unknown_hooks(type(callback), only_near=False)
    return callback


def has_hooks(value: object) -> bool:
    return any(hasattr(value, name) for name in HOOK_NAMES)


def warn_of_unknown_hooks(cls: type, *, only_near: bool) -> None:
    """Once for each class. With *only_near*, an `on_` method unlike any hook is let pass."""
    if cls in _checked:
        return
    _checked.add(cls)
    styles = [HOOK_NAMES, *([dir(RunCallback)] if issubclass(cls, RunCallback) else [])]
    known = {name for style in styles for name in style if name.startswith("on_")}
    own = (base for base in cls.__mro__ if not base.__module__.startswith("transformers."))
    for name in sorted({name for base in own for name in vars(base)} - known):
        is_near = difflib.get_close_matches(name, known, cutoff=0.8)
        if name.startswith("on_") and callable(getattr(cls, name)) and (is_near or not only_near):
            hint = checks.suggestion(name, known) or " Rename it to one of TrainerCallback's."
            logger.warning(f"{cls.__name__}.{name} is not a hook, so it is never called.{hint}")
