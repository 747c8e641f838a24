"""Checks every line of a journal, and every byte of the checkpoints beside it."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from orchestra import events
from orchestra.checkpoint import _contents, _manifest
from orchestra.checkpoint._store import CheckpointStore, Save
from orchestra.errors import DamagedCheckpointError, JournalError
from orchestra.journal import _names, _survey
from orchestra.journal._reader import JournalReader, read_segment
from orchestra.journal._segments import Bookmark, segment_numbers, segment_path


def problems_of(folder: Path) -> list[str]:
    """One damaged part does not keep the others from being checked."""
    if not segment_numbers(folder):
        JournalReader(folder)  # raises, with the remedy
    operational: list[events.Event] = []
    found = list(_journal_problems(folder, operational))
    for save in CheckpointStore(folder).saves():
        # A journal that is damaged is named once, and not again for each checkpoint.
        if problem := _save_problem(save, checks_journal=not found):
            found.append(problem)
    return list(dict.fromkeys([*found, *_missing(folder, operational)]))


def _journal_problems(folder: Path, operational: list[events.Event]) -> Iterator[str]:
    ends: dict[int, int | None] = {}
    with suppress(JournalError):  # its damaged header is found again below
        ends = JournalReader(folder).ends
    for number in sorted({*segment_numbers(folder), *ends}):
        path, reached = segment_path(folder, number), -1
        try:
            for reached, event in read_segment(path):  # noqa: B007
                if event.operational:
                    operational.append(event)
            if (end := ends.get(number)) is not None and reached + 1 < end:
                yield f"{path} ends before event {end - 1}, from which a later attempt went on."
        except JournalError as error:
            yield str(error)


def _save_problem(save: Save, *, checks_journal: bool) -> str | None:
    folder = save.path.parent
    try:
        manifest = _manifest.verify(save.path)
        bookmark = Bookmark.from_plain(_contents.read_record(save.path)["journal"])
    except (DamagedCheckpointError, OSError) as error:
        return str(error) if save.path.exists() else None  # a live run may have rotated it out
    if not checks_journal:
        return None
    if manifest.run != _survey.run_id(folder):
        return f"{save.path} is a checkpoint of another run than this journal's."
    if _survey.holds_origin_of(folder, bookmark) and (
        damage := _survey.damage_before(folder, bookmark)
    ):
        return f"The journal does not lead to {save.path.name}. {damage}"
    return None


def _missing(folder: Path, operational: list[events.Event]) -> Iterator[str]:
    committed: set[str] = set()
    checksums: set[str] = set()
    for event in operational:
        match event:
            case events.Forked():
                committed.clear()
            case events.CheckpointCommitted():
                committed.add(event.name)
            case events.CheckpointDeleted():
                committed.discard(event.name)
            case events.SourcesDescribed():
                checksums.update(each["names"] for each in event.sources if each["names"])
    set_aside = {path.name for path in folder.glob("previous/*/*")}
    # A live run, or a kill, can come between a deletion and its event.
    is_settled = bool(operational) and isinstance(operational[-1], events.AttemptEnded)
    newest = max(committed, key=lambda name: int(name.rpartition("-")[2]), default=None)
    for name in sorted(committed - set_aside):
        if not (folder / name).exists() and (is_settled or name == newest):
            yield f"{folder / name} is missing. It was saved, and Orchestra did not delete it."
    for checksum in sorted(checksums):
        try:
            _names.load(folder, checksum)
        except JournalError as error:
            yield str(error)
