"""Reads a segment a block at a time, decoding in bulk the kinds that may come at every step.

A run that logs and sets a knob at each step has four lines a step, so the cost of a line counts.
"""

import io
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any, NamedTuple

import msgspec
import numpy as np
from xxhash import xxh32_intdigest

from orchestra import events
from orchestra.codec import strict_json
from orchestra.events.internal import STEP_LINE_KIND
from orchestra.journal._lines import CLOSING_LENGTH
from orchestra.journal._skimming import Line, Segment
from orchestra.journal._steps import StepData, StepLine

_BEFORE_KIND = b'"kind":"'
_KEY_BYTES = 14  # enough for the whole of each kind that is decoded in bulk, with its closing quote
_BARE_FLOATS = {
    strict_json.encode(float(bare)): bare for bare in (b"NaN", b"Infinity", b"-Infinity")
}


class LogData(msgspec.Struct, gc=False):
    step: int
    source: str
    logs: dict[str, Any]


class Log(msgspec.Struct, gc=False):
    seq: int
    time: float
    data: LogData


class KnobData(msgspec.Struct, gc=False):
    name: str
    value: Any
    from_batch: int


class KnobChange(msgspec.Struct, gc=False):
    seq: int
    time: float
    data: KnobData


class Block(NamedTuple):
    steps: list[StepLine]
    logs: list[Log]
    knob_changes: list[KnobChange]
    others: list[Line]


def scan(segment: Segment, kinds: frozenset[str], end: float) -> Iterator[Block]:
    """The `others` are the lines of *kinds*. Only those include events from number *end* on."""
    keys = set(map(_key, kinds))
    for offset, block in segment.blocks():
        texts = io.BytesIO(block).readlines()
        try:
            if not _are_sealed(texts):
                raise ValueError("its checksum does not match")
            groups = _grouped(texts)
            steps = _decoded(groups[_key(STEP_LINE_KIND)], StepLine, StepData, end)
            logs = _decoded(groups[_key(events.Logged.kind)], Log, LogData, end)
            changes = _decoded(groups[_key(events.KnobSet.kind)], KnobChange, KnobData, end)
        except (ValueError, LookupError, TypeError) as error:
            _parsed(segment, offset, block, texts)  # names the line, if one is to blame
            raise segment.damage(offset, error) from error
        others = [
            line
            for key in keys & groups.keys()
            for line in _parsed(segment, offset, block, groups[key])
            if line.kind in kinds
        ]
        yield Block(steps, logs, changes, sorted(others, key=lambda line: line.offset))


def _are_sealed(texts: list[bytes]) -> bool:
    """Tell `all(map(is_sealed, texts))`, in half the time."""
    body, digits = slice(-CLOSING_LENGTH), slice(-len(b'01234567"}\n'), -len(b'"}\n'))
    checksums = np.array([xxh32_intdigest(text[body]) for text in texts], ">u4")
    return checksums.tobytes().hex().encode() == b"".join([text[digits] for text in texts])


def _key(kind: str) -> bytes:
    return f'{kind}","version"'.encode()[:_KEY_BYTES]


def _grouped(texts: list[bytes]) -> dict[bytes, list[bytes]]:
    """Group lines by how their kind begins. Only the event's number, which rises, is before it."""
    groups = defaultdict(list)
    for start, alike in _by_start_of_kind(texts):
        key = slice(start, start + _KEY_BYTES)
        for text in alike:
            groups[text[key]].append(text)
    return groups


def _by_start_of_kind(texts: list[bytes]) -> Iterable[tuple[int, Iterable[bytes]]]:
    def start_in(text: bytes) -> int:
        return text.index(_BEFORE_KIND) + len(_BEFORE_KIND)

    start = start_in(texts[0])
    return [(start, texts)] if start == start_in(texts[-1]) else groupby(texts, start_in)


def _parsed(segment: Segment, offset: int, block: bytes, texts: list[bytes]) -> list[Line]:
    at = 0
    return [segment.parse(offset + (at := block.find(text, at)), text) for text in texts]


def _decoded(texts: list[bytes], line_type: Any, data_type: Any, end: float) -> list[Any]:
    joined = b"".join(texts)
    if b"$" in joined or b"\\" in joined:  # perhaps a NaN or a lone surrogate, which msgspec lacks
        names = data_type.__struct_fields__
        lines = [
            line_type(record["seq"], record["time"], data_type(*map(record["data"].get, names)))
            for record in _records(joined)
        ]
    else:
        lines = msgspec.json.Decoder(line_type).decode_lines(joined)
    return [line for line in lines if line.seq < end] if lines and lines[-1].seq >= end else lines


def _records(joined: bytes) -> Any:
    """A run that has diverged has a NaN in every line, for which `decode` is too slow."""
    for tagged, bare in _BARE_FLOATS.items():
        joined = joined.replace(tagged, bare)
    return json.loads(b"[%b]" % joined[:-1].replace(b"\n", b","))
