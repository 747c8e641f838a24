"""Questions about the journal in a folder, to which damage never stops an answer."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from orchestra import events
from orchestra.disk import durable
from orchestra.errors import JournalError
from orchestra.journal import _endings
from orchestra.journal._reader import JournalReader
from orchestra.journal._segment_reader import Segment
from orchestra.journal._segments import Bookmark, read_header, segment_numbers, segment_path

_QUICKLY_READ_BYTES = 1 << 24


def has_journal(run_folder: Path) -> bool:
    return bool(segment_numbers(run_folder))


def first_line(run_folder: Path) -> bytes | None:
    """Return the journal's first line, which tells it even from another of the same run."""
    with suppress(FileNotFoundError, JournalError):
        for number in segment_numbers(run_folder)[:1]:
            return read_header(segment_path(run_folder, number)).text
    return None


def run_id(run_folder: Path) -> str | None:
    for number in reversed(segment_numbers(run_folder)):
        with suppress(JournalError):
            return read_header(segment_path(run_folder, number)).run
    return None


def operational_events(run_folder: Path) -> Iterator[events.Event]:
    for number in segment_numbers(run_folder):
        with suppress(JournalError):
            yield from (each for each in Segment(run_folder, number).events() if each.operational)


def holds_origin_of(run_folder: Path, bookmark: Bookmark) -> bool:
    """Tell whether the bookmark's history starts in this journal."""
    first = segment_path(run_folder, bookmark.spans[0].segment)
    try:
        return read_header(first).origin == bookmark.origin
    except JournalError:
        return os.path.lexists(first)


def lost_end(run_folder: Path) -> str | None:
    """Say so if the newest segment is gone, or does not end as its attempt left it."""
    if endings := _endings.known(run_folder):
        try:
            Segment(run_folder, newest := max(endings)).check_ending(endings[newest])
        except JournalError as error:
            return str(error)
    return None


def damage_before(run_folder: Path, bookmark: Bookmark, *, is_quick: bool = False) -> str | None:
    """Say what is wrong with the journal up to the bookmark, if anything is.

    A check that *is_quick* reads only the ends of the segments that make the journal long.
    """
    behind = sum(span.size for span in bookmark.spans)
    for span in bookmark.spans:
        path = segment_path(run_folder, span.segment)
        is_far, behind = is_quick and behind > _QUICKLY_READ_BYTES, behind - span.size
        with suppress(OSError, JournalError):
            segment = Segment(run_folder, span.segment)  # refuses a pipe, on which reads would wait
            if is_far and segment.has_boundary(span.size, span.end):
                continue
            if durable.checksum(path, span.size) == span.checksum:
                continue
        try:
            Segment(run_folder, span.segment).check_lines(span.end)
        except JournalError as error:
            return str(error)
        return f"{path} is not the journal segment that the checkpoint was saved with."
    return None


def problems(run_folder: Path, operational: list[events.Event]) -> Iterator[str]:
    """Check every line, and say what is wrong. Add the events that are *operational* to those."""
    ends: dict[int, int | None] = {}
    endings: _endings.Endings = {}
    try:
        endings = _endings.read(run_folder)
    except JournalError as error:
        yield str(error)
    try:
        ends = (reader := JournalReader(run_folder)).ends
        reader.check()
    except JournalError as error:
        yield str(error)
    for number in sorted({*endings, *segment_numbers(run_folder), *ends}):
        try:
            segment, reached = Segment(run_folder, number), 0
            for line, found in segment.read():
                operational.extend(event for event in found if event.operational)
                reached = line.seq + len(found)
            if reached < (end := ends.get(number) or 0):
                path = segment.path
                yield f"{path} ends before event {end - 1}, from which a later attempt went on."
            else:
                segment.check_ending(endings.get(number))
        except JournalError as error:
            yield str(error)


def is_on_history(run_folder: Path, bookmark: Bookmark) -> bool:
    """Tell whether the bookmark lies on this journal's history, and not on an abandoned tail."""
    try:
        ends = JournalReader(run_folder).ends
    except JournalError:
        return False
    survives = all(
        (end := ends.get(span.segment, 0)) is None or span.end <= end for span in bookmark.spans
    )
    return survives and damage_before(run_folder, bookmark) is None
