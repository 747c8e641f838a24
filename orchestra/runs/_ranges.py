"""The events of a range of steps, each with the step that it belongs to."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import attrs

from orchestra import events
from orchestra.disk.untrusted import MALFORMED
from orchestra.events.internal import class_of
from orchestra.journal._history import ends_step
from orchestra.journal._reader import JournalReader
from orchestra.journal._segments import segment_numbers, segment_path
from orchestra.journal._skimming import Line, Segment

# These come before a step begins, and belong to it rather than to the step before.
_LEADING = frozenset(
    {
        events.EpochBegan,
        events.PipelineStarted,
        events.DataEpochBegan,
        events.RowSkipped,
        events.BatchDelivered,
    }
)


class Entry(NamedTuple):
    event: events.Event
    step: int
    seq: int
    segment: int
    time: float
    """When its line was written, in seconds since 1970."""


@attrs.frozen(kw_only=True)
class Selection:
    """Steps from *first* to *last*, inclusive. No *kinds* means all.

    *abandoned* takes the place of the history, and *operational* adds to either.
    """

    kinds: frozenset[str] = frozenset()
    first: int = 0
    last: int | None = None
    abandoned: bool = False
    operational: bool = False

    def has(self, entry: Entry, end: int | None) -> bool:
        """*end* is the number of the first superseded event of the entry's segment."""
        if entry.step < self.first or (self.last is not None and entry.step > self.last):
            return False
        if self.kinds and entry.event.kind not in self.kinds:
            return False
        if entry.event.operational:
            return self.operational or bool(self.kinds)
        return self.abandoned == (end is not None and entry.seq >= end)

    def needs_abandoned_lines(self) -> bool:
        asked = (getattr(cls, "operational", False) for cls in map(class_of, self.kinds))
        return self.abandoned or self.operational or any(asked)


class Cursor:
    """A place in one segment, from which reading can go on when the segment has grown."""

    def __init__(self, folder: Path, number: int) -> None:
        self._number, self._path = number, segment_path(folder, number)
        self._offset: int | None = None
        self._completed = self._step = 0
        self.seq: int | None = None
        """The number of the next event, once a line has been read."""

    def skip_to(self, is_past: Callable[[Line], bool | None]) -> None:
        """Go to the last end of a step before the first line that *is_past*.

        Only from such a line on is it known which step each event belongs to.
        """
        segment = Segment(self._number, self._path)
        if line := next(filter(ends_step, segment.backward(segment.bisect(is_past))), None):
            self._offset, self._completed = line.offset, (line.step or 1) - 1
            self._step = self._completed

    def read(self, last_step: int | None, end: int | None) -> Iterator[Entry]:
        """Yield from the whole lines there are now, up to *last_step* and the event *end*."""
        segment = Segment(self._number, self._path)
        lines = segment.forward(self._offset)
        # The cursor rests on the last line that it has read.
        if self.seq is not None and next(lines, None) is None:
            raise segment.damage(segment.stop, "it has become shorter")
        while not self._is_past(last_step, end) and (line := next(lines, None)):
            found = self._events_of(segment, line)
            self._offset, self.seq = line.offset, line.seq + len(found)
            for seq, event in enumerate(found, line.seq):
                yield Entry(event, self._step_of(event), seq, self._number, line.time)
        if not self._is_past(last_step, end):
            segment.check_tail()
        if end and not self._is_past(last_step, end):
            raise segment.damage(self._offset or 0, f"it stops there, short of event {end - 1}")

    def _is_past(self, last_step: int | None, end: int | None) -> bool:
        if end is not None and (self.seq or 0) >= end:
            return True
        return last_step is not None and self._completed > last_step

    def _events_of(self, segment: Segment, line: Line) -> list[events.Event]:
        try:
            expected = segment.first_seq if self._offset is None else self.seq
            if expected not in (None, line.seq):
                raise ValueError(f"it has event {line.seq} where {expected} should follow")
            return line.events()
        except MALFORMED as error:
            raise segment.damage(line.offset, error) from error

    def _step_of(self, event: events.Event) -> int:
        if type(event) in _LEADING:
            self._step = self._completed + 1
            return self._step
        match event:
            case events.StepBegan():
                self._step = event.step
            case events.StepEnded() | events.AttemptStarted() | events.Forked():
                self._step = self._completed = event.step
            case events.StateRestored():
                self._step = self._completed = event.snapshot["state"]["global_step"]
            case events.EpochEnded() | events.TrainEnded():
                self._step = self._completed
            case events.Logged() | events.Evaluated() | events.SaveBegan() | events.Saved():
                return event.step
        return self._step


def select(folder: Path, selection: Selection) -> Iterator[Entry]:
    for number, end in ends_of(folder, selection).items():
        yield from selected(cursor_for(folder, number, selection), selection, end)


def ends_of(folder: Path, selection: Selection) -> dict[int, int | None]:
    """Map each segment that matters to its first superseded event: 0 for all, and None for none."""
    reader = JournalReader(folder)
    history = set(reader.numbers())
    if selection.needs_abandoned_lines():
        for number in reader.all_numbers():
            reader.check_ending(number)
    present = {*history, *segment_numbers(folder)}
    return {n: reader.ends.get(n, 0) for n in reader.all_numbers() if n in present}


def cursor_for(folder: Path, number: int, selection: Selection) -> Cursor:
    cursor = Cursor(folder, number)
    if selection.first:
        cursor.skip_to(lambda line: None if line.step is None else line.step >= selection.first)
    return cursor


def selected(cursor: Cursor, selection: Selection, end: int | None) -> Iterator[Entry]:
    entries = cursor.read(selection.last, None if selection.needs_abandoned_lines() else end)
    return (entry for entry in entries if selection.has(entry, end))


def kinds_in(folder: Path) -> set[str]:
    """Return the kinds of all lines other than step lines, which include a user's events."""
    segments = (Segment(each, segment_path(folder, each)) for each in segment_numbers(folder))
    return {line.kind for segment in segments for line in segment.sparse()}
