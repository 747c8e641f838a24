"""`previous/`: where what a new run or a rewind displaces is kept."""

from collections.abc import Sequence
from pathlib import Path

from orchestra.disk import durable

_PREVIOUS = "previous"
# Things gather here first, so that a kill cannot leave half of a run set aside.
_GATHERING = ".gathering"


def set_aside(run_folder: Path, paths: Sequence[Path]) -> Path:
    """Move *paths* to a new numbered folder under `previous/`, all or none, and return it."""
    previous = run_folder / _PREVIOUS
    durable.make_folder(previous / _GATHERING)
    for path in paths:
        durable.rename(path, previous / _GATHERING / path.name)
    taken = [int(path.name) for path in previous.iterdir() if path.name.isdecimal()]
    target = previous / f"{max(taken, default=0) + 1:03d}"
    durable.rename(previous / _GATHERING, target)
    return target


def put_back(run_folder: Path, set_aside_in: Path) -> None:
    durable.rename(set_aside_in, run_folder / _PREVIOUS / _GATHERING)
    recover(run_folder)


def recover(run_folder: Path) -> None:
    """Undo a move that a kill interrupted."""
    gathering = run_folder / _PREVIOUS / _GATHERING
    if gathering.is_dir():
        for path in sorted(gathering.iterdir()):
            durable.rename(path, run_folder / path.name)
        durable.discard(gathering)  # it is empty, and may as well stay
