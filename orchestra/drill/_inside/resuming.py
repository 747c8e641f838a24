"""Decides what a drilled call of `train()` resumes from."""

import os
from pathlib import Path

from orchestra.checkpoint import CheckpointStore
from orchestra.drill._inside.twins import Twins
from orchestra.lifecycle import AUTO, ResumeRequest


def in_scratch(resume: ResumeRequest, folder: Path, twins: Twins) -> ResumeRequest:
    """Return the script's request as it applies to *folder*, the twin of its output_dir.

    A drill starts from an empty folder, whatever the script has seen in the real one.
    """
    real = Path(twins.original(str(folder)))
    if resume is True and not has_saves(folder) and os.path.lexists(real):
        return AUTO
    if resume == AUTO or not isinstance(resume, str | os.PathLike):
        return resume
    checkpoint = Path(twins.if_written(os.fspath(resume)))
    return AUTO if checkpoint.resolve().parent == real else checkpoint


def would_start_over(resume: ResumeRequest, folder: Path) -> bool:
    """Tell whether the request ignores the saves that *folder* has."""
    is_own = isinstance(resume, Path) and resume.parent == folder
    return has_saves(folder) and not (resume is True or resume == AUTO or is_own)


def has_saves(folder: Path) -> bool:
    return folder.is_dir() and bool(CheckpointStore(folder).saves())
