"""Reads one segment. It finds a line without reading the others, so a journal needs no index.

Event numbers and steps both rise along a segment, so a place is found by bisection. The few lines
that are not step lines are found by a byte which those never have.
"""

import copy
import os
from collections import deque
from collections.abc import Callable, Collection, Iterator
from io import BufferedReader
from pathlib import Path
from typing import Self

from orchestra.disk.untrusted import MALFORMED
from orchestra.errors import JournalError
from orchestra.events import Event
from orchestra.journal import _endings
from orchestra.journal._decoder import (
    NOT_IN_STEP_LINES,
    Block,
    EventLine,
    Line,
    decode,
    decode_block,
)
from orchestra.journal._lines import check_torn
from orchestra.journal._segments import damaged, opened, read_header, segment_path
from orchestra.journal._step_line import StepLine

_BLOCK_BYTES = 1 << 18  # small enough to stay in the processor's cache
_NEARBY_BYTES = 1 << 12
_KIND = b'"kind":"'


class Segment:
    """The whole lines that a segment has when this is made, or a stretch of them.

    A resume has superseded its events from number *end* on.
    """

    def __init__(self, run_folder: Path, number: int, end: int | None = None) -> None:
        self.number, self.end = number, end
        self.path = segment_path(run_folder, number)
        self.header = read_header(self.path)
        with opened(self.path) as file:
            self._size = file.seek(0, os.SEEK_END)
            self.start, self.stop = len(self.header.text), _line_start(file, self._size)

    def survives(self, seq: int) -> bool:
        return self.end is None or seq < self.end

    def split(self, seq: int | None) -> tuple[Self, Self]:
        """Return the lines before an event, and the rest. At `end`, that is the abandoned tail."""
        return self._split_at(self.stop if seq is None else self._find(lambda x: x.seq >= seq))

    def split_after(self, step: int) -> tuple[Self, Self]:
        """Return the lines before the first of a later step, and the rest."""

        def is_later(line: Line) -> bool | None:
            number = line.data.step if isinstance(line, StepLine) else None
            return None if number is None else number > step

        return self._split_at(self._find(is_later))

    def read(self, first: int = 0, end: int | None = None) -> Iterator[tuple[Line, list[Event]]]:
        """Yield each line with its events, from number *first* up to *end*, with none missing."""
        seq, start = max(first, self.header.seq + 1), self.start
        if first and (start := self.split(first)[1].start) == self.stop and self.next_seq() < seq:
            raise self._damage(self.stop, "it has become shorter")
        lines = self._forward(start, self.stop)
        while end is None or seq < end:
            if (placed := next(lines, None)) is None:
                self.check_tail()
                self.check_reaches(end)
                return
            offset, line = placed
            try:
                if line.seq != seq:
                    raise ValueError(f"it has event {line.seq} where {seq} should follow")
                found = line.events()
            except MALFORMED as error:
                raise self._damage(offset, error) from error
            seq += len(found)
            yield line, found

    def events(self, end: int | None = None) -> Iterator[Event]:
        return (event for _, found in self.read(end=end) for event in found)

    def backward(self) -> Iterator[Line]:
        stop = self.stop
        with opened(self.path) as file:
            while stop > self.start:
                start = file.seek(_line_start(file, stop - 1))
                yield self._decode(start, file.read(stop - start))
                stop = start

    def last_step(self) -> StepLine | None:
        """Return the last line in which a step ends."""
        lines = (line for line in self.backward() if isinstance(line, StepLine))
        return next((line for line in lines if line.ended_step is not None), None)

    def skim(self, *kinds: str) -> Iterator[EventLine]:
        """Yield the lines other than step lines; with *kinds*, those whose kind starts with one."""
        wanted = tuple(kind.encode() for kind in kinds) or (b"",)
        for offset, block in self._blocks():
            end = 0
            while (hit := block.find(NOT_IN_STEP_LINES, end)) >= 0:
                begin, end = block.rfind(b"\n", 0, hit) + 1, block.index(b"\n", hit) + 1
                if block.startswith(wanted, block.find(_KIND, begin, end) + len(_KIND)):
                    line = self._decode(offset + begin, block[begin:end])
                    if isinstance(line, EventLine):
                        yield line

    def last_of(self, kind: str) -> EventLine | None:
        """Skim from the end, for a kind that is seldom far from it."""
        rest = self
        while rest.stop > rest.start:
            with opened(self.path) as file:
                start = _line_start(file, max(rest.start, rest.stop - _BLOCK_BYTES))
            rest, part = rest._split_at(start)
            if found := deque(part.skim(kind), maxlen=1):
                return found[0]
        return None

    def scan(self, kinds: Collection[str] = ()) -> Iterator[Block]:
        """Yield all the step lines, and the lines of *kinds*, a block at a time."""
        for offset, block in self._blocks():
            try:
                decoded = decode_block(block, kinds)
            except MALFORMED as error:
                deque(self._forward(offset, offset + len(block)), maxlen=0)  # names the line
                raise self._damage(offset, error) from error
            yield decoded

    def check_lines(self, end: int | None = None) -> None:
        deque(self.read(end=end), maxlen=0)

    def check_tail(self) -> None:
        """Raise if what follows the file's last line is not what a kill leaves."""
        with opened(self.path) as file:
            start = file.seek(_line_start(file, self._size))
            tail = file.read(self._size - start)
        try:
            check_torn(tail)
        except ValueError as error:
            raise self._damage(start, error) from error

    def check_reaches(self, end: int | None) -> None:
        if end is not None and self.next_seq() < end:
            raise self._damage(self.stop - 1, f"it stops there, short of event {end - 1}")

    def check_ending(self, expected: _endings.Ending | None) -> None:
        """Raise unless the segment ends as its attempt left it, if that is known."""
        if expected is None or (found := _endings.ending_of(self.path)) == expected:
            return
        self.check_lines()  # names the line, if one is to blame
        raise JournalError(
            f"The journal is damaged at {self.path}: it does not end as its attempt left it "
            f"({found.size} bytes of {expected.size}). Restore that file from a copy, or delete "
            f"{_endings.ENDINGS_NAME} beside it to read what is there. Training can still resume "
            "from an intact checkpoint."
        )

    def has_boundary(self, offset: int, seq: int) -> bool:
        """Tell whether an intact line ends at *offset*, with the last event before *seq*."""
        return self.start <= offset <= self.stop and self._split_at(offset)[0].next_seq() == seq

    def next_seq(self) -> int:
        last = next(self.backward(), None)
        return last.seq + len(last.events()) if last else self.header.seq + 1

    def _split_at(self, offset: int) -> tuple[Self, Self]:
        before, rest = copy.copy(self), copy.copy(self)
        before.stop = rest.start = offset
        return before, rest

    def _find(self, is_past: Callable[[Line], bool | None]) -> int:
        """Return the offset of the first line that *is_past*, which gives None if it can't tell."""
        low, high, found = self.start, self.stop, self.stop
        while low < high:
            middle = (low + high) // 2
            verdicts = ((offset, is_past(line)) for offset, line in self._forward(middle, high))
            offset, verdict = next((v for v in verdicts if v[1] is not None), (found, True))
            if verdict:
                high, found = middle, offset
            else:
                low = offset + 1
        return found

    def _forward(self, start: int, stop: int) -> Iterator[tuple[int, Line]]:
        """Yield the lines that begin between two offsets, each with its own."""
        with opened(self.path) as file:
            offset = file.seek(start - 1) + len(file.readline())
            while offset < stop:
                if not (text := file.readline()):
                    raise self._damage(offset, "it has become shorter")
                yield offset, self._decode(offset, text)
                offset += len(text)

    def _blocks(self) -> Iterator[tuple[int, bytes]]:
        """Yield runs of whole lines, each with its offset."""
        with opened(self.path) as file:
            offset = file.seek(self.start)
            while offset < self.stop:
                block = file.read(min(_BLOCK_BYTES, self.stop - offset))
                block += b"" if block.endswith(b"\n") else file.readline()
                if not block.endswith(b"\n"):
                    raise self._damage(offset, "it has become shorter")
                yield offset, block
                offset += len(block)

    def _decode(self, offset: int, text: bytes) -> Line:
        try:
            return decode(text)
        except MALFORMED as error:
            raise self._damage(offset, error) from error

    def _damage(self, offset: int, reason: object) -> JournalError:
        newlines = 0
        with opened(self.path) as file:
            while block := file.read(min(_BLOCK_BYTES, offset - file.tell())):
                newlines += block.count(b"\n")
        return damaged(self.path, newlines + 1, reason)


def _line_start(file: BufferedReader, offset: int) -> int:
    """Return the offset after the last newline that comes before *offset*."""
    while size := min(_NEARBY_BYTES, offset):
        offset = file.seek(offset - size)
        if whole := file.read(size).rfind(b"\n") + 1:
            return offset + whole
    return 0
