"""The checkpoints of a run folder. A kill at any instant leaves each whole or absent."""

import os
import secrets
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from pathlib import Path

import attrs

from orchestra.checkpoint import _manifest
from orchestra.checkpoint._manifest import Manifest
from orchestra.core import CHECKPOINT_NAME
from orchestra.disk import durable
from orchestra.errors import DamagedCheckpointError
from orchestra.support import logger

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

    def __init__(self, run_folder: Path, *, is_own: bool = True) -> None:
        """The store of a rank other than 0 is not its *own*: it shows and tidies nothing."""
        self.folder = run_folder
        self._is_own = is_own
        self.background: Future[None] | None = None
        """The latest commit that a thread was given. The lock has to outlast it."""

    def saves(self) -> list[Save]:
        """Return the saves by step, a step's `resume-` save after its checkpoint."""
        found = [
            Save(path, int(match[2]))
            for path in (self.folder.iterdir() if self._is_own else ())
            if (match := CHECKPOINT_NAME.fullmatch(path.name)) and path.is_dir()
        ]
        return sorted(found, key=lambda save: (save.step, save.is_for_resume_only))

    def draft(self, name: str, *, is_shared: bool = False) -> Path:
        """Make a folder aside for the files of a save.

        One that other machines write to has a new name each time, since they may remember the old.
        """
        aside = self.folder / f"{_WRITING}{name}{f'.{secrets.token_hex(4)}' * is_shared}"
        durable.make_folder(aside, durably=False)
        return aside

    def publish(self, aside: Path, name: str) -> None:
        """Give a sealed draft its *name*."""
        target, replaced = self.folder / name, self.folder / f"{_REPLACED}{name}"
        if target.exists():
            durable.rename(target, replaced)
        durable.rename(aside, target)
        if os.path.lexists(replaced):
            durable.remove_tree(replaced)

    @contextmanager
    def saving(self, name: str) -> Iterator[None]:
        """If the block fails, say what could not be written, and leave nothing of it."""
        try:
            with durable.writing(self.folder / name):
                yield
        except BaseException:
            with suppress(OSError):  # the next attempt tries again
                for hidden in self._hidden():
                    self._settle(*hidden)
            raise

    def in_background(self, save: Callable[[], None]) -> Future[None]:
        """Start a save. Nothing else may be written until it is done."""
        outcome: Future[None] = Future()

        def work() -> None:
            try:
                save()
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
        with durable.writing(save.path):
            durable.rename(save.path, hidden)
            durable.remove_tree(hidden)

    def recover(self) -> None:
        """Finish or undo whatever a kill interrupted."""
        for path, name in self._hidden():
            if path.name.startswith(_WRITING):
                logger.warning(f"The last attempt died while writing {name}, which is dropped.")
            self._settle(path, name)

    def _hidden(self) -> Iterator[tuple[Path, str]]:
        # The half-written one comes first, since its space may be needed for a rename.
        for prefix in (_WRITING, _DELETING, _REPLACED) if self._is_own else ():
            for path in sorted(self.folder.glob(f"{prefix}*")):
                if CHECKPOINT_NAME.fullmatch(
                    name := path.name.removeprefix(prefix).partition(".")[0]
                ):
                    yield path, name

    def _settle(self, hidden: Path, name: str) -> None:
        if hidden.name.startswith(_REPLACED) and not (self.folder / name).exists():
            durable.rename(hidden, self.folder / name)
        else:
            durable.remove_tree(hidden)
