"""Checks and decodes a segment's lines: one at a time, or a block of them in bulk."""

import io
import json
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from typing import Annotated, Any

import msgspec

from orchestra import events
from orchestra.codec import strict_json
from orchestra.disk.untrusted import Count
from orchestra.events.internal import STEP_LINE_KIND, mark_as_timing
from orchestra.journal._lines import check_seals, event_from, unseal
from orchestra.journal._shapes import check_event, shape_of
from orchestra.journal._step_line import StepLine, Time

# Every other line has the key "version", and no key or value of a step line has a "v".
NOT_IN_STEP_LINES = ord("v")
# A run may have these at every step, so the cost of a line counts.
_FREQUENT: dict[str, Any] = {cls.kind: cls for cls in (events.Logged, events.KnobSet)}
_BARE_FLOATS = {
    strict_json.encode(float(bare)): bare for bare in (b"NaN", b"Infinity", b"-Infinity")
}


class EventLine(msgspec.Struct, gc=False):
    seq: Count
    kind: str
    version: Annotated[int, msgspec.Meta(ge=1)]
    time: Time
    data: dict[str, Any]

    def check(self) -> None:
        check_event(self.kind, self.version, self.data)

    def events(self) -> list[events.Event]:
        if self.kind == events.AttemptStarted.kind:  # it comes before the logs that it is about
            with suppress(TypeError):
                mark_as_timing(*self.data["environment"].get("timing_keys", ()))
        return [event_from(self.kind, self.version, self.data)]


Line = StepLine | EventLine
Block = tuple[list[StepLine], dict[str, list[EventLine]]]
"""The step lines, and other lines by their kind."""


def decode(text: bytes) -> Line:
    """Return any line but a header, or raise ValueError with what is wrong with it."""
    record = unseal(text)
    cls: Any = StepLine if record["kind"] == STEP_LINE_KIND else EventLine
    line: Line = msgspec.convert(record, cls)
    line.check()
    return line


def decode_block(block: bytes, kinds: Collection[str]) -> Block:
    """Return what `decode` does for the step lines and those of *kinds*, several times as fast."""
    texts = io.BytesIO(block).readlines()
    step_texts = [text for text in texts if NOT_IN_STEP_LINES not in text]
    check_seals(texts if kinds else step_texts)
    steps = _in_bulk(step_texts, StepLine)
    for line in steps:
        line.check()
    by_kind = defaultdict(list)
    for text in texts if kinds else ():
        if NOT_IN_STEP_LINES in text:
            by_kind[text.split(b'"', 6)[5]].append(text)  # only the number is before the kind
    return steps, {kind: _of_kind(kind, by_kind[kind.encode()]) for kind in kinds}


def _of_kind(kind: str, texts: list[bytes]) -> list[Any]:
    if kind not in _FREQUENT:
        return list(map(decode, texts))
    lines = _in_bulk(texts, EventLine)
    shape = shape_of(_FREQUENT[kind])
    msgspec.convert([line.data for line in lines], list[shape])  # type: ignore[valid-type]
    return lines


def _in_bulk(texts: list[bytes], line_type: Any) -> list[Any]:
    joined = b"".join(texts)
    if b"$" not in joined and b"\\" not in joined:
        return msgspec.json.Decoder(line_type).decode_lines(joined)
    # msgspec lacks NaN and lone surrogates, and a run that has diverged has a NaN in every line.
    for tagged, bare in _BARE_FLOATS.items():
        joined = joined.replace(tagged, bare)
    records = json.loads(b"[%b]" % joined[:-1].replace(b"\n", b","))
    return msgspec.convert(records, list[line_type])
