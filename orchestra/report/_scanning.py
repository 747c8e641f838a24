"""Reads a segment a block at a time, decoding in bulk the kinds that may come at every step.

A run that logs and sets a knob at each step has four lines a step, so the cost of a line counts.
"""

import io
import json
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec
import numpy as np
from xxhash import xxh32_intdigest

from orchestra import events
from orchestra.core import _json
from orchestra.events._base import STEP_LINE_KIND
from orchestra.journal._lines import _CLOSING_LENGTH
from orchestra.journal._skimming import Line, Segment

_BARE_FLOATS = {_json.encode(float(bare)): bare for bare in (b"NaN", b"Infinity", b"-Infinity")}


class StepData(msgspec.Struct, gc=False):
    step: int | None
    order: str
    loss: float = 0.0
    learning_rate: float = 0.0
    grad_norm: float | None = None


class StepLine(msgspec.Struct, gc=False):
    seq: int
    time: float
    data: StepData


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


def scan(segment: Segment, kinds: frozenset[bytes], end: float) -> Iterator[Block]:
    """The `others` are the lines of *kinds*. Only those include events from number *end* on."""
    for offset, block in segment.blocks():
        texts = io.BytesIO(block).readlines()
        by_kind: dict[bytes, list[bytes]] = defaultdict(list)
        try:
            if not _are_sealed(texts):
                raise ValueError("its checksum does not match")
            for text in texts:
                by_kind[text.split(b'"', 6)[5]].append(text)  # {"seq":1,"kind":"…
            steps = _decoded(by_kind[STEP_LINE_KIND.encode()], StepLine, StepData, end)
            logs = _decoded(by_kind[events.Logged.kind.encode()], Log, LogData, end)
            changes = _decoded(by_kind[events.KnobSet.kind.encode()], KnobChange, KnobData, end)
        except (ValueError, LookupError, TypeError) as error:
            _parsed(segment, offset, block, texts)  # names the line, if one is to blame
            raise segment.damage(offset, error) from error
        others = [
            line
            for kind in kinds & by_kind.keys()
            for line in _parsed(segment, offset, block, by_kind[kind])
        ]
        yield Block(steps, logs, changes, sorted(others, key=lambda line: line.offset))


def _are_sealed(texts: list[bytes]) -> bool:
    """Tell `all(map(is_sealed, texts))`, in half the time."""
    body, digits = slice(-_CLOSING_LENGTH), slice(-len(b'01234567"}\n'), -len(b'"}\n'))
    checksums = np.array([xxh32_intdigest(text[body]) for text in texts], ">u4")
    return checksums.tobytes().hex().encode() == b"".join([text[digits] for text in texts])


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
    """A run that has diverged has a NaN in every line, for which `_json.decode` is too slow."""
    for tagged, bare in _BARE_FLOATS.items():
        joined = joined.replace(tagged, bare)
    return json.loads(b"[%b]" % joined[:-1].replace(b"\n", b","))
