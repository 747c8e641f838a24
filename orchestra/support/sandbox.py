"""The drill's one way into Orchestra. Outside a drill, it changes nothing."""

import os
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

_Path = TypeVar("_Path", bound=str | os.PathLike[str])

VARIABLE = "ORCHESTRA_DRILL"

is_on = VARIABLE in os.environ
"""Whether a drill has launched this process. If so, nothing may be sent to a service."""


class Sandbox:
    def to_write(self, path: _Path) -> _Path | str:
        """Return where to write the run or the model that the user wants at *path*."""
        return path

    def to_read(self, path: _Path) -> _Path | str:
        """Return where to read the run or the model that the user expects at *path*."""
        return path

    def around(self, run: Any) -> AbstractContextManager[object]:
        """Return what surrounds the whole life of a `LiveRun` that has a folder."""
        return nullcontext()


current = Sandbox()
"""In a drill, `import orchestra` replaces it."""
