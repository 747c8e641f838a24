"""`previous/`: where what a new run or a rewind displaces is kept."""

from collections.abc import Sequence
from pathlib import Path

from orchestra.core import _files

_PREVIOUS = "previous"
# Things gather here first, so that a kill cannot leave half of a run set aside.
_GATHERING = ".gathering"


def set_aside(run_folder: Path, paths: Sequence[Path]) -> Path:
    """Move *paths* to a new numbered folder under `previous/`, all or none, and return it."""
    previous = run_folder / _PREVIOUS
    _files.make_folder(previous / _GATHERING)
    for path in paths:
        _files.rename(path, previous / _GATHERING / path.name)
    taken = [int(path.name) for path in previous.iterdir() if path.name.isdecimal()]
    target = previous / f"{max(taken, default=0) + 1:03d}"
    _files.rename(previous / _GATHERING, target)
    return target


def put_back(run_folder: Path, set_aside_in: Path) -> None:
    _files.rename(set_aside_in, run_folder / _PREVIOUS / _GATHERING)
    recover(run_folder)


def recover(run_folder: Path) -> None:
    """Undo a move that a kill interrupted."""
    gathering = run_folder / _PREVIOUS / _GATHERING
    if gathering.is_dir():
        for path in sorted(gathering.iterdir()):
            _files.rename(path, run_folder / path.name)
        _files.remove_tree(gathering)
