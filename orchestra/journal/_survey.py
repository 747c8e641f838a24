"""What a starting attempt asks of the journal in its folder. Damage never stops an answer."""

import os
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from orchestra import events
from orchestra.disk import durable
from orchestra.errors import JournalError
from orchestra.journal import _endings
from orchestra.journal._reader import JournalReader, check_ending, read_segment
from orchestra.journal._segments import Bookmark, read_header, segment_numbers, segment_path


def run_id(run_folder: Path) -> str | None:
    for number in reversed(segment_numbers(run_folder)):
        with suppress(JournalError):
            return read_header(segment_path(run_folder, number)).run
    return None


def operational_events(run_folder: Path) -> Iterator[events.Event]:
    for number in segment_numbers(run_folder):
        with suppress(JournalError):
            numbered = read_segment(segment_path(run_folder, number))
            yield from (event for _, event in numbered if event.operational)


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
        path = segment_path(run_folder, newest := max(endings))
        try:
            read_header(path)
            check_ending(path, endings[newest])
        except JournalError as error:
            return str(error)
    return None


def damage_before(run_folder: Path, bookmark: Bookmark) -> str | None:
    """Say what is wrong with the journal up to the bookmark, if anything is."""
    for span in bookmark.spans:
        path = segment_path(run_folder, span.segment)
        with suppress(OSError, JournalError):
            read_header(path)  # refuses a pipe, on which the checksum would wait
            if durable.checksum(path, span.size) == span.checksum:
                continue
        try:
            deque(read_segment(path, span.end), maxlen=0)
        except JournalError as error:
            return str(error)
        return f"{path} is not the journal segment that the checkpoint was saved with."
    return None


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
