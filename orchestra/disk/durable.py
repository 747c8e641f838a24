"""The file operations that a run's durability rests on. Each is tried again if its fault passes."""

import errno
import functools
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import xxhash

from orchestra.disk import syscalls
from orchestra.errors import RunFolderError
from orchestra.support import OF_THIS_RANK, logger

T = TypeVar("T")

_READ_BYTES = 1 << 20
_PARTS_A_WRITE = 32
_RETRY_PAUSES = (0.05, 0.25, 1.0)
# What a network file system answers while its server is busy or away. A full disk stays full.
_PASSING = {errno.EIO, errno.EAGAIN, errno.EBUSY, errno.ESTALE, errno.ETIMEDOUT}
_FULL = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG}
_UNSUPPORTED = {errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP}


def retrying(
    path: Path, work: Callable[..., T], *arguments: object, again: Callable[[], T] | None = None
) -> T:
    """Return `work(*arguments)`. After a fault that may pass, pause and repeat it, or *again*."""
    for pause in _RETRY_PAUSES:
        try:
            return work(*arguments)
        except OSError as error:
            if error.errno not in _PASSING or isinstance(error, RunFolderError):
                raise
            logger.warning(
                f"{path}: {error.strerror}. Trying again in {pause:g} s.", extra=OF_THIS_RANK
            )
        time.sleep(pause)
        if again:
            work, arguments = again, ()
    return work(*arguments)


def create(path: Path) -> int:
    return retrying(path, syscalls.create, path)


def append(path: Path, descriptor: int, data: bytes) -> None:
    """Write all of *data* to the open file. A call that fails has written nothing."""
    while data:
        data = data[retrying(path, syscalls.write, descriptor, data) :]


def write(path: Path, *parts: bytes) -> None:
    with _closing(create(path)) as descriptor:
        for start in range(0, len(parts), _PARTS_A_WRITE):
            append(path, descriptor, b"".join(parts[start : start + _PARTS_A_WRITE]))


def copy(source: Path, target: Path, size: int | None = None) -> None:
    """Copy a file, or its first *size* bytes, to the disk."""
    with _closing(create(target)) as descriptor:
        for block in _blocks(source, source.stat().st_size if size is None else size):
            append(target, descriptor, block)
    sync(target)


def sync(path: Path, size: int | None = None, expected: str | None = None) -> None:
    """Wait until a file's contents, or a folder's list of names, are on the disk.

    After a failed fsync, Linux takes the pages for written, and a second one would succeed without
    them. So a retry first writes the *size* bytes again, if they have the *expected* checksum.
    """

    def once() -> None:
        with _closing(os.open(path, os.O_RDONLY)) as descriptor:
            try:
                syscalls.fsync(descriptor)
            except OSError as error:
                if error.errno not in _UNSUPPORTED:
                    raise
                if not path.is_dir():  # many a sound file system has no fsync for folders
                    _warn_of_no_fsync(os.fstat(descriptor).st_dev)

    def again() -> None:
        if path.is_file():
            _rewrite(path, path.stat().st_size if size is None else size, expected)
        once()

    retrying(path, once, again=again)


def rename(source: Path, target: Path, *, durably: bool = True) -> None:
    """Rename atomically."""

    def again() -> None:
        if os.path.lexists(source):  # a server may have done it, and lost only its answer
            syscalls.rename(source, target)

    retrying(target, syscalls.rename, source, target, again=again)
    for folder in dict.fromkeys([target.parent, source.parent] if durably else []):
        sync(folder)


def make_folder(path: Path, *, durably: bool = True) -> None:
    """Create a folder, and those above it, unless they are there."""
    if path.is_dir():
        return
    make_folder(path.parent)
    try:
        retrying(path, syscalls.make_folder, path)
    except FileExistsError:
        if not path.is_dir():
            raise
    if durably:
        with suppress(PermissionError):  # a folder may take entries and yet be unreadable
            sync(path.parent)


def remove_tree(path: Path) -> None:
    """Remove a file, a link, or a folder with all that is in it, if it is there."""
    is_folder = path.is_dir() and not path.is_symlink()
    for entry in sorted(path.iterdir()) if is_folder else ():
        remove_tree(entry)
    remove = syscalls.remove_folder if is_folder else syscalls.remove_file
    with suppress(FileNotFoundError):
        retrying(path, remove, path)


def discard(path: Path) -> OSError | None:
    """Remove as much as can be removed at once, and return why the rest stays, if any does."""
    try:
        if path.is_dir() and not path.is_symlink():
            if errors := [error for error in map(discard, sorted(path.iterdir())) if error]:
                return errors[0]
            syscalls.remove_folder(path)
        else:
            syscalls.remove_file(path)
    except OSError as error:
        return error if os.path.lexists(path) else None
    return None


def share_like_folder(file: Path, folder: Path) -> None:
    """safetensors makes its files private, whatever the umask."""
    with suppress(OSError):  # some mounts fix every file's mode
        file.chmod(folder.stat().st_mode & 0o666)


@contextmanager
def scratch(path: Path) -> Iterator[Path]:
    """Remove whatever the block leaves at *path*. If even that fails, the next attempt will."""
    # A file that stays is written over.
    if os.path.lexists(path) and discard(path) and (path.is_symlink() or not path.is_file()):
        remove_tree(path)
    try:
        yield path
    finally:
        with suppress(OSError):
            if os.path.lexists(path):
                remove_tree(path)


def checksum(path: Path, size: int) -> str:
    """Return the XXH3-64 of the first *size* bytes of a file."""

    def once() -> str:
        digest = xxhash.xxh3_64()
        for block in _blocks(path, size):
            digest.update(block)
        return digest.hexdigest()

    return retrying(path, once)


def is_of_the_moment(error: OSError) -> bool:
    """Tell a full or failing disk from a file system that never allows an operation."""
    return error.errno in _FULL | _PASSING


def write_error(path: Path, error: Exception) -> RunFolderError:
    code = getattr(error, "errno", None)
    if code in _FULL:
        remedy = "Free some space, or lower save_total_limit, and run the same command again."
    elif code in _PASSING:
        remedy = "Check the disk or its mount, and run the same command again."
    else:
        remedy = "Free some space, fix the permissions, or choose another output_dir."
    failure = RunFolderError(
        f"Cannot write {path}: {getattr(error, 'strerror', None) or error}. Existing checkpoints "
        f"are untouched. {remedy}"
    )
    failure.errno = code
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


@functools.cache
def _warn_of_no_fsync(device: int) -> None:
    logger.warning(
        "This file system has no fsync. A kill loses nothing, but a power loss may damage the "
        "latest checkpoints. Keep several of them."
    )


def _rewrite(path: Path, size: int, expected: str | None) -> None:
    digest = xxhash.xxh3_64()
    with _closing(os.open(path, os.O_WRONLY)) as descriptor:
        for block in _blocks(path, size):
            digest.update(block)
            append(path, descriptor, block)
    if expected not in (None, digest.hexdigest()):
        raise write_error(path, OSError(errno.EIO, "the disk has lost what was written"))


def _blocks(path: Path, size: int) -> Iterator[bytes]:
    with path.open("rb", buffering=0) as file:
        while size > 0 and (block := file.read(min(size, _READ_BYTES))):
            yield block
            size -= len(block)


@contextmanager
def _closing(descriptor: int) -> Iterator[int]:
    try:
        yield descriptor
    finally:
        os.close(descriptor)
