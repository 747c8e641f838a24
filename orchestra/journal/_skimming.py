"""Finds lines in one segment without reading the others, so a long journal needs no index.

Event numbers and steps both rise along a segment, so a place is found by bisection. The few lines
that are not step lines are found by a byte which those never have.
"""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from orchestra import events
from orchestra.disk.untrusted import MALFORMED
from orchestra.errors import JournalError
from orchestra.events.internal import STEP_LINE_KIND
from orchestra.journal import _step_line
from orchestra.journal._lines import check_torn, event_from, record_in
from orchestra.journal._segments import damaged, opened, read_header

_BLOCK_BYTES = 1 << 20
_SKIM_BYTES = 1 << 18  # small enough to stay in the processor's cache
_NEARBY_BYTES = 1 << 13
# Every other line has the key "version", and no key or value of a step line has a "v".
NOT_IN_STEP_LINES = b"v"
_KIND = b'"kind":"'


class Line(NamedTuple):
    segment: int
    offset: int
    seq: int
    kind: str
    time: float
    """When it was written, in seconds since 1970."""
    record: dict[str, Any]

    @property
    def step(self) -> int | None:
        """That of a step line, unless it has only batches."""
        step: int | None = self.record["data"]["step"] if self.kind == STEP_LINE_KIND else None
        return step

    def events(self) -> list[events.Event]:
        if self.kind == STEP_LINE_KIND:
            return list(_step_line.expand(self.record["data"]))
        return [event_from(self.kind, self.record["version"], self.record["data"])]


class Segment:
    """The whole lines after the header, from the offset `start` up to `stop`."""

    def __init__(self, number: int, path: Path) -> None:
        self.number = number
        self.path = path
        self.first_seq = read_header(path).seq + 1
        with opened(self.path) as file:
            self.start = len(file.readline())
            self.stop = self._size = max(self.start, file.seek(0, 2))
            while self.stop > self.start:
                size = min(_NEARBY_BYTES, self.stop - self.start)
                file.seek(self.stop - size)
                whole = file.read(size).rfind(b"\n") + 1
                self.stop -= size - whole
                if whole:
                    break

    def check_tail(self) -> None:
        """Raise if what follows the last line is not what a kill leaves."""
        with opened(self.path) as file:
            file.seek(self.stop)
            tail = file.read(self._size - self.stop)
        try:
            check_torn(tail)
        except ValueError as error:
            raise self.damage(self.stop, error) from error

    def cut_at(self, seq: int) -> None:
        """Leave out the events from this number on, which a resume has superseded."""
        self.stop = self.bisect(lambda line: line.seq >= seq)
        last = next(self.backward(), None)
        if (last.seq + len(last.events()) if last else self.first_seq) < seq:
            offset = last.offset if last else 0
            raise self.damage(offset, f"it stops there, short of event {seq - 1}")

    def bisect(self, is_past: Callable[[Line], bool | None]) -> int:
        """Return the offset of the first line that *is_past*, which gives None if it can't tell."""
        low, high, found = self.start, self.stop, self.stop
        while low < high:
            middle = (low + high) // 2
            told = (
                (line, verdict)
                for line in self.forward(self._line_start_from(middle), high)
                if (verdict := is_past(line)) is not None
            )
            line, verdict = next(told, (None, True))
            if line and not verdict:
                low = line.offset + 1
            else:
                high, found = middle, line.offset if line else found
        return found

    def forward(self, start: int | None = None, before: int | None = None) -> Iterator[Line]:
        """Yield the lines that begin from *start* on, and before the offset *before*."""
        offset = self.start if start is None else start
        with opened(self.path) as file:
            file.seek(offset)
            while offset < min(self.stop, self.stop if before is None else before):
                if not (text := file.readline()):
                    raise self.damage(offset, "it has become shorter")
                yield self.parse(offset, text)
                offset += len(text)

    def backward(self, before: int | None = None) -> Iterator[Line]:
        for offset, text in self._raw_backward(self.stop if before is None else before):
            yield self.parse(offset, text)

    def sparse(self, kinds: tuple[str, ...] = ("",), before: int | None = None) -> Iterator[Line]:
        """Yield the lines other than step lines whose kind starts with one of *kinds*."""
        wanted = tuple(kind.encode() for kind in kinds)
        stop = self.stop if before is None else before
        offset, buffer = self.start, bytearray(_SKIM_BYTES)
        with opened(self.path) as file:
            while offset < stop:
                file.seek(offset)
                size = min(file.readinto(buffer), stop - offset)
                if not (whole := buffer.rfind(b"\n", 0, size) + 1):
                    if size < len(buffer):
                        raise self.damage(offset, "it has become shorter")
                    buffer = bytearray(2 * len(buffer))
                end = 0
                while (hit := buffer.find(NOT_IN_STEP_LINES, end, whole)) >= 0:
                    begin, end = buffer.rfind(b"\n", 0, hit) + 1, buffer.index(b"\n", hit) + 1
                    if buffer.startswith(wanted, buffer.find(_KIND, begin, end) + len(_KIND)):
                        yield self.parse(offset + begin, bytes(buffer[begin:end]))
                offset += whole

    def blocks(self) -> Iterator[tuple[int, bytes]]:
        """Yield runs of whole lines, each with its offset."""
        offset, stop = self.start, self.stop
        with opened(self.path) as file:
            file.seek(offset)
            while offset < stop:
                block = file.read(min(_BLOCK_BYTES, stop - offset))
                block += b"" if block.endswith(b"\n") else file.readline()
                if not block.endswith(b"\n"):
                    raise self.damage(offset, "it has become shorter")
                yield offset, block
                offset += len(block)

    def parse(self, offset: int, text: bytes) -> Line:
        try:
            record = record_in(text)
            return Line(self.number, offset, record["seq"], record["kind"], record["time"], record)
        except MALFORMED as error:
            raise self.damage(offset, error) from error

    def damage(self, offset: int, reason: object) -> JournalError:
        newlines = 0
        with opened(self.path) as file:
            while block := file.read(min(_BLOCK_BYTES, offset - file.tell())):
                newlines += block.count(b"\n")
        return damaged(self.path, newlines + 1, reason)

    def _line_start_from(self, offset: int) -> int:
        with opened(self.path) as file:
            file.seek(offset - 1)
            return offset - 1 + len(file.readline())

    def _raw_backward(self, before: int) -> Iterator[tuple[int, bytes]]:
        rest, offset, size = b"", before, _NEARBY_BYTES
        with opened(self.path) as file:
            while offset > self.start:
                size = min(2 * size, _BLOCK_BYTES, offset - self.start)
                file.seek(offset := offset - size)
                rest = file.read(size) + rest
                end = len(rest)
                while end:
                    begin = rest.rfind(b"\n", 0, end - 1) + 1
                    if not begin and offset > self.start:
                        break  # this line may begin in the block before
                    yield offset + begin, rest[begin:end]
                    end = begin
                rest = rest[:end]
