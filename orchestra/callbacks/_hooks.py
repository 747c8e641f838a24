"""Finds the hooks that a callback overrides, and the keywords that each takes."""

import inspect
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple, TypeVar

from orchestra.callbacks._base import TrainerCallback
from orchestra.core import RunCallback
from orchestra.support import logger

_Method = TypeVar("_Method", bound=Callable[..., Any])

# Not a mark on the function, which `functools.wraps` would copy to a user's wrapper.
_IGNORING_KEYWORDS: list[object] = []


class Hook(NamedTuple):
    call: Callable[..., Any]
    keywords: Collection[str] | None
    """The names that it takes, or None for all."""

    def takes(self, keyword: str) -> bool:
        return self.keywords is None or keyword in self.keywords


def ignores_keywords(method: _Method) -> _Method:
    """Declare that a built-in hook reads nothing from its `**kwargs`. An override is not covered.

    A step hook that may read them makes the loop wait for the loss and keep the model's outputs.
    """
    _IGNORING_KEYWORDS.append(method)
    return method


def hooks_of(callbacks: list[Any], name: str, guard: "Guard") -> Iterator[Hook]:
    empty = (None, getattr(TrainerCallback, name), getattr(RunCallback, name, None))
    for callback in callbacks:
        if isinstance(callback, RunCallback) and not isinstance(callback, TrainerCallback):
            continue
        hook = getattr(callback, name, None)
        function = getattr(hook, "__func__", hook)
        if hook is not None and function not in empty and not _is_empty_in_transformers(function):
            keywords = () if function in _IGNORING_KEYWORDS else _keywords_of(hook)
            yield Hook(guard.around(callback, hook), keywords)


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


def _may_read_keywords(wrapper: Callable[..., Any]) -> bool:
    """A decorator may take more than the function inside. Those like `torch.no_grad()` do not."""
    module = getattr(wrapper, "__globals__", {}).get("__name__", "")
    return module.partition(".")[0] not in ("torch", "contextlib")


def _keywords_of(hook: Callable[..., Any]) -> Collection[str] | None:
    try:
        inside = inspect.unwrap(hook, stop=_may_read_keywords)
        parameters = inspect.signature(inside, follow_wrapped=False).parameters
    except (TypeError, ValueError):
        return None
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    first = [name for name, each in parameters.items() if each.kind <= each.POSITIONAL_OR_KEYWORD]
    return None if takes_any else frozenset(parameters).difference(first[:3])
