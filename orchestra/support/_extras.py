"""Imports of optional dependencies."""

import importlib
from typing import Any


def require(module: str, *, extra: str, needed_by: str) -> Any:
    """Return the module, or raise with the command that installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ImportError(
            f"{needed_by} needs {module.partition('.')[0]}, which is not installed. "
            f'In a clone of Orchestra, run: pip install ".[{extra}]"'
        ) from error
