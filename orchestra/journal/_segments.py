"""The journal's files, one for each attempt, and how each continues the ones before it."""

import re
from pathlib import Path
from typing import Any

import attrs

from orchestra.core import _checks, _json
from orchestra.errors import JournalError
from orchestra.journal._lines import FORMAT_VERSION, unseal

JOURNAL_NAME = "journal"
_SEGMENT_NAME = re.compile(r"([0-9]{6,})\.jsonl")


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
        return cls(plain["origin"], tuple(Span(*span) for span in plain["spans"]))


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


def segment_path(run_folder: Path, number: int) -> Path:
    return run_folder / JOURNAL_NAME / f"{number:06d}.jsonl"


def segment_numbers(run_folder: Path) -> list[int]:
    journal = run_folder / JOURNAL_NAME
    names = (path.name for path in journal.iterdir()) if journal.is_dir() else ()
    return sorted(int(match[1]) for name in names if (match := _SEGMENT_NAME.fullmatch(name)))


def read_header(path: Path) -> Header | None:
    """Return the segment's header, or None if even that line is torn."""
    try:
        with path.open("rb") as file:
            line = file.readline()
    except OSError as error:
        raise unreadable(path, error) from error
    if not line.endswith(b"\n"):
        return None
    try:
        # Before the checksum, which a newer format may define in another way.
        _checks.refuse_newer(path, "journal format", _json.decode(line)["format"], FORMAT_VERSION)
        data = unseal(line)["data"]
        return Header(data["run"], data["origin"], dict(data["follows"]), data["snapshot"])
    except (ValueError, LookupError, TypeError) as error:
        raise damaged(path, 1, "it is not a segment header with a matching checksum") from error


def damaged(path: Path, line: int, reason: object) -> JournalError:
    return JournalError(
        f"The journal is damaged at {path}, line {line}: {reason}. Restore that file from a copy "
        "to read the whole history. Training can still resume from an intact checkpoint."
    )


def unreadable(path: Path, error: OSError) -> JournalError:
    return JournalError(
        f"Cannot read the journal segment {path}: {error.strerror}. "
        "Restore that file from a copy to read the whole history."
    )
