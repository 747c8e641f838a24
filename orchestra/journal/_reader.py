"""Reads a journal as one history, whatever attempts it took. The run may still be live."""

from collections import deque
from collections.abc import Iterator
from pathlib import Path

from orchestra import events
from orchestra.disk import untrusted
from orchestra.errors import JournalError
from orchestra.events.internal import STEP_LINE_KIND
from orchestra.journal import _endings, _step_line
from orchestra.journal._lines import check_torn, event_from, record_in
from orchestra.journal._segments import (
    JOURNAL_NAME,
    damaged,
    opened,
    read_header,
    segment_numbers,
    segment_path,
)


class JournalReader:
    """A view of the segments that exist when it is made."""

    def __init__(self, run_folder: Path) -> None:
        self._folder = run_folder
        self._endings = _endings.known(run_folder)
        self._numbers = sorted({*self._endings, *segment_numbers(run_folder)})
        if not self._numbers:
            raise JournalError(
                f"{run_folder} is not a run folder: it has no {JOURNAL_NAME}/ with a segment in "
                "it. Give the output_dir of a Trainer whose train() has started."
            )
        newest = self._numbers[-1]
        self._header = header = read_header(segment_path(run_folder, newest))
        self.check_ending(newest)
        self.ends: dict[int, int | None] = {**header.follows, newest: None}
        """Each segment of the history, and where its part ends. The newest has no end."""

    def numbers(self, *, from_snapshot: bool = False) -> Iterator[int]:
        """Yield the history's segments, newest first, each once it is known to be the right one."""
        for number in reversed(self.ends):
            header = read_header(path := segment_path(self._folder, number))
            before = {n: end for n, end in self._header.follows.items() if n < number}
            if (header.origin, header.follows) != (self._header.origin, before):
                raise damaged(path, 1, "it is not the segment that the later ones go on from")
            yield number
            if from_snapshot and header.snapshot:
                return

    def all_numbers(self) -> list[int]:
        """Return the segments in order, with those that a resume has superseded whole."""
        return sorted({*self._numbers, *self.ends})

    def check_ending(self, number: int) -> None:
        check_ending(segment_path(self._folder, number), self._endings.get(number))

    def surviving(self, *, from_snapshot: bool = False) -> Iterator[events.Event]:
        """Yield the events that no resume has superseded, perhaps from the last snapshot on."""
        for number in sorted(self.numbers(from_snapshot=from_snapshot)):
            for _, event in read_segment(segment_path(self._folder, number), self.ends[number]):
                yield event

    def everything(self) -> Iterator[tuple[events.Event, bool]]:
        """Yield each event in the order written, with whether a resume has superseded it."""
        deque(self.numbers(), maxlen=0)
        for number in self.all_numbers():
            self.check_ending(number)
            end = self.ends.get(number, 0)
            for seq, event in read_segment(segment_path(self._folder, number)):
                yield event, end is not None and seq >= end


def check_ending(path: Path, expected: _endings.Ending | None) -> None:
    """Raise unless the segment ends as its attempt left it, if that is known."""
    if expected is None or (found := _endings.ending_of(path)) == expected:
        return
    deque(read_segment(path), maxlen=0)  # names the line, if one is to blame
    raise JournalError(
        f"The journal is damaged at {path}: it does not end as its attempt left it ({found.size} "
        f"bytes of {expected.size}). Restore that file from a copy, or delete "
        f"{_endings.ENDINGS_NAME} beside it to read what is there. Training can still resume "
        "from an intact checkpoint."
    )


def read_segment(path: Path, end: int | None = None) -> Iterator[tuple[int, events.Event]]:
    """Yield the segment's numbered events; with *end*, exactly those before that number."""
    seq, line_number = read_header(path).seq + 1, 1
    with opened(path) as file:
        file.readline()
        while (end is None or seq < end) and (line := file.readline()):
            line_number += 1
            try:
                if not line.endswith(b"\n"):  # torn by a kill, or still being written
                    check_torn(line)
                    break
                parsed = _events_in(line, seq)
            except untrusted.MALFORMED as error:
                raise damaged(path, line_number, error) from error
            yield from enumerate(parsed, seq)
            seq += len(parsed)
    if end is not None and seq < end:
        raise damaged(path, line_number, f"it stops there, short of event {end - 1}")


def _events_in(line: bytes, expected_seq: int) -> list[events.Event]:
    record = record_in(line)
    if record["seq"] != expected_seq:
        raise ValueError(f"it has event {record['seq']} where {expected_seq} should follow")
    if record["kind"] == STEP_LINE_KIND:
        return list(_step_line.expand(record["data"]))
    return [event_from(record["kind"], record["version"], record["data"])]
