"""The journal's lines: one JSON object each, closed by a checksum of the bytes before it."""

import struct
import typing
from functools import cache, partial
from typing import Any

import attrs
from xxhash import xxh32_intdigest

from orchestra import events
from orchestra.codec import strict_json, to_plain
from orchestra.errors import NewerFormatError
from orchestra.events.internal import class_of, is_builtin

FORMAT_VERSION = 2
"""A Trainer needs nothing of it, so its segments are still in format 1."""

_CLOSING = b',"checksum":"%08x"}\n'
_CLOSING_LENGTH = len(_CLOSING % 0)
_OPENING = b'{"seq":'


def seal(json_object: bytes) -> bytes:
    body = json_object[:-1]
    return body + _CLOSING % xxh32_intdigest(body)


def is_sealed(line: bytes) -> bool:
    return line[-_CLOSING_LENGTH:] == _CLOSING % xxh32_intdigest(line[:-_CLOSING_LENGTH])


def unseal(line: bytes) -> dict[str, Any]:
    """Return the object in a whole *line*, or raise ValueError with what is wrong with it."""
    if not is_sealed(line):
        raise ValueError("its checksum does not match")
    record: dict[str, Any] = strict_json.decode(line)
    return record


def check_seals(lines: list[bytes]) -> None:
    """Raise ValueError unless each line `is_sealed`, in half the time that asking takes."""
    body, digits = slice(-_CLOSING_LENGTH), slice(-len(b'01234567"}\n'), -len(b'"}\n'))
    checksums = struct.pack(f">{len(lines)}I", *[xxh32_intdigest(line[body]) for line in lines])
    if checksums.hex().encode() != b"".join([line[digits] for line in lines]):
        raise ValueError("its checksum does not match")


def check_torn(tail: bytes) -> None:
    """Raise ValueError unless an interrupted write can leave this after the last newline.

    That is the start of a line, and after a power loss perhaps zeros.
    """
    written = tail.partition(b"\0")[0]
    if not _OPENING.startswith(written[: len(_OPENING)]):
        raise ValueError("it is not the start of a line")
    if is_sealed(written[:-1] + b"\n"):
        raise ValueError("it has another byte in place of its newline")


def fields_of(event: events.Event) -> dict[str, Any]:
    if isinstance(event, events.UnknownEvent):
        return event.fields
    cls: Any = type(event)
    plain = partial(to_plain, is_new=not is_builtin(cls))
    return {
        field.alias: plain(getattr(event, field.name), f"{cls.__name__}.{field.name}")
        for field in attrs.fields(cls)
        if field.init
    }


def event_from(kind: str, version: int, fields: dict[str, Any]) -> events.Event:
    """Build the stored event, upcast to the version that this process declares."""
    cls: Any = class_of(kind)
    if cls is not None and version > cls.version and is_builtin(cls):
        raise NewerFormatError(
            f"The journal has version {version} of the event {kind!r}, and this release knows "
            f"version {cls.version}. Upgrade orchestra-train."
        )
    if cls is None or version > cls.version:
        return events.UnknownEvent(kind, version, fields)
    current = dict(fields)
    for older in range(version, cls.version):
        current = cls.upcast(older, current)
    for name in _tuple_fields(cls):
        if isinstance(current.get(name), list):
            current[name] = tuple(current[name])
    try:
        return typing.cast("events.Event", cls(**current))
    except TypeError:
        if is_builtin(cls):
            raise
        # The user's class changed without a new version. The data is still worth reading.
        return events.UnknownEvent(kind, version, fields)


@cache
def _tuple_fields(cls: Any) -> list[str]:
    """Name the fields that are annotated as tuples, which JSON gives back as lists."""

    def is_tuple(annotation: Any) -> bool:
        if isinstance(annotation, str):
            return annotation.lower().startswith("tuple")
        origin = typing.get_origin(annotation) or annotation
        optional = type(None) in typing.get_args(annotation)
        return origin is tuple or (optional and any(map(is_tuple, typing.get_args(annotation))))

    return [field.alias for field in attrs.fields(cls) if is_tuple(field.type)]
