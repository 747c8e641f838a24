"""What an attempt records so that readers can tell where its results came from."""

import functools
import os
import platform
import subprocess
import sys
from pathlib import Path
from typing import Any

from orchestra import events
from orchestra._version import __version__
from orchestra.journal import file_names
from orchestra.training._batches import Feed

_LIBRARIES = ("numpy", "torch", "jax", "transformers", "peft")
_GIT_SECONDS = 5


def environment() -> dict[str, Any]:
    """Return the versions on which an exact resume depends, the script's own included."""
    loaded = {name: sys.modules.get(name) for name in _LIBRARIES}
    versions = {name: str(module.__version__) for name, module in loaded.items() if module}
    python = {"python": platform.python_version(), "machine": platform.machine()}
    script = getattr(sys.modules.get("__main__"), "__file__", None)
    commit = _commit(Path(script).resolve().parent if script else Path.cwd())
    return {"orchestra": __version__, **versions, **python, "git_commit": commit}


def sources_of(feed: Feed, run_folder: Path) -> events.SourcesDescribed:
    described = []
    for order in feed.executor.sources:
        unit = "batch" if feed.batches._are_ready_made else "row"
        naming: dict[str, Any] = {"unit": unit, "names": None, "rows_are_files": False}
        if files := order.files:
            names = file_names.store(run_folder, files.listed())
            naming = {"unit": files.unit or unit, "names": names, "rows_are_files": not files.unit}
        described.append({**order.describe(), **naming})
    return events.SourcesDescribed(sources=described)


@functools.cache
def _commit(folder: Path) -> str | None:
    """Return its hash, with `-dirty` after it if tracked files differ from it."""
    try:
        described = subprocess.run(
            ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"],
            cwd=folder,
            env={**os.environ, "GIT_OPTIONAL_LOCKS": "0"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_GIT_SECONDS,
            check=True,
        )
    except (OSError, subprocess.SubprocessError):
        return None
    return described.stdout.decode(errors="replace").strip()
