"""The checkpoints of a run folder. A kill at any instant leaves each whole or absent."""

import os
import secrets
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from pathlib import Path

from orchestra.checkpoint._checkpoint import Checkpoint
from orchestra.core import CHECKPOINT_NAME, saves_in
from orchestra.disk import durable
from orchestra.support import logger

# A folder that is on its way in or out hides behind one of these prefixes.
_WRITING = ".writing-"
_REPLACED = ".replaced-"
_DELETING = ".deleting-"


class CheckpointStore:
    """Its methods that write need the run folder's lock."""

    def __init__(self, run_folder: Path, *, is_own: bool = True) -> None:
        """The store of a rank other than 0 is not its *own*: it shows and tidies nothing."""
        self.folder = run_folder
        self._is_own = is_own
        self.background: Future[None] | None = None
        """The latest commit that a thread was given. The lock has to outlast it."""

    def saves(self) -> list[Checkpoint]:
        return list(map(Checkpoint, saves_in(self.folder))) if self._is_own else []

    def checkpoints(self) -> list[Checkpoint]:
        return [save for save in self.saves() if not save.is_for_resume_only]

    def resume_saves(self) -> list[Checkpoint]:
        return [save for save in self.saves() if save.is_for_resume_only]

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

    def copy_in(self, checkpoint: Path, name: str) -> None:
        with self.saving(name):
            aside = self.draft(name)
            for file in sorted(filter(Path.is_file, checkpoint.iterdir())):
                if not file.is_symlink():
                    durable.copy(file, aside / file.name)
            durable.sync(aside)
            self.publish(aside, name)

    def delete(self, save: Checkpoint) -> None:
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
