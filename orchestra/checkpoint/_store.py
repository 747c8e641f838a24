"""The checkpoints of a run folder. A kill at any instant leaves each whole or absent."""

import shutil
from collections.abc import Callable
from pathlib import Path

import attrs
from safetensors import SafetensorError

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

    def saves(self) -> list[Save]:
        """Return the saves by step, a step's `resume-` save after its checkpoint."""
        found = [
            Save(path, int(match[2]))
            for path in self.folder.iterdir()
            if (match := CHECKPOINT_NAME.fullmatch(path.name)) and path.is_dir()
        ]
        return sorted(found, key=lambda save: (save.step, save.is_for_resume_only))

    def commit(self, name: str, write: Callable[[Path], None]) -> None:
        """Have *write* fill and seal a folder aside, and then give that its *name*."""
        target, aside = self.folder / name, self.folder / f"{_WRITING}{name}"
        try:
            aside.mkdir()
            write(aside)
            replaced = self.folder / f"{_REPLACED}{name}"
            if target.exists():
                _files.rename(target, replaced)
            _files.rename(aside, target)
            if replaced.exists():
                _files.remove_tree(replaced)
        except (OSError, SafetensorError) as error:
            raise _files.write_error(target, error) from error
        finally:
            shutil.rmtree(aside, ignore_errors=True)

    def delete(self, save: Save) -> None:
        hidden = self.folder / f"{_DELETING}{save.path.name}"
        with _files.writing(save.path):
            _files.rename(save.path, hidden)
            _files.remove_tree(hidden)

    def recover(self) -> None:
        """Finish or undo whatever a kill interrupted."""
        for path in sorted(self.folder.glob(".*-*")):
            prefix, _, name = path.name.partition("-")
            if f"{prefix}-" not in (_WRITING, _REPLACED, _DELETING):
                continue
            if not CHECKPOINT_NAME.fullmatch(name):
                continue
            if path.name.startswith(_WRITING):
                logger.warning(f"The last attempt died while writing {name}, which is dropped.")
            if path.name.startswith(_REPLACED) and not (self.folder / name).exists():
                _files.rename(path, self.folder / name)
            else:
                _files.remove_tree(path)
