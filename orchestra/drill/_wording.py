"""Puts two events that differ into a line each."""

from typing import Any

from orchestra.events.internal import comparable
from orchestra.journal import fields_of

_EVENT_WIDTH = 160


def described(event: Any, other: Any) -> str:
    """Return the event's kind, with the fields that *other* does not share."""
    if event is None:
        return "the end of the history"
    fields = fields_of(event)
    if other is not None and other.kind == event.kind:
        fields = _unlike(fields, fields_of(other))
    text = " ".join([event.kind, *(f"{name}={value!r}" for name, value in fields.items())])
    return text if len(text) <= _EVENT_WIDTH else f"{text[: _EVENT_WIDTH - 3]}..."


def _unlike(ours: dict[str, Any], theirs: dict[str, Any]) -> dict[str, Any]:
    return {
        name: _unlike(value, theirs[name])
        if isinstance(value, dict) and isinstance(theirs.get(name), dict)
        else value
        for name, value in ours.items()
        if name not in theirs or comparable({name: value}) != comparable({name: theirs[name]})
    }
