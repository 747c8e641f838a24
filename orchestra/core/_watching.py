"""Turns callbacks' writes to the state into events, without which the fold would be incomplete."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Self, SupportsIndex

from orchestra import events
from orchestra.codec import is_flat, to_plain
from orchestra.core._fold import Fold
from orchestra.core._state import relative
from orchestra.events.internal import Turn

_HISTORY = "log_history"
_OWNED_BY_THE_LOOP = ("global_step", "epoch")


def _unwatched() -> None:
    """What a copy of a watched container reports to."""


class _WatchedList(list[Any]):
    changed: Callable[[], None] = staticmethod(_unwatched)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return list, (list(self),)


class _WatchedDict(dict[str, Any]):
    changed: Callable[[], None] = staticmethod(_unwatched)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return dict, (dict(self),)


class _WatchedHistory(_WatchedList):
    """Reports from which entry on it changes, so that the event does not grow with the log."""

    changed_from: Callable[[int], None] = staticmethod(lambda start: None)

    def append(self, entry: Any) -> None:
        self.extend([entry])

    def extend(self, entries: Iterable[Any]) -> None:
        self.changed_from(len(self))
        list.extend(self, entries)

    def __iadd__(self, entries: Iterable[Any]) -> Self:  # type: ignore[misc]
        self.extend(entries)
        return self

    def insert(self, index: SupportsIndex, entry: Any) -> None:
        self._changes_at(index)
        list.insert(self, index, entry)

    def pop(self, index: SupportsIndex = -1) -> Any:
        self._changes_at(index)
        return list.pop(self, index)

    def __setitem__(self, index: Any, value: Any) -> None:
        self._changes_at(index)
        list.__setitem__(self, index, value)

    def __delitem__(self, index: Any) -> None:
        self._changes_at(index)
        list.__delitem__(self, index)

    def _changes_at(self, index: Any) -> None:
        place = index if isinstance(index, slice) else slice(index, None)
        start, _, step = place.indices(len(self))
        self.changed_from(start if step > 0 else 0)


def _report_calls(cls: type, names: Iterable[str]) -> None:
    def reporting(method: Callable[..., Any]) -> Callable[..., Any]:
        def mutate(self: Any, /, *args: Any, **keywords: Any) -> Any:
            self.changed()
            return method(self, *args, **keywords)

        return mutate

    for name in ("__setitem__", "__delitem__", "clear", "pop", *names):
        setattr(cls, name, reporting(getattr(cls, name)))


_report_calls(_WatchedDict, ["__ior__", "popitem", "setdefault", "update"])
_report_calls(
    _WatchedList,
    ["__iadd__", "__imul__", "append", "extend", "insert", "remove", "reverse", "sort"],
)


def _watched(value: Any, changed: Callable[[], None]) -> Any:
    if is_flat(value):
        value = _WatchedDict(value)
    elif isinstance(value, dict):
        value = _WatchedDict({key: _watched(item, changed) for key, item in value.items()})
    elif isinstance(value, list):
        value = _WatchedList([_watched(item, changed) for item in value])
    else:
        return value
    value.changed = changed
    return value


def _released(value: Any, above: tuple[int, ...] = ()) -> Any:
    """A write that was refused may have left a container in itself."""
    if not isinstance(value, _WatchedDict | _WatchedList) or id(value) in above:
        return value
    if is_flat(value):
        return dict(value)
    above = (*above, id(value))
    if isinstance(value, dict):
        return {key: _released(item, above) for key, item in value.items()}
    return [_released(item, above) for item in value]


@contextmanager
def _before_writes(fold: Fold, check: Callable[[str], None]) -> Iterator[None]:
    state = fold.state
    object.__setattr__(state, "_before_write", check)
    try:
        yield
    finally:
        object.__setattr__(state, "_before_write", None)


def _refuse_counters(name: str) -> None:
    if name in _OWNED_BY_THE_LOOP:
        raise AttributeError(
            f"A hook cannot write state.{name}: the loop counts it, and the data position and "
            "the schedule depend on it. To end training, set control.should_training_stop."
        )


@contextmanager
def guarding_counters(fold: Fold) -> Iterator[None]:
    """Refuse writes to the loop's counters, for hooks that run outside `train()`."""
    if getattr(fold.state, "_before_write", None):
        yield
    else:
        with _before_writes(fold, _refuse_counters):
            yield


