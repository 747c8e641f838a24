"""Finds the objects with a `set_epoch` inside a source, and hears who else calls it."""

import functools
import inspect
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FunctionType, MethodType
from typing import Any

import attrs

from orchestra.dataset._reachable import parts_of

_MOST_OBJECTS = 4096
_USUAL_NAMES = ("epoch", "_epoch", "current_epoch", "_current_epoch", "cur_epoch")


@attrs.define(eq=False)
class Calls:
    """What is known of one object's `set_epoch`, over all the iterators that have read it."""

    number: Any
    """That of the latest call, whoever made it. None if that is not known."""
    is_latest_users: bool
    users_number: Any
    users_count: int = 0
    kept: Any = None
    """The object, if only that can keep its id from being used again."""


class _Thread(threading.local):
    reached: set[int] | None = None
    """While the engine is at work: the ids of the objects whose `set_epoch` has run."""


_calls: dict[int, Calls] = {}
_thread = _Thread()


def takers_in(source: Any) -> dict[str, Any]:
    """Return them by their shortest paths, so that a wrapper comes before what it wraps."""
    own = {"": source} if hasattr(source, "set_epoch") else {}
    return own | _held_by(source, _takes_epoch)


def end_persistent_workers(source: Any) -> None:
    """Those of a loader inside *source* have a copy of its dataset that nobody can tell."""
    if torch := sys.modules.get("torch"):
        loaders = _held_by(source, lambda kind: issubclass(kind, torch.utils.data.DataLoader))
        for loader in loaders.values():
            if getattr(loader, "persistent_workers", False):
                loader._iterator = None


def calls_of(taker: Any) -> Calls:
    """From now on, the user's calls are heard. An earlier one shows only in an attribute."""
    if id(taker) not in _calls:
        _listen_to(type(taker))
        number = number_shown_by(taker)
        _calls[id(taker)] = calls = Calls(number, bool(number and number > 0), number)
        try:
            weakref.finalize(taker, _calls.pop, id(taker), None)
        except TypeError:
            calls.kept = taker
    return _calls[id(taker)]


def number_shown_by(taker: Any) -> int | None:
    for name in _USUAL_NAMES:
        with suppress(Exception):
            value = getattr(taker, name)
            return int(getattr(value, "value", value))  # it may be shared with workers
    return None


@contextmanager
def engine_at_work() -> Iterator[set[int]]:
    """A call in here is the engine's, or one by which a loader counts its own epochs."""
    outer, _thread.reached = _thread.reached, (reached := set[int]())
    try:
        yield reached
    finally:
        _thread.reached = outer


def _held_by(source: Any, is_wanted: Callable[[type], bool]) -> dict[str, Any]:
    """A function may name all sorts of things, so of those only a DataLoader is looked into."""
    found = {}
    torch = sys.modules.get("torch")
    seen, queue = {id(source): source}, deque([("", source)])
    while queue and len(seen) < _MOST_OBJECTS:
        path, value = queue.popleft()
        with suppress(Exception):  # a proxy may raise anything when it is asked for its class
            if path and _is_outside(value):
                continue
            if path and is_wanted(type(value)):
                found[path] = value
            for name, part in parts_of(value):
                is_named_loader = torch and isinstance(part, torch.utils.data.DataLoader)
                is_followed = is_named_loader or not isinstance(value, FunctionType)
                if is_followed and id(part) not in seen:
                    seen[id(part)] = part
                    queue.append((path + (name or f".{type(part).__name__}"), part))
    return found


def _is_outside(value: Any) -> bool:
    """Tell a class, a model or one of Orchestra's objects. A transform has no parameters."""
    torch = sys.modules.get("torch")
    is_module = torch and isinstance(value, torch.nn.Module)
    if isinstance(value, type) or (is_module and next(value.parameters(), None) is not None):
        return True
    return any(each.__module__.startswith("orchestra.") for each in type(value).__mro__)


def _takes_epoch(kind: type) -> bool:
    if not isinstance(method := getattr(kind, "set_epoch", None), FunctionType):
        return False
    try:
        inspect.signature(MethodType(method, kind)).bind(0)
    except TypeError:
        return False
    return True


def _listen_to(kind: type) -> None:
    """Wrap the class's method: an attribute of the object would go along into its copies."""
    for owner in kind.__mro__:
        if (method := vars(owner).get("set_epoch")) is not None:
            if isinstance(method, FunctionType) and not hasattr(method, "orchestra_listens"):
                type.__setattr__(owner, "set_epoch", _heard(method))
            return


def _heard(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def set_epoch(self: Any, *arguments: Any, **keywords: Any) -> Any:
        result = method(self, *arguments, **keywords)
        _note(self, next(iter([*arguments, *keywords.values()]), None))
        return result

    vars(set_epoch)["orchestra_listens"] = True
    return set_epoch


def _note(taker: Any, number: Any) -> None:
    if _thread.reached is not None:
        _thread.reached.add(id(taker))
    if (calls := _calls.get(id(taker))) is None:
        return
    calls.number = number = number.item() if getattr(number, "shape", None) == () else number
    calls.is_latest_users = _thread.reached is None and isinstance(number, int | float)
    if calls.is_latest_users:
        calls.users_number, calls.users_count = number, calls.users_count + 1
