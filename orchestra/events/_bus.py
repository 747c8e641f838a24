"""The bus: ordered, synchronous delivery of events to their subscribers."""

import itertools
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import IntEnum
from functools import partial
from operator import attrgetter
from typing import Any, TypeVar

from blinker import Signal

from orchestra.events._base import Event

E = TypeVar("E")
V = TypeVar("V")
Handler = Callable[[Any], object]


class Turn(IntEnum):
    """An event is folded, then journaled, then handled, whenever each of these subscribed."""

    FOLD = 0
    JOURNAL = 1
    HANDLE = 2


class Subscription:
    """The handle that `EventBus.subscribe` returns."""

    def __init__(self, bus: "EventBus", signal: Signal, fn: Handler, turn: Turn) -> None:
        self._bus = bus
        self._signal = signal
        self._fn = fn
        self._order = (turn, next(bus._subscription_numbers))

    def __call__(self, event: Event) -> None:
        self._fn(event)

    def remove(self) -> None:
        """Stop deliveries, from the next event on. Removing it again does nothing."""
        self._signal.disconnect(self)
        self._bus._forget_handlers()


class _ByType(dict[type, V]):
    """Works each value out when it is first asked for."""

    def __init__(self, find: Callable[[type], V]) -> None:
        self._find = find

    def __missing__(self, event_type: type) -> V:
        return self.setdefault(event_type, self._find(event_type))


class EventBus:
    """Delivers each event to its subscribers, in the order in which they subscribed.

    A bus belongs to one thread: for a Trainer's, the one that trains.
    """

    def __init__(self) -> None:
        self._signals: defaultdict[type, Signal] = defaultdict(Signal)
        self._subscription_numbers = itertools.count()
        # Signal.send costs microseconds and knows nothing of base classes, so each concrete
        # type keeps the merged receivers of its signals.
        self._handlers = _ByType(partial(_handlers_of, self._signals))
        self._listeners = _ByType(partial(_count_listeners, self._signals))
        self._waiting: deque[Callable[[], Event]] = deque()
        self._delivering = self._is_withholding = False

    def subscribe(self, event_type: type[E], fn: Callable[[E], object]) -> Subscription:
        """Call `fn(event)` for every event of *event_type* or a subclass of it."""
        if not (isinstance(event_type, type) and issubclass(event_type, Event)):
            raise TypeError(
                f"Cannot subscribe to {event_type!r}: give a class from orchestra.events, "
                "or one declared with @orchestra.event."
            )
        if not callable(fn):
            raise TypeError(f"A subscriber is a function of one event, but got {fn!r}.")
        return self._subscribe(event_type, fn, Turn.HANDLE)

    def publish(self, event: Any) -> None:
        """Deliver *event*: at once, or from inside a handler, after the current event."""
        handlers = self._handlers[type(event)]
        if self._delivering:
            self._waiting.append(lambda: event)
            return
        self._delivering = True
        try:
            for handler in handlers:
                handler(event)
            while self._waiting:
                waited = self._waiting.popleft()()
                for handler in self._handlers[type(waited)]:
                    handler(waited)
        except BaseException:
            self._waiting.clear()
            raise
        finally:
            self._delivering = False

    def _subscribe(self, event_type: type, fn: Handler, turn: Turn) -> Subscription:
        signal = self._signals[event_type]
        subscription = Subscription(self, signal, fn, turn)
        signal.connect(subscription, weak=False)
        self._forget_handlers()
        return subscription

    def _forget_handlers(self) -> None:
        self._handlers.clear()
        self._listeners.clear()

    def _publish_later(self, make_event: Callable[[], Event]) -> None:
        """Queue an event that is built only when its turn comes, from the facts of that moment."""
        self._waiting.append(make_event)

    @contextmanager
    def _nested(self) -> Iterator[None]:
        """Deliver at once even inside a handler, for calls whose result depends on their hooks."""
        outer = self._delivering, self._waiting
        if self._delivering and not self._is_withholding:
            self._delivering, self._waiting = False, deque()
        try:
            yield
        finally:
            if self._waiting is not outer[1]:
                outer[1].extend(self._waiting)
            self._delivering, self._waiting = outer

    @contextmanager
    def _withholding(self) -> Iterator[list[Event]]:
        """Deliver none of the block's events. They are in the list once it has ended."""
        withheld: list[Event] = []
        self._delivering = self._is_withholding = True
        try:
            yield withheld
            withheld += [make_event() for make_event in self._waiting]
        finally:
            self._waiting.clear()
            self._delivering = self._is_withholding = False


def _handlers_of(signals: dict[type, Signal], event_type: type) -> tuple[Handler, ...]:
    if not issubclass(event_type, Event) or "kind" not in vars(event_type):
        raise TypeError(
            f"Cannot publish a {event_type.__name__}: it is not an event. "
            'Declare its class with @orchestra.event("myapp.name").'
        )
    subscriptions = sorted(_subscriptions_to(signals, event_type), key=attrgetter("_order"))
    return tuple(each._fn for each in subscriptions)


def _count_listeners(signals: dict[type, Signal], event_type: type) -> int:
    """Count the subscribers other than the fold and the journal."""
    return sum(each._order[0] == Turn.HANDLE for each in _subscriptions_to(signals, event_type))


def _subscriptions_to(signals: dict[type, Signal], event_type: type) -> Iterator[Any]:
    for base in event_type.__mro__:
        if base in signals:
            yield from signals[base].receivers.values()
