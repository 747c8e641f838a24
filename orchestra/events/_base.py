"""What an event is, and the registry that maps stored kinds to classes."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar, cast, dataclass_transform

import attrs

T = TypeVar("T")

_RESERVED_FIELDS = frozenset({"kind", "version", "operational", "upcast"})
# Journal lines of these two kinds are not events.
SEGMENT_KIND = "journal.segment"
STEP_LINE_KIND = "journal.step"

_classes: dict[str, type["Event"]] = {}


class Event:
    """Something that happened, as frozen plain data. Subscribe to this class to get everything."""

    __slots__ = ()

    kind: ClassVar[str]
    """The name under which it is stored."""
    version: ClassVar[int] = 1
    """The version of its fields."""
    operational: ClassVar[bool] = False
    """Whether it tells how the run was carried out, and so stays out of the history."""

    @classmethod
    def upcast(cls, version: int, fields: dict[str, Any]) -> dict[str, Any]:
        """Turn the *fields* stored by *version* into those of the version after it."""
        return fields


@attrs.frozen
class UnknownEvent(Event):
    """A stored event whose class this process has not declared. Its fields read as attributes."""

    kind: str  # type: ignore[misc]
    version: int  # type: ignore[misc]
    fields: dict[str, Any]

    def __getattr__(self, name: str) -> Any:
        if name != "fields" and name in self.fields:
            return self.fields[name]
        raise AttributeError(f"This event has no field {name!r}.")


@dataclass_transform(frozen_default=True, field_specifiers=(attrs.field,))
def event(kind: str, *, version: int = 1) -> Callable[[type[T]], type[T]]:
    """Declare a class of annotated fields as an event, which a run's journal then stores.

    Args:
        kind: The name under which it is stored. Start it with your project's name.
        version: Raise this when the fields change, and override `Event.upcast`.

    Returns:
        A decorator, which makes the class frozen and gives it a constructor.

    Examples:
        >>> import orchestra
        >>> @orchestra.event("myapp.overheated")
        ... class Overheated:
        ...     degrees: float
        >>> with orchestra.LiveRun("runs/hot", {}) as run:
        ...     for step in run.steps(1):
        ...         run.bus.publish(Overheated(91.5))
        {'train_runtime': ...}
        >>> [each.degrees for each in orchestra.Run("runs/hot").events(Overheated)]
        [91.5]
    """
    if not isinstance(kind, str) or not kind:
        raise TypeError(f'An event needs a kind, as in @event("myapp.spike"), but got {kind!r}.')
    if type(version) is not int or version < 1:
        raise ValueError(f"An event's version must be an int from 1, but got {version!r}.")

    def declare(cls: type[T]) -> type[T]:
        declared = _as_frozen_event(cls)
        _register(declared, kind, version)
        return cast("type[T]", declared)

    return declare


@dataclass_transform(frozen_default=True, kw_only_default=True, field_specifiers=(attrs.field,))
def builtin(kind: str, *, operational: bool = False) -> Callable[[type[T]], type[T]]:
    """Declare one of Orchestra's events. Fields are keyword-only, so that more can be added."""

    def declare(cls: type[T]) -> type[T]:
        declared: Any = attrs.frozen(cls, kw_only=True)
        declared.operational = operational
        _register(declared, kind, declared.version)
        return cast("type[T]", declared)

    return declare


def class_of(kind: str) -> type[Event] | None:
    return _classes.get(kind)


def is_builtin(cls: type[Event]) -> bool:
    return cls.__module__.startswith("orchestra.events.")


def _as_frozen_event(cls: type) -> type[Event]:
    has_fields = "__attrs_attrs__" in vars(cls)
    is_frozen = has_fields and "frozen" in cls.__setattr__.__name__
    if dataclasses.is_dataclass(cls) or (has_fields and not is_frozen):
        raise TypeError(
            f"Remove the other decorator from {cls.__name__}: @event makes the fields itself, "
            "and freezes them."
        )
    if not has_fields:
        cls = attrs.frozen(cls)
    if reserved := _RESERVED_FIELDS.intersection(attrs.fields_dict(cls)):
        raise TypeError(
            f"{cls.__name__} cannot have a field named {min(reserved)!r}, "
            "because every event has that attribute. Rename the field."
        )
    if issubclass(cls, Event):
        return cls
    namespace = {name: getattr(cls, name) for name in ("__module__", "__qualname__", "__doc__")}
    return type(cls.__name__, (cls, Event), {**namespace, "__slots__": ()})


def _register(cls: type[Event], kind: str, version: int) -> None:
    holder = _classes.get(kind)
    # A class of the same name is a notebook cell or a module that ran again.
    taken = holder is not None and (is_builtin(holder) or holder.__name__ != cls.__name__)
    if taken or kind in (SEGMENT_KIND, STEP_LINE_KIND):
        owner = "the journal" if holder is None else f"{holder.__module__}.{holder.__qualname__}"
        raise ValueError(
            f"The event kind {kind!r} already belongs to {owner}. Give {cls.__name__} another "
            "kind, starting with the name of your project."
        )
    cls.kind, cls.version = kind, version
    _classes[kind] = cls
