"""The surviving segments of a journal as one sequence, with random access by step."""

from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from orchestra.journal._reader import JournalReader, read_segment
from orchestra.journal._segments import segment_path
from orchestra.journal._skimming import Line, Segment
from orchestra.journal._step_line import END

# Below this size, checking every line costs little. Above it, only those that are used are checked.
_CHECKED_WHOLE_BYTES = 1 << 20


class Place(NamedTuple):
    segment: int
    offset: int


class History:
    """A view of the journal as it is when this is made."""

    def __init__(
        self, run_folder: Path, *, from_snapshot: bool = False, from_step: int | None = None
    ) -> None:
        """With *from_snapshot*, start at the last segment that opens with the fold so far.

        With *from_step*, start at the one that has this step. Damage before it then does no harm.
        """
        reader = JournalReader(run_folder)
        self.folder = run_folder
        self.segments: list[Segment] = []
        for number in reader.numbers(from_snapshot=from_snapshot):
            segment, end = Segment(number, segment_path(run_folder, number)), reader.ends[number]
            if segment.stop <= _CHECKED_WHOLE_BYTES:
                deque(read_segment(segment.path, end), maxlen=0)
            if end is not None:
                segment.cut_at(end)
            else:
                segment.check_tail()
            self.segments.insert(0, segment)
            if from_step is not None:
                first = next(filter(ends_step, segment.forward()), None)
                if first and (first.step or 0) <= from_step:
                    break

    @property
    def end(self) -> Place:
        return Place(self.segments[-1].number, self.segments[-1].stop)

    def place_after(self, step: int) -> Place:
        """Return the place of the first line of a later step, or else the end."""
        for segment in self.segments:
            offset = segment.bisect(lambda line: None if line.step is None else line.step > step)
            if offset < segment.stop:
                return Place(segment.number, offset)
        return self.end

    def forward(self, start: Place | None = None) -> Iterator[Line]:
        for segment in self.segments:
            if start is None or segment.number >= start.segment:
                is_first = start is not None and segment.number == start.segment
                yield from segment.forward(start.offset if start and is_first else None)

    def backward(self, before: Place | None = None) -> Iterator[Line]:
        for segment, stop in reversed(self._up_to(before)):
            yield from segment.backward(stop)

    def sparse(self, *kinds: str, before: Place | None = None) -> Iterator[Line]:
        """Yield the lines other than step lines; with *kinds*, those whose kind starts with one."""
        for segment, stop in self._up_to(before):
            yield from segment.sparse(kinds or ("",), stop)

    def _up_to(self, before: Place | None) -> list[tuple[Segment, int]]:
        last, offset = before or self.end
        return [
            (s, offset if s.number == last else s.stop) for s in self.segments if s.number <= last
        ]


def ends_step(line: Line) -> bool:
    return line.step is not None and line.record["data"]["order"].endswith(END)
