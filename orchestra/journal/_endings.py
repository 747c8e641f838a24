"""`endings.json`: the journal's segments, and how each ends whose attempt is over.

A segment that has lost its end looks as if its attempt had been killed there, and only this file
tells the two apart. It names nothing that is not on the disk, so it may be late but never wrong.
"""

import os
from pathlib import Path
from typing import NamedTuple

import msgspec
from xxhash import xxh32_hexdigest

from orchestra.codec import strict_json
from orchestra.disk import durable, untrusted
from orchestra.errors import JournalError
from orchestra.journal._lines import seal, unseal
from orchestra.journal._segments import (
    JOURNAL_NAME,
    SegmentNumber,
    opened,
    segment_numbers,
    segment_path,
)

ENDINGS_NAME = "endings.json"
_LAST_BYTES = 4096


class Ending(NamedTuple):
    size: int
    checksum: str
    """Of the last bytes, since a line that has lost its newline has no checksum of its own."""


Endings = dict[int, Ending | None]


def note(run_folder: Path, *, live: int | None = None) -> None:
    """Add every segment. Only the one numbered *live* may still grow."""
    endings, path = known(run_folder), run_folder / JOURNAL_NAME / ENDINGS_NAME
    with durable.writing(path), durable.scratch(path.with_name(".endings")) as aside:
        for number in segment_numbers(run_folder):
            if number == live:
                endings[number] = None
            elif endings.get(number) is None:
                endings[number] = _settled(segment_path(run_folder, number))
        durable.write(aside, seal(strict_json.encode({"segments": sorted(endings.items())})))
        durable.sync(aside)
        if path.is_dir():  # damage, which is not to stop a resume
            durable.remove_tree(path)
        durable.rename(aside, path)


def read(run_folder: Path) -> Endings:
    path = run_folder / JOURNAL_NAME / ENDINGS_NAME
    try:
        stored = unseal(untrusted.read_text(path))["segments"]
        return dict(msgspec.convert(stored, list[tuple[SegmentNumber, Ending | None]]))
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, *untrusted.MALFORMED) as error:
        raise JournalError(
            f"{path} is damaged: {getattr(error, 'strerror', error)}. Delete it, which loses "
            "only the means to tell that a segment was cut short."
        ) from error


def known(run_folder: Path) -> Endings:
    try:
        return read(run_folder)
    except JournalError:
        return {}


def ending_of(segment: Path) -> Ending:
    with opened(segment) as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(max(0, size - _LAST_BYTES))
        return Ending(size, xxh32_hexdigest(file.read(_LAST_BYTES)))


def _settled(segment: Path) -> Ending | None:
    try:
        ending = ending_of(segment)
    except JournalError:
        return None
    durable.sync(segment)  # a killed attempt's last lines may still be only in memory
    return ending
