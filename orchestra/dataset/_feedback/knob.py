"""`Knob`, and the schedule by which one iterator applies what was set."""

import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from orchestra import events
from orchestra.codec import to_plain
from orchestra.codec.packing import pack, unpack
from orchestra.support import checks

Values = dict[str, Any]
"""Each knob's value, by name. Such a dict is never changed, so identity tells that it is news."""


class Knob:
    """A value that training changes and a pipeline reads, such as the strength of some noise.

    A change takes effect at the same batch with any number of workers, and after a resume.

    Args:
        name: The keyword under which a `map`'s function gets the value.
        value: The first value: a number, a string, an array, or a list or dict of those.
        lag: How many more batches keep the old value after a `set`. Workers may make that many
            batches ahead of training, and no more.

    Examples:
        >>> import orchestra.dataset as ds
        >>> offset = ds.Knob("offset", 0, lag=1)
        >>> zeros = ds.NumpySlicesDataset([0, 0, 0, 0])
        >>> rows = iter(zeros.map(lambda x, *, offset: x + offset, knobs=offset))
        >>> first = next(rows)
        >>> offset.set(5)
        >>> [int(x) for [x] in rows]
        [0, 5, 5]
    """

    def __init__(self, name: str, value: Any, lag: int = 0) -> None:
        if not isinstance(name, str):
            raise TypeError(f"A knob's name must be a string, but got {name!r}.")
        if not name.isidentifier() or name == "rng":
            raise ValueError(
                f"A knob's name is passed as a keyword, so it cannot be {name!r}. "
                "Use a Python identifier other than 'rng'."
            )
        self._name = name
        self._lag = checks.whole("lag", lag, 0)
        self._value = self._copy(value)
        self._schedules: weakref.WeakSet[KnobSchedule] = weakref.WeakSet()

    @property
    def name(self) -> str:
        """The keyword under which a `map`'s function gets the value."""
        return self._name

    @property
    def lag(self) -> int:
        """How many more batches keep the old value after a `set`."""
        return self._lag

    @property
    def value(self) -> Any:
        """The latest that was set, also while it is pending. A new iterator starts with it."""
        return self._copy(self._value)

    def set(self, value: Any) -> None:
        """Give every open iterator that reads this knob a new value."""
        self._value = value = self._check(value)
        for schedule in list(self._schedules):
            schedule.add(self, value)

    def state_dict(self) -> dict[str, Any]:
        """With this and `load_state_dict`, a knob can be one of a `LiveRun`'s parts."""
        return {"value": self.value}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take on the value that `state_dict` returned."""
        self._value = state["value"]

    def __repr__(self) -> str:
        return f"Knob({self._name!r}, {self._value!r}, lag={self._lag})"

    def __reduce__(self) -> Any:
        return Knob, (self._name, self._value, self._lag)

    def _check(self, value: Any) -> Any:
        """Return a copy, unless a stage cannot use it."""
        value = self._copy(value)
        for schedule in list(self._schedules):
            schedule.check(self, value)
        return value

    def _copy(self, value: Any) -> Any:
        """Return the value as a resume would give it back. It has to fit the journal too."""
        where = f"the value of the knob {self._name!r}"
        to_plain(value, where)
        return unpack(pack(value, where))


class KnobUse(NamedTuple):
    """A stage reads *knob*. `check(what, value)` refuses a value that it cannot use."""

    knob: Knob
    check: Callable[[str, Any], object] | None = None


def knob_setting(knob: Knob) -> str:
    """Return how a plan's description shows a knob. Its value is state, and not plan."""
    return f"knob {knob.name} with lag {knob.lag}"


class _Change(NamedTuple):
    from_batch: int
    name: str
    value: Any


