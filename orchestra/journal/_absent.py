"""The journal of a rank other than 0, which keeps none."""

from typing import Any

from orchestra.journal._segments import Bookmark, Span
from orchestra.journal._writer import JournalWriter


class AbsentJournal(JournalWriter):
    attempt = 0

    def __init__(self) -> None:
        self._muted = False

    def record(self, event: Any) -> None:
        pass

    def bookmark(self) -> Bookmark:
        return Bookmark("", (Span(0, 0, 0, ""),))

    def sync(self, bookmark: Bookmark | None = None) -> None:
        pass

    def note_endings(self, *, is_live: bool) -> None:
        pass

    def close(self) -> None:
        pass
