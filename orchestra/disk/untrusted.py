"""Reads the files of a run folder, any of which may be damaged, or no file at all."""

import errno
import os
import stat
from io import BufferedReader
from pathlib import Path
from typing import Annotated

from msgspec import Meta

Count = Annotated[int, Meta(ge=0, lt=1 << 62)]
RunId = Annotated[str, Meta(pattern=r"\A[0-9A-Za-z_-]{1,64}\Z")]
"""Trackers name files by it."""

MALFORMED = (
    *(ValueError, TypeError, LookupError, AttributeError),
    *(ArithmeticError, RecursionError),
)
"""What code raises on data of another shape than it expects."""

_READ_BYTES = 1 << 20


def regular_size(path: Path) -> int:
    """Raise OSError for a pipe or a device, which may never end, and a link, which may lead out."""
    status = path.lstat()
    if stat.S_ISLNK(status.st_mode):
        raise OSError(errno.ELOOP, "it is a symbolic link, and has to be the file itself", path)
    if not stat.S_ISREG(status.st_mode):
        raise OSError(errno.EINVAL, "it is not a regular file", path)
    return status.st_size


def opened(path: Path) -> BufferedReader:
    regular_size(path)
    return path.open("rb")


def read_text(path: Path) -> bytes:
    """Return a JSON file's bytes. A sparse one of any size costs no more than its first hole."""
    blocks = []
    with opened(path) as file:
        while block := file.read(min(_READ_BYTES, os.fstat(file.fileno()).st_size)):
            if b"\0" in block:
                raise OSError(errno.EILSEQ, "it has zero bytes, which no JSON has", path)
            blocks.append(block)
    return b"".join(blocks)
