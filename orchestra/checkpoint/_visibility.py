"""Waits for files that another machine has written, which a shared file system shows late."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from orchestra.checkpoint import _manifest
from orchestra.errors import DamagedCheckpointError

PATIENCE_SECONDS = 90.0
"""By default, NFS caches what it knows of a folder for up to 60."""
_POLL_SECONDS = 0.05


def appears(path: Path) -> bool:
    return _comes_true(path.parent, path.exists, PATIENCE_SECONDS)


def is_all_there(checkpoint: Path) -> bool:
    """Wait for a checkpoint that rank 0 has seen whole."""
    return _comes_true(checkpoint, lambda: _shows_every_file(checkpoint), PATIENCE_SECONDS)


def verify(checkpoint: Path) -> _manifest.Manifest:
    """Verify a checkpoint. If it is fresh, other ranks' files first get time to show."""
    with suppress(OSError, DamagedCheckpointError):
        if any(name.startswith("rank-") for name in _manifest.read(checkpoint).files):
            age = max(0.0, time.time() - (checkpoint / _manifest.MANIFEST_NAME).stat().st_mtime)
            _comes_true(checkpoint, lambda: _shows_every_file(checkpoint), PATIENCE_SECONDS - age)
    return _manifest.verify(checkpoint)


def _shows_every_file(checkpoint: Path) -> bool:
    with suppress(DamagedCheckpointError):
        return all((checkpoint / name).exists() for name in _manifest.read(checkpoint).files)
    return False


def _comes_true(folder: Path, condition: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() >= deadline:
            return False
        time.sleep(_POLL_SECONDS)
        for each in (folder.parent, folder):
            with suppress(OSError):
                os.listdir(each)  # this makes an NFS client ask its server again
    return True
