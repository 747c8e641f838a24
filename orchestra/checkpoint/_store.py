"""The checkpoints of a run folder. A kill at any instant leaves each whole or absent."""

import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from pathlib import Path

import attrs

from orchestra.checkpoint import _manifest
from orchestra.checkpoint._manifest import Manifest
from orchestra.core import _files
from orchestra.core._logging import logger
from orchestra.core._state import CHECKPOINT_NAME
from orchestra.errors import DamagedCheckpointError

# A folder that is on its way in or out hides behind one of these prefixes.
_WRITING = ".writing-"
_REPLACED = ".replaced-"
_DELETING = ".deleting-"


@attrs.frozen
class Save:
    """A `checkpoint-<step>` or a `resume-<step>` folder."""

    path: Path
    step: int

    @property
    def is_for_resume_only(self) -> bool:
        return self.path.name.startswith("resume-")

    def manifest(self) -> Manifest | None:
        try:
            return _manifest.read(self.path)
        except DamagedCheckpointError:
            return None


def checkpoint_name(step: int) -> str:
    return f"checkpoint-{step}"


def resume_name(step: int) -> str:
    return f"resume-{step}"


class CheckpointStore:
    """Its methods that write need the run folder's lock."""

    def __init__(self, run_folder: Path) -> None:
        self.folder = run_folder
        self.background: Future[None] | None = None
        """The latest commit that a thread was given. The lock has to outlast it."""

    def saves(self) -> list[Save]:
        """Return the saves by step, a step's `resume-` save after its checkpoint."""
        found = [
            Save(path, int(match[2]))
            for path in self.folder.iterdir()
            if (match := CHECKPOINT_NAME.fullmatch(path.name)) and path.is_dir()
        ]
        return sorted(found, key=lambda save: (save.step, save.is_for_resume_only))

    def begin(self, name: str, write: Callable[[Path], None]) -> None:
        """Have *write* put the first files into a new folder aside."""
        with self._drafting(name) as aside:
            _files.make_folder(aside, durably=False)
            write(aside)

    def commit(self, name: str, write: Callable[[Path], None]) -> None:
        """Have *write* fill and seal the folder aside, and then give that its *name*."""
        target, replaced = self.folder / name, self.folder / f"{_REPLACED}{name}"
        with self._drafting(name) as aside:
            _files.make_folder(aside, durably=False)
            write(aside)
            if target.exists():
                _files.rename(target, replaced)
            _files.rename(aside, target)
            if os.path.lexists(replaced):
                _files.remove_tree(replaced)

    def commit_in_background(self, name: str, write: Callable[[Path], None]) -> Future[None]:
        """Start a `commit`. Nothing else may be written until it is done."""
        outcome: Future[None] = Future()

        def work() -> None:
            try:
                self.commit(name, write)
            except BaseException as error:
                outcome.set_exception(error)
            else:
                outcome.set_result(None)

        # A daemon, unlike an executor's threads, so that a second Ctrl-C need not wait for it.
        threading.Thread(target=work, name="orchestra-save", daemon=True).start()
        self.background = outcome
        return outcome

    def delete(self, save: Save) -> None:
        hidden = self.folder / f"{_DELETING}{save.path.name}"
        with _files.writing(save.path):
            _files.rename(save.path, hidden)
            _files.remove_tree(hidden)

    def recover(self) -> None:
        """Finish or undo whatever a kill interrupted."""
        for path, name in self._hidden():
            if path.name.startswith(_WRITING):
                logger.warning(f"The last attempt died while writing {name}, which is dropped.")
            self._settle(path, name)

    @contextmanager
    def _drafting(self, name: str) -> Iterator[Path]:
        try:
            with _files.writing(self.folder / name):
                yield self.folder / f"{_WRITING}{name}"
        except BaseException:
            with suppress(OSError):  # the next attempt tries again
                for hidden in self._hidden():
                    self._settle(*hidden)
            raise

    def _hidden(self) -> Iterator[tuple[Path, str]]:
        # The half-written one comes first, since its space may be needed for a rename.
        for prefix in (_WRITING, _DELETING, _REPLACED):
            for path in sorted(self.folder.glob(f"{prefix}*")):
                if CHECKPOINT_NAME.fullmatch(name := path.name.removeprefix(prefix)):
                    yield path, name

    def _settle(self, hidden: Path, name: str) -> None:
        if hidden.name.startswith(_REPLACED) and not (self.folder / name).exists():
            _files.rename(hidden, self.folder / name)
        else:
            _files.remove_tree(hidden)