class StateWatcher:
    """Publishes an event for each field of the state that is assigned or changed in place."""

    def __init__(self, fold: Fold, bus: events.EventBus) -> None:
        self._fold = fold
        self._bus = bus
        self._dirty: set[str] = set()
        self._history_dirty_from = 0

    @contextmanager
    def watching(self) -> Iterator[None]:
        self.watch_all()
        # The fold puts plain containers into the state, which then need watching too.
        rewatch: dict[type, Callable[[Any], None]] = {
            events.Logged: lambda _: self._watch_history(len(self._fold.state.log_history) - 1),
            events.LogHistoryWritten: lambda event: self._watch_history(event.start),
            events.SaveBegan: lambda _: self._watch("stateful_callbacks"),
            events.StateWritten: lambda event: self._watch(event.name),
        }
        with ExitStack() as stack:
            stack.callback(self._release)
            stack.enter_context(_before_writes(self._fold, self._assigned))
            for event_type, handler in rewatch.items():
                stack.callback(self._bus._subscribe(event_type, handler, Turn.FOLD).remove)
            yield

    def watch_all(self) -> None:
        for name in list(vars(self._fold.state)):
            if name == _HISTORY:
                self._watch_history(0)
            else:
                self._watch(name)

    def _watch(self, name: str) -> None:
        state = vars(self._fold.state)
        state[name] = _watched(state[name], partial(self._changed, name))

    def _watch_history(self, start: int) -> None:
        state = vars(self._fold.state)
        history = state[_HISTORY]
        if is_new := not isinstance(history, _WatchedHistory):
            history = state[_HISTORY] = _WatchedHistory(history)
            history.changed_from = self._history_changed
            history.changed = partial(self._history_changed, 0)
        for index in range(start, len(history)):
            if is_new or type(history[index]) is not _WatchedDict:
                entry = _watched(history[index], partial(self._history_changed, index))
                list.__setitem__(history, index, entry)

    def _release(self) -> None:
        state = vars(self._fold.state)
        state.update({name: _released(value) for name, value in state.items()})
        self._bus._waiting.clear()

    def _assigned(self, name: str) -> None:
        _refuse_counters(name)
        if name == _HISTORY:
            self._history_changed(0)
        else:
            self._changed(name)

    def _changed(self, name: str) -> None:
        if name not in self._dirty:
            self._dirty.add(name)
            self._bus._publish_later(partial(self._field_event, name))

    def _history_changed(self, start: int) -> None:
        if _HISTORY in self._dirty:
            self._history_dirty_from = min(start, self._history_dirty_from)
        else:
            self._dirty.add(_HISTORY)
            self._history_dirty_from = start
            self._bus._publish_later(self._history_event)

    def _field_event(self, name: str) -> events.Event:
        self._dirty.discard(name)
        value = getattr(self._fold.state, name)
        if name == "best_model_checkpoint":
            value = relative(value, self._fold.run_folder)
        return events.StateWritten(name=name, value=to_plain(value, f"state.{name}"))

    def _history_event(self) -> events.Event:
        self._dirty.discard(_HISTORY)
        history = self._fold.state.log_history
        start = min(self._history_dirty_from, len(history))
        numbered = enumerate(history[start:], start)
        entries = [to_plain(entry, f"state.log_history[{index}]") for index, entry in numbered]
        return events.LogHistoryWritten(start=start, entries=entries)
