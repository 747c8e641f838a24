"""The journal's files, one for each attempt, and how each continues the ones before it."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedReader
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any

import attrs
import msgspec

from orchestra.codec import strict_json
from orchestra.disk import untrusted
from orchestra.disk.untrusted import MALFORMED, Count, RunId
from orchestra.errors import JournalError, OrchestraError
from orchestra.journal._lines import FORMAT_VERSION, is_sealed, unseal
from orchestra.support import checks

JOURNAL_NAME = "journal"
SegmentNumber = Annotated[int, msgspec.Meta(ge=1, lt=10**9)]

_SEGMENT_NAME = re.compile(r"([0-9]{6}|[1-9][0-9]{6,8})\.jsonl")
# A power loss can turn the lines that were not yet on the disk into zeros, but hardly this many.
_MOST_ZEROS = 1 << 26


@attrs.frozen
class Span:
    """The start of a segment, up to the event numbered *end*: *size* bytes, with their checksum."""

    segment: int
    end: int
    size: int
    checksum: str


@attrs.frozen
class Bookmark:
    """A place in a journal, with the whole way there. *origin* tells one history from another."""

    origin: str
    spans: tuple[Span, ...]

    @property
    def seq(self) -> int:
        """The number of the next event."""
        return self.spans[-1].end

    def to_plain(self) -> dict[str, Any]:
        return {"origin": self.origin, "spans": [list(attrs.astuple(s)) for s in self.spans]}

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> "Bookmark":
        """Raise ValueError if it is no bookmark."""
        stored = msgspec.convert(plain, _StoredBookmark)
        _check_order([(segment, end) for segment, end, _, _ in stored.spans])
        return cls(stored.origin, tuple(Span(*span) for span in stored.spans))


class _StoredBookmark(msgspec.Struct):
    origin: RunId
    spans: Annotated[list[tuple[SegmentNumber, Count, Count, str]], msgspec.Meta(min_length=1)]


@attrs.frozen
class Header:
    """A segment's first line.

    *follows* maps each earlier segment of this history to the number of its first superseded
    event. With *snapshot*, the segment opens with the fold of all those.
    """

    run: str
    origin: str
    follows: dict[int, int]
    snapshot: bool
    seq: int
    text: bytes


class _StoredHeader(msgspec.Struct):
    run: RunId
    origin: RunId
    follows: list[tuple[SegmentNumber, Count]]
    snapshot: bool


def segment_path(run_folder: Path, number: int) -> Path:
    return run_folder / JOURNAL_NAME / f"{number:06d}.jsonl"


def segment_numbers(run_folder: Path) -> list[int]:
    journal = run_folder / JOURNAL_NAME
    names = (path.name for path in journal.iterdir()) if journal.is_dir() else ()
    return sorted(int(match[1]) for name in names if (match := _SEGMENT_NAME.fullmatch(name)))


@contextmanager
def opened(path: Path) -> Iterator[BufferedReader]:
    try:
        with untrusted.opened(path) as file:
            yield file
    except OSError as error:
        raise JournalError(
            f"Cannot read the journal segment {path}: {error.strerror}. "
            "Restore that file from a copy to read the whole history."
        ) from error


def read_header(path: Path) -> Header:
    """Whoever reads a segment's lines calls this first."""
    with opened(path) as file:
        _refuse_holes(path, file.fileno())
        line = file.readline()
    try:
        # Before the checksum, which a newer format may define in another way.
        known = (
            re.sub(rb'(?<=^{"format":)[0-9]', b"%d" % (n + 1), line) for n in range(FORMAT_VERSION)
        )
        if not any(map(is_sealed, known)):
            version = strict_json.decode(line)["format"]
            checks.refuse_newer(path, "journal format", version, FORMAT_VERSION)
        record = unseal(line)
        data, seq = msgspec.convert(record["data"], _StoredHeader), record["seq"]
        _check_order([*data.follows, (int(path.stem), msgspec.convert(seq, Count))])
        if data.follows and data.follows[-1][1] != seq:
            raise ValueError("it does not go on where the segment before it ends")
        return Header(data.run, data.origin, dict(data.follows), data.snapshot, seq, line)
    except MALFORMED as error:
        # A segment appears whole with its header, so not even a kill leaves a torn one.
        raise damaged(path, 1, "it is not this segment's header, with its checksum") from error


def _check_order(places: list[tuple[int, int]]) -> None:
    if any(one >= other or end > later for (one, end), (other, later) in pairwise(places)):
        raise ValueError("its segments are out of order")


def _refuse_holes(path: Path, descriptor: int) -> None:
    """A sparse file would read as one line of any length."""
    places = range(0, os.fstat(descriptor).st_size, _MOST_ZEROS)
    if (b"\0", b"\0") in pairwise(os.pread(descriptor, 1, place) for place in places):
        raise OSError(0, f"it has over {_MOST_ZEROS >> 20} MB of zero bytes")


@contextmanager
def interpreting(run_folder: object) -> Iterator[None]:
    """Blame the journal if its lines, each of which is well formed, make no sense together."""
    try:
        yield
    except OrchestraError:
        raise
    except MALFORMED as error:
        raise JournalError(
            f"The journal of {run_folder} has values that no run writes ({error!r:.200}). "
            "Restore it from a copy. Training can still resume from an intact checkpoint."
        ) from error


def damaged(path: Path, line: int, reason: object) -> JournalError:
    return JournalError(
        f"The journal is damaged at {path}, line {line}: {reason}. Restore that file from a copy "
        "to read the whole history. Training can still resume from an intact checkpoint."
    )
