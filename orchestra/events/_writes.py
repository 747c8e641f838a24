"""What callbacks wrote to the objects that they were handed."""

from typing import Any

import attrs

from orchestra.events._base import Event, builtin
from orchestra.events._comparing import comparable


class WriteEvent(Event):
    """The base of the records of callbacks' writes."""

    __slots__ = ()


@builtin("write.control")
class ControlWritten(WriteEvent):
    """These control *flags* had new values by the end of *hook*."""

    hook: str
    flags: dict[str, bool]


@builtin("write.state")
class StateWritten(WriteEvent):
    """The attribute *name* of the `TrainerState` was assigned or changed in place."""

    name: str
    value: Any = attrs.field(eq=comparable)


@builtin("write.log_history")
class LogHistoryWritten(WriteEvent):
    """`state.log_history` now has these *entries* from index *start* on."""

    start: int
    entries: list[Any] = attrs.field(eq=comparable)


@builtin("write.logs")
class LogsWritten(WriteEvent):
    """The `logs` or `metrics` given to *hook* were changed. The log history keeps its own copy."""

    hook: str
    written: dict[str, Any] = attrs.field(eq=comparable)
    removed: list[str]
