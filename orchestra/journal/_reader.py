"""Reads a journal as one history, whatever attempts it took. The run may still be live."""

from collections.abc import Iterator
from pathlib import Path

from orchestra import events
from orchestra.errors import JournalError
from orchestra.events._base import STEP_LINE_KIND
from orchestra.journal import _step_line
from orchestra.journal._lines import event_from, unseal
from orchestra.journal._segments import (
    JOURNAL_NAME,
    Header,
    damaged,
    read_header,
    segment_numbers,
    segment_path,
    unreadable,
)


class JournalReader:
    """A view of the segments that exist when it is made."""

    def __init__(self, run_folder: Path) -> None:
        self._folder = run_folder
        self._numbers = segment_numbers(run_folder)
        newest, header = self._newest_header()
        self.ends: dict[int, int | None] = {**header.follows, newest: None}
        """Each segment of the history, and where its part ends. The newest has no end."""

    def numbers(self, *, from_snapshot: bool = False) -> list[int]:
        numbers = list(self.ends)
        return numbers[self._last_snapshot(numbers) :] if from_snapshot else numbers

    def surviving(self, *, from_snapshot: bool = False) -> Iterator[events.Event]:
        """Yield the events that no resume has superseded, perhaps from the last snapshot on."""
        for number in self.numbers(from_snapshot=from_snapshot):
            for _, event in read_segment(segment_path(self._folder, number), self.ends[number]):
                yield event

    def everything(self) -> Iterator[tuple[events.Event, bool]]:
        """Yield each event in the order written, with whether a resume has superseded it."""
        for number in sorted({*self._numbers, *self.ends}):
            end = self.ends.get(number, 0)
            for seq, event in read_segment(segment_path(self._folder, number)):
                yield event, end is not None and seq >= end

    def _newest_header(self) -> tuple[int, Header]:
        for number in reversed(self._numbers):
            if header := read_header(segment_path(self._folder, number)):
                return number, header
        raise JournalError(
            f"{self._folder} is not a run folder: it has no {JOURNAL_NAME}/ with a segment in it. "
            "Give the output_dir of a Trainer whose train() has started."
        )

    def _last_snapshot(self, numbers: list[int]) -> int:
        for index in range(len(numbers) - 1, 0, -1):
            header = read_header(segment_path(self._folder, numbers[index]))
            if header is not None and header.snapshot:
                return index
        return 0


def read_segment(path: Path, end: int | None = None) -> Iterator[tuple[int, events.Event]]:
    """Yield the segment's numbered events; with *end*, exactly those before that number."""
    read_header(path)
    seq = None
    line_number = 1
    for line_number, line in _whole_lines(path):
        try:
            seq, parsed = _parse(line, seq)
        except (ValueError, LookupError, TypeError, RuntimeError) as error:
            raise damaged(path, line_number, error) from error
        yield from enumerate(parsed, seq - len(parsed))
        if end is not None and seq >= end:
            return
    if end is not None:
        raise damaged(path, line_number, f"it stops there, short of event {end - 1}")


def _whole_lines(path: Path) -> Iterator[tuple[int, bytes]]:
    try:
        with path.open("rb") as file:
            for numbered in enumerate(file, 1):
                if not numbered[1].endswith(b"\n"):
                    return  # torn by a kill, or still being written
                yield numbered
    except OSError as error:
        raise unreadable(path, error) from error


def _parse(line: bytes, expected_seq: int | None) -> tuple[int, list[events.Event]]:
    """Return the number that follows the line, and its events. The header has none."""
    record = unseal(line)
    if expected_seq is None:
        return record["seq"] + 1, []
    if record["seq"] != expected_seq:
        raise ValueError(f"it has event {record['seq']} where {expected_seq} should follow")
    if record["kind"] == STEP_LINE_KIND:
        parsed = list(_step_line.expand(record["data"]))
    else:
        parsed = [event_from(record["kind"], record["version"], record["data"])]
    return expected_seq + len(parsed), parsed
