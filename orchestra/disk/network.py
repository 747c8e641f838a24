"""Waits for files that another machine has written, which a shared file system shows late."""

import os
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

PATIENCE_SECONDS = 90.0
"""By default, NFS caches what it knows of a folder for up to 60."""
_POLL_SECONDS = 0.05


def appear(paths: Sequence[Path], seconds: float | None = None) -> bool:
    """Tell whether all of one folder's *paths* show in time."""
    deadline = time.monotonic() + (PATIENCE_SECONDS if seconds is None else seconds)
    while not all(path.exists() for path in paths):
        if time.monotonic() >= deadline:
            return False
        time.sleep(_POLL_SECONDS)
        for folder in (paths[0].parent.parent, paths[0].parent):
            with suppress(OSError):
                os.listdir(folder)  # this makes an NFS client ask its server again
    return True
