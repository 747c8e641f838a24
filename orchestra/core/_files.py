"""The file operations that a run's durability rests on, in one place."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import xxhash

from orchestra.errors import RunFolderError

_READ_BYTES = 1 << 20


def write_all(descriptor: int, data: bytes) -> None:
    written = os.write(descriptor, data)
    while written < len(data):
        written += os.write(descriptor, data[written:])


def sync(path: Path) -> None:
    """Wait until a file's contents, or a folder's list of names, are on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def rename(source: Path, target: Path) -> None:
    """Rename atomically and durably."""
    os.rename(source, target)
    for folder in {source.parent, target.parent}:
        sync(folder)


def remove_tree(path: Path) -> None:
    if path.is_symlink():
        path.unlink()
    else:
        shutil.rmtree(path)


def checksum(path: Path, size: int) -> str:
    """Return the XXH3-64 of the first *size* bytes of a file."""
    digest = xxhash.xxh3_64()
    with path.open("rb", buffering=0) as file:
        while size > 0 and (block := file.read(min(size, _READ_BYTES))):
            digest.update(block)
            size -= len(block)
    return digest.hexdigest()


def write_error(path: Path, error: Exception) -> RunFolderError:
    failure = RunFolderError(
        f"Cannot write {path}: {getattr(error, 'strerror', None) or error}. Existing checkpoints "
        "are untouched. Free some space, fix the permissions, or choose another output_dir."
    )
    failure.errno = getattr(error, "errno", None)
    return failure


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Report the block's I/O errors with *path* and the remedy."""
    try:
        yield
    except RunFolderError:
        raise
    except OSError as error:
        raise write_error(path, error) from error
