"""The JSON file in which autotune keeps its results, for any number of pipelines."""

import json
import os
from pathlib import Path
from typing import Any

from orchestra.support import checks

_FORMAT = "orchestra_autotune"
_VERSION = 1

Pipelines = dict[str, dict[str, Any]]


def read(path: Path) -> Pipelines:
    """Raise ValueError for any other file, which is then never written over."""
    try:
        text = path.read_bytes()
    except FileNotFoundError:
        return {}
    try:
        contents: Any = json.loads(text) if text else {_FORMAT: _VERSION, "pipelines": {}}
        checks.refuse_newer(path, "autotune format", contents[_FORMAT], _VERSION)
        for pipeline in contents["pipelines"].values():
            checks.number("cores", pipeline["cores"], 1e-3, 1e6)
            for settings in pipeline["stages"].values():
                for name, value in settings.items():
                    checks.whole(name, value, 0 if name == "workers" else 1, 1 << 20)
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        raise ValueError(
            f"{path} does not hold autotune's results ({type(error).__name__}: {error}). "
            "Delete it, or give ds.config.set_autotune_file() another path."
        ) from error
    pipelines: Pipelines = contents["pipelines"]
    return pipelines


def write(path: Path, pipelines: Pipelines) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    aside = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        aside.write_text(json.dumps({_FORMAT: _VERSION, "pipelines": pipelines}, indent=2) + "\n")
        aside.replace(path)
    finally:
        aside.unlink(missing_ok=True)