class KnobSchedule:
    """Batches are what the iterator delivers. They count from 1, across epochs."""

    def __init__(self, uses: Iterable[KnobUse], bus: events.EventBus | None) -> None:
        self._uses = list(uses)
        self._knobs = {use.knob.name: use.knob for use in self._uses}
        for knob, _ in self._uses:
            if self._knobs[knob.name] is not knob:
                raise ValueError(
                    f"There are two knobs named {knob.name!r}. Use one, or rename one."
                )
            self.check(knob, knob._value)
        self._bus = bus
        self._lock = threading.Lock()
        self._consumer = threading.get_ident()
        self._pending: list[_Change] = []
        self._unpublished: list[_Change] = []
        self.news: list[_Change] | None = None
        """Among several ranks: what was set on this one since they last agreed."""
        self._in_force: Values = {name: knob._value for name, knob in self._knobs.items()}
        self._delivered = 0
        self.requested = 0
        """The batch that the consumer is waiting for, or else the last that it got."""
        self.batch = 0
        """The batch that rows are being made for, which is a later one during a read-ahead."""
        self.values = self._in_force
        """The values for that batch."""
        self.epochs_ended = 0
        self.listen()

    def by_name(self) -> dict[str, Knob]:
        return dict(self._knobs)

    def listen(self) -> None:
        for knob in self._knobs.values():
            knob._schedules.add(self)

    def stop_listening(self) -> None:
        for knob in self._knobs.values():
            knob._schedules.discard(self)

    def check(self, knob: Knob, value: Any) -> None:
        for use in self._uses:
            if use.knob is knob and use.check:
                use.check(f"The knob {knob.name!r}", value)

    def add(self, knob: Knob, value: Any) -> None:
        # A value that is set while a batch is being made counts as set after it.
        with self._lock:
            change = _Change(self.requested + 1 + knob.lag, knob.name, value)
            self._pending.append(change)
            self._unpublished.append(change)
            if self.news is not None:
                self.news.append(change)
        if threading.get_ident() == self._consumer and self.requested == self._delivered:
            self.publish()

    def publish(self) -> None:
        """Publish what was set from a stage or from another thread, neither of which may."""
        while self._unpublished:
            from_batch, name, value = self._unpublished.pop(0)
            if self._bus is not None:
                plain = to_plain(value, name)
                self._bus.publish(events.KnobSet(name=name, value=plain, from_batch=from_batch))

    def adopt(self, own: list[_Change], instead: list[_Change]) -> None:
        """Replace changes of this rank's by those that another has made to the same knobs."""
        replaced = {id(each) for each in own if any(each.name == new.name for new in instead)}
        with self._lock:
            self._pending = [
                *(each for each in self._pending if id(each) not in replaced),
                *instead,
            ]
            self._unpublished += instead
        for change in instead:
            self._knobs[change.name]._value = change.value
        self.publish()

    def begin_request(self) -> None:
        with self._lock:
            self._consumer = threading.get_ident()
            self.batch = self.requested = self._delivered + 1
            self.values = self._in_force = self._values_at(self.batch)
            self._pending = [each for each in self._pending if each.from_batch > self.batch]

    def end_request(self, *, delivered: bool) -> None:
        with self._lock:
            self.requested = self._delivered = self._delivered + delivered
            self.epochs_ended += not delivered

    @contextmanager
    def making(self, batch: int, values: Values | None = None) -> Iterator[None]:
        """Let the block's stages make rows for a later batch, or again with earlier *values*."""
        outer = self.batch, self.values
        if values is not None or batch != self.batch:
            self.batch, self.values = batch, values or self._values_at(batch)
        try:
            yield
        finally:
            self.batch, self.values = outer

    def plain_values(self) -> dict[str, Any]:
        return {name: to_plain(value, name) for name, value in self._in_force.items()}

    def state(self) -> dict[str, Any]:
        with self._lock:
            pending = [[batch - self._delivered, *rest] for batch, *rest in self._pending]
            state = {"delivered": self._delivered, "values": self._in_force, "pending": pending}
        packed: dict[str, Any] = pack(state, "the knobs")
        return packed

    def restore(self, packed: dict[str, Any]) -> None:
        state = unpack(packed)
        with self._lock:
            self.requested = self._delivered = state["delivered"]
            known = {name: v for name, v in state["values"].items() if name in self._knobs}
            self.values = self._in_force = {**self._in_force, **known}
            self._pending = [
                _Change(self._delivered + ahead, name, value)
                for ahead, name, value in state["pending"]
                if name in self._knobs
            ]
            self._unpublished, self.news = [], None if self.news is None else []
        latest = {**known, **{change.name: change.value for change in self._pending}}
        for name, value in latest.items():
            self._knobs[name]._value = value

    def _values_at(self, batch: int) -> Values:
        due = {each.name: each.value for each in self._pending if each.from_batch <= batch}
        return {**self._in_force, **due} if due else self._in_force
