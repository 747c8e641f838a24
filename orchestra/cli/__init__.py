"""Internal: the `orchestra` command."""

from orchestra.cli._main import main

__all__ = ["main"]
