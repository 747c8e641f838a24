"""Internal: the append-only log of a run, its writer and its reader."""

from orchestra.journal._absent import AbsentJournal
from orchestra.journal._decoder import EventLine
from orchestra.journal._history import History, Step
from orchestra.journal._lines import fields_of
from orchestra.journal._lock import is_locked, locked
from orchestra.journal._reader import JournalReader
from orchestra.journal._segment_reader import Segment
from orchestra.journal._segments import JOURNAL_NAME, Bookmark, Span, interpreting, segment_path
from orchestra.journal._shapes import check_snapshot
from orchestra.journal._step_line import Batch, StepLine
from orchestra.journal._tails import Tails
from orchestra.journal._writer import JournalWriter, Opening

__all__ = [
    "JOURNAL_NAME",
    "AbsentJournal",
    "Batch",
    "Bookmark",
    "EventLine",
    "History",
    "JournalReader",
    "JournalWriter",
    "Opening",
    "Segment",
    "Span",
    "Step",
    "StepLine",
    "Tails",
    "check_snapshot",
    "commands",
    "fields_of",
    "file_names",
    "fork_point",
    "interpreting",
    "is_locked",
    "kills",
    "locked",
    "segment_path",
    "survey",
]
