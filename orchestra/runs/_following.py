"""Follows a live journal, across torn lines and new attempts."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import attrs

from orchestra.errors import JournalError
from orchestra.journal import _lock
from orchestra.journal._segments import opened, read_header, segment_numbers, segment_path
from orchestra.runs._ranges import Cursor, Entry, Selection, cursor_for, ends_of, selected


@attrs.frozen(kw_only=True)
class Superseded:
    """The last *count* events that came from *segment*, from *seq* on, have left the history."""

    segment: int
    seq: int
    count: int
    first_step: int
    last_step: int


@attrs.frozen
class Replaced:
    """The journal was set aside, and another has taken its place. That one's events follow."""


def follow(
    folder: Path, selection: Selection, pause: Callable[[], object]
) -> Iterator[Entry | Superseded | Replaced]:
    """Yield what is there and what is added, until no `train()` is live. *pause* waits for more."""
    follower: _Follower | None = None
    while True:
        # Asked first: whatever a run wrote before it ended is then read below.
        is_live = _lock.is_locked(folder)
        opening = _opening_of(folder)
        if opening and follower and opening != follower.opening:
            yield Replaced()
            follower = None
        if opening or not is_live:  # a new run has the lock before it has a journal
            follower = follower or _Follower(folder, selection, opening)
            try:
                yield from follower.news()
            except JournalError:
                if _opening_of(folder) == opening:
                    raise
                continue  # a new run moved this journal aside while it was being read
        if not is_live:
            return
        pause()


def _opening_of(folder: Path) -> bytes | None:
    """Return the journal's first line, which tells it even from another of the same run."""
    with suppress(FileNotFoundError, JournalError):
        for number in segment_numbers(folder)[:1]:
            read_header(path := segment_path(folder, number))
            with opened(path) as file:
                return file.readline()
    return None


class _Follower:
    def __init__(self, folder: Path, selection: Selection, opening: bytes | None) -> None:
        self.opening = opening
        self._folder = folder
        self._selection = selection
        self._cursors: dict[int, Cursor] = {}
        self._ends: dict[int, int | None] = {}

    def news(self) -> Iterator[Entry | Superseded]:
        before, self._ends = self._ends, ends_of(self._folder, self._selection)
        for number, old in before.items():
            if (new := self._ends.get(number, old)) != old:
                yield from self._reconsidered(number, old, new)
        for number, end in self._ends.items():
            if number not in self._cursors:
                self._cursors[number] = cursor_for(self._folder, number, self._selection)
            if end is None or end != before.get(number):  # only the newest segment grows
                yield from selected(self._cursors[number], self._selection, end)

    def _reconsidered(
        self, number: int, old: int | None, new: int | None
    ) -> Iterator[Entry | Superseded]:
        """Go over what has been read, and is on the other side of the segment's *new* end."""
        reached = self._cursors[number].seq or 0
        low = min(end for end in (old, new) if end is not None)
        if reached <= low:
            return
        again = Cursor(self._folder, number)
        again.skip_to(lambda line: line.seq >= low)
        first, last_step, count = None, 0, 0
        for entry in again.read(None, reached):
            had, has = (self._selection.has(entry, end) for end in (old, new))
            if has and not had:
                yield entry
            elif had and not has:
                first, last_step, count = first or entry, entry.step, count + 1
        if first:
            yield Superseded(
                segment=number,
                seq=first.seq,
                count=count,
                first_step=first.step,
                last_step=last_step,
            )
