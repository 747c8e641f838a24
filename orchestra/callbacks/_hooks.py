"""Finds the hooks that a callback overrides, and which keywords each can notice."""

import dis
import functools
import inspect
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any, NamedTuple

from orchestra.callbacks._base import TrainerCallback
from orchestra.core import RunCallback
from orchestra.support import logger

STEP_KEYWORDS = ("batch", "loss", "outputs")


class Hook(NamedTuple):
    call: Callable[..., Any]
    takes_keywords: bool
    """False for the many that cannot tell. Building keywords is most of the cost of a call."""
    step_keywords: tuple[str, ...]
    """Those that it may read. The loss can cost a wait for the device, and outputs its memory."""


def hooks_of(callbacks: list[Any], name: str, guard: "Guard") -> Iterator[Hook]:
    empty = (None, getattr(TrainerCallback, name), getattr(RunCallback, name, None))
    for callback in callbacks:
        if isinstance(callback, RunCallback) and not isinstance(callback, TrainerCallback):
            continue
        hook = getattr(callback, name, None)
        function = getattr(hook, "__func__", hook)
        if hook is not None and function not in empty and not _is_empty_in_transformers(function):
            yield _described(hook)._replace(call=guard.around(callback, hook))


class Guard:
    """Keeps the failures of trackers from ending training. One that fails is called no more."""

    def __init__(self) -> None:
        self.trackers: list[object] = []
        self._failed: set[int] = set()

    def around(self, callback: object, hook: Callable[..., Any]) -> Callable[..., Any]:
        if not any(callback is each for each in self.trackers):
            return hook

        def guarded(*args: Any, **keywords: Any) -> Any:
            try:
                return None if id(callback) in self._failed else hook(*args, **keywords)
            except Exception as error:
                self._failed.add(id(callback))
                logger.warning(
                    f"The tracker {type(callback).__name__} failed, and training goes on without "
                    f"it: {type(error).__name__}: {error}. The journal still has every log."
                )
                return None

        return guarded

    def forgive(self) -> None:
        self._failed.clear()


def _is_empty_in_transformers(function: Any) -> bool:
    place = getattr(function, "__module__", None), getattr(function, "__qualname__", "")
    return place[0] == "transformers.trainer_callback" and place[1].startswith("TrainerCallback.")


def _described(hook: Any) -> Hook:
    if not (inspect.ismethod(hook) and inspect.isfunction(hook.__func__)):
        return Hook(hook, True, STEP_KEYWORDS)
    code = hook.__func__.__code__
    named = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    wanted = tuple(name for name in STEP_KEYWORDS if name in named)
    if not code.co_flags & inspect.CO_VARKEYWORDS:
        return Hook(hook, True, wanted)
    has_star = bool(code.co_flags & inspect.CO_VARARGS)
    if not _never_reads(code, code.co_varnames[len(named) + has_star]):
        return Hook(hook, True, STEP_KEYWORDS)
    return Hook(hook, has_star or (code.co_argcount, code.co_kwonlyargcount) != (4, 0), wanted)


@functools.lru_cache(maxsize=1024)
def _never_reads(code: CodeType, name: str) -> bool:
    operands = (instruction.argval for instruction in dis.get_instructions(code))
    mentioned = [each for op in operands for each in (op if type(op) is tuple else (op,))]
    return not any(
        each in (name, "locals", "vars", "eval", "exec", "breakpoint")
        for each in mentioned
        if isinstance(each, str)
    )
