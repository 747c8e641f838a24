"""`Trash`: deletes folders, and bears with a file system that will not let go of one."""

import itertools
import os
from concurrent.futures import Future
from pathlib import Path

from orchestra.checkpoint._threads import started
from orchestra.disk import durable
from orchestra.support import logger

DELETING = ".deleting-"


class Trash:
    """What cannot be deleted costs only space, so it gets one warning, and later another try.

    NFS, for one, keeps a folder for as long as any process has a file of it open.
    """

    def __init__(self, run_folder: Path) -> None:
        self._folder = run_folder
        self._hidden: list[Path] = []
        self._named: set[Path] = set()
        self._emptying: Future[None] | None = None

    def hide(self, path: Path, name: str) -> bool:
        """Take a save out of sight at one stroke, and tell whether that could be done."""
        hidden = self.unused(self._folder / f"{DELETING}{name}")
        try:
            durable.rename(path, hidden, durably=False)
        except OSError as error:
            self._warn(path, error)
            return False
        self.add(hidden)
        return True

    def add(self, hidden: Path) -> None:
        """Take a folder that no attempt would resume from."""
        self.wait()
        if hidden not in self._hidden:
            self._hidden.append(hidden)

    def empty(self, *, in_background: bool = False) -> None:
        self.wait()
        if self._hidden and in_background:
            self._emptying = started(self._remove_all, "orchestra-delete")
        elif self._hidden:
            self._remove_all()

    def wait(self) -> None:
        if self._emptying:
            self._emptying.result()

    def unused(self, path: Path) -> Path:
        """Return *path*, with a number after it if something of that name is left over."""
        numbered = (path.with_name(f"{path.name}.{number}") for number in itertools.count(1))
        names = itertools.chain([path], numbered)
        return next(each for each in names if not (each in self._hidden or os.path.lexists(each)))

    def _remove_all(self) -> None:
        self._hidden = [path for path in self._hidden if not self._remove(path)]

    def _remove(self, path: Path) -> bool:
        try:
            if path.name.startswith(DELETING):
                durable.sync(self._folder)  # or a power loss could bring back half of a save
            if error := durable.discard(path):
                raise error
        except OSError as error:
            self._warn(path, error)
            return False
        return True

    def _warn(self, path: Path, error: OSError) -> None:
        if path not in self._named:
            self._named.add(path)
            logger.warning(
                f"Cannot delete {path} ({error.strerror}), perhaps because a program has one of "
                "its files open. Training goes on, and tries again after later saves."
            )
