"""What the user gave as RUN: a run, a folder of runs, or something near one."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import click

from orchestra.core import CHECKPOINT_NAME
from orchestra.errors import JournalError
from orchestra.journal import JOURNAL_NAME, is_locked, survey

PATH = click.Path(path_type=Path, readable=False)

_SEARCH_DEPTH = 3


def run_folder(path: Path) -> Path:
    """Return *path* if it is a run, and else say what it is."""
    if not survey.has_journal(path):
        raise JournalError(_what_it_is(path))
    return path


def run_around(path: Path) -> Path | None:
    """Return the nearest run that *path* lies in."""
    for parent in (*path.parents[:-1], *path.resolve().parents):
        with suppress(OSError):
            if survey.has_journal(parent) and path.resolve().is_relative_to(parent.resolve()):
                return parent
    return None


def is_stored_by(run: Path, path: Path) -> bool:
    """Tell whether a *path* in a run lies in its journal or in a checkpoint."""
    part = path.relative_to(run.resolve()).parts[0]
    return part == JOURNAL_NAME or bool(CHECKPOINT_NAME.fullmatch(part))


def runs_in(folder: Path, depth: int = _SEARCH_DEPTH) -> Iterator[Path]:
    """Yield the runs below a folder, by name. One that cannot be read is still among them."""
    children: list[Path] = []
    with suppress(OSError):
        children = sorted(each for each in folder.iterdir() if not each.name.startswith("."))
    for child in children:
        try:
            found = survey.has_journal(child)
        except OSError:
            found = True
        if found:
            yield child
        elif depth > 1:
            yield from runs_in(child, depth - 1)


def _what_it_is(path: Path) -> str:
    if not path.exists():
        return f"{path} does not exist. Give the output_dir of a run."
    is_checkpoint = CHECKPOINT_NAME.fullmatch(path.resolve().name)
    what = "a file" if not path.is_dir() else "a checkpoint" if is_checkpoint else "a folder"
    if around := run_around(path):
        return f"{path} is {what} in a run. Give the run's own folder: {around}"
    if what != "a folder":
        return f"{path} is {what}, not a run. Give the output_dir of a run."
    if is_locked(path):
        return f"{path} has no journal yet: its train() is just starting. Try again in a moment."
    if inside := next(runs_in(path), None):
        return f"{path} is a folder of runs. Give one of them, such as {inside}"
    return (
        f"{path} is not a run: it has no {JOURNAL_NAME}/ with a segment in it. "
        "Give the output_dir of a run that has started."
    )
