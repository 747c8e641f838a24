"""Trackers that own a file in the run folder, and so can rebuild it from the history."""

import os
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, Protocol

from orchestra.checkpoint import previous
from orchestra.disk import durable
from orchestra.integrations._points import Row, Rows, same
from orchestra.integrations._tracker import Tracker
from orchestra.journal import survey
from orchestra.support import logger


class RowFile(Protocol):
    path: Path

    def put(self, step: int, row: Row, replaced: Row) -> bool:
        """Make *row* the last one, in place of *replaced* unless that is empty.

        Return False, with nothing written, if the file must be rebuilt to hold it.
        """


class FileTracker(Tracker):
    _file: RowFile | None
    _last_step: int
    _last_row: Row
    _left_as: tuple[int, int] | None

    @abstractmethod
    def _files_of_other_runs(self) -> dict[Path, str | None]:
        """Return the files that have to make way, each with its run's id if that is known."""

    @abstractmethod
    def _write(self, rows: Rows) -> RowFile:
        """Replace the run's file, atomically."""

    def _open(self) -> None:
        self._file, self._first_step = None, self._run.state.global_step
        # A new run that fails before its first step gives the folder back to the old one.
        if not self._files_of_other_runs():
            self._rebuild()

    def _add(self, rows: Rows) -> None:
        if self._file is None:
            if self._has_stepped():
                self._rebuild()
        elif _identity(self._file.path) != self._left_as or not self._append(self._file, rows):
            self._rebuild()

    def _end(self) -> None:
        if self._file is None:
            self._rebuild()

    def _has_stepped(self) -> bool:
        return self._run.state.global_step > self._first_step

    def _append(self, file: RowFile, rows: Rows) -> bool:
        for step, row in rows.items():
            if step < self._last_step:
                return False
            replaced = self._last_row if step == self._last_step else {}
            if all(same(value, replaced.get(tag)) for tag, value in row.items()):
                continue
            self._last_step, self._last_row = step, replaced | row
            if not file.put(step, self._last_row, replaced):
                return False
        self._left_as = _identity(file.path)
        return True

    def _rebuild(self) -> None:
        folder = self._run.folder
        if survey.run_id(folder) not in (None, self._run.id):
            raise RuntimeError(f"another run has taken over {folder}")
        folder.mkdir(parents=True, exist_ok=True)
        for path, run in self._files_of_other_runs().items():
            # Without a step, the old journal's folder may yet be moved back over ours.
            _set_aside(folder, path, run if self._has_stepped() else None)
        rows = self._run.rows()
        self._file = self._write(rows)
        self._last_step = max(rows, default=0)
        self._last_row = rows.get(self._last_step, {})
        self._left_as = _identity(self._file.path)


@contextmanager
def replacing(path: Path, scratch_name: str) -> Iterator[BinaryIO]:
    """Open a file that becomes *path* once it is whole. The next call reuses what a kill leaves."""
    scratch = path.with_name(scratch_name)
    try:
        with scratch.open("wb") as file:
            yield file
        durable.sync(scratch)
        durable.rename(scratch, path)
    finally:
        scratch.unlink(missing_ok=True)


def _identity(path: Path) -> tuple[int, int] | None:
    """Return what changes if someone else deletes, replaces or edits the file."""
    try:
        status = os.stat(path)
    except FileNotFoundError:
        return None
    return status.st_ino, status.st_size


def _set_aside(folder: Path, path: Path, run: str | None) -> None:
    """Move a file to its run's journal in `previous/`, or else to a folder of its own there."""
    homes = sorted(folder.glob("previous/[0-9]*"), reverse=True) if run else []
    targets = (home / path.relative_to(folder) for home in homes if survey.run_id(home) == run)
    if target := next((each for each in targets if not each.exists()), None):
        target.parent.mkdir(exist_ok=True)
        durable.rename(path, target)
    else:
        target = previous.set_aside(folder, [path]) / path.name
    logger.info(f"Moved {path}, which is not of this run, to {target}.")
