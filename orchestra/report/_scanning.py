"""Reads the lines between the steps in one pass. Some kinds may come at every step."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec

from orchestra import events
from orchestra.core import _json
from orchestra.journal._lines import is_sealed
from orchestra.journal._skimming import NOT_IN_STEP_LINES, Line, Segment

[_NOT_IN_STEP_LINES] = NOT_IN_STEP_LINES  # an int is found several times as fast as bytes


class _LogData(msgspec.Struct, gc=False):
    step: int
    source: str
    logs: dict[str, Any]


class Log(msgspec.Struct, gc=False):
    seq: int
    time: float
    data: _LogData


class _KnobData(msgspec.Struct, gc=False):
    name: str
    value: Any
    from_batch: int


class KnobChange(msgspec.Struct, gc=False):
    seq: int
    time: float
    data: _KnobData


class Block(NamedTuple):
    logs: list[Log]
    knob_changes: list[KnobChange]
    others: list[Line]


_DECODERS: dict[type, Any] = {cls: msgspec.json.Decoder(cls) for cls in (Log, KnobChange)}


def scan(segment: Segment, kinds: frozenset[bytes]) -> Iterator[Block]:
    """Yield the logs, the knob changes and the lines of *kinds*, a block of the file at a time."""
    for offset, block in segment.blocks():
        texts = [text for text in block.splitlines(True) if _NOT_IN_STEP_LINES in text]
        by_kind: dict[bytes, list[bytes]] = defaultdict(list)
        try:
            if not all(map(is_sealed, texts)):
                raise ValueError("its checksum does not match")
            for text in texts:
                by_kind[text.split(b'"', 6)[5]].append(text)  # {"seq":1,"kind":"…
            logs = _decoded(by_kind[events.Logged.kind.encode()], Log)
            changes = _decoded(by_kind[events.KnobSet.kind.encode()], KnobChange)
        except (ValueError, LookupError) as error:
            for text in texts:  # raises with the number of the line, if one is to blame
                segment.parse(offset + block.find(text), text)
            raise segment.damage(offset, error) from error
        others = []
        for kind in kinds & by_kind.keys():
            at = 0
            for text in by_kind[kind]:
                at = block.find(text, at)
                others.append(segment.parse(offset + at, text))
        yield Block(logs, changes, sorted(others, key=lambda line: line.offset))


def _decoded(texts: list[bytes], cls: type) -> Any:
    joined = b"".join(texts)
    if b'{"$' not in joined and b"\\ud" not in joined:  # no NaN, and no lone surrogate
        return _DECODERS[cls].decode_lines(joined)
    return [_built(_json.decode(text), cls) for text in texts]


def _built(record: dict[str, Any], cls: type) -> Any:
    # Not msgspec.convert, which cannot take a lone surrogate either.
    data = record["data"]
    if cls is Log:
        return Log(
            record["seq"], record["time"], _LogData(data["step"], data["source"], data["logs"])
        )
    change = _KnobData(data["name"], data["value"], data["from_batch"])
    return KnobChange(record["seq"], record["time"], change)
