"""Finding files, and opening them as bytes."""

import contextlib
import glob
import gzip
import os
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from orchestra.errors import PipelineError

Files = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


def expand(files: Files) -> tuple[Path, ...]:
    """Return the files meant by a path, a glob or a list of them, as absolute paths."""
    given: Any = [files] if isinstance(files, str | os.PathLike) else files
    if isinstance(given, Iterator):  # such as Path.glob(), whose order differs between machines
        given = sorted(given, key=str)
    if not isinstance(given, Sequence) or not all(isinstance(f, str | os.PathLike) for f in given):
        raise TypeError(f"files must be a path, a glob or a list of them, but got {files!r}.")
    if not given:
        raise ValueError("files is empty. Give at least one path or glob.")
    return tuple(Path(match).absolute() for each in given for match in _matches(each))


@contextlib.contextmanager
def open_bytes(path: Path) -> Iterator[Any]:
    """Open a file, through gzip if it is compressed. A failure to read it names the file."""
    try:
        with path.open("rb") as raw:
            if raw.peek(2).startswith(b"\x1f\x8b"):
                with gzip.GzipFile(fileobj=raw) as unpacked:
                    yield unpacked
            else:
                yield raw
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise PipelineError(
            f"{path} is a gzip file that is damaged or cut short: {error}. Copy it again."
        ) from error
    except OSError as error:
        raise PipelineError(f"Cannot read {path}: {error}") from error


def _matches(given: str | os.PathLike[str]) -> list[str]:
    pattern = os.path.expanduser(given)
    if os.path.isfile(pattern):
        return [pattern]
    if os.path.isdir(pattern):
        example = os.path.join(pattern, "*")
        raise ValueError(f"{pattern} is a folder. Give a glob for its files, such as {example!r}.")
    if os.path.exists(pattern):
        raise ValueError(
            f"{pattern} is not a regular file, so it cannot be reread. Save it as one."
        )
    found = sorted(filter(os.path.isfile, glob.glob(pattern, recursive=True)))
    if not found:
        where = "" if os.path.isabs(pattern) else f" in {Path.cwd()}"
        raise ValueError(f"No file matches {pattern!r}{where}. Check the path.")
    return found
