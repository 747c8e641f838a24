"""One live writer for each run folder. The kernel frees the lock of a process that dies."""

import errno
import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from orchestra.disk import durable, untrusted
from orchestra.errors import RunLockedError
from orchestra.support import logger

_LOCK_NAME = ".lock"
_HELD: dict[int | None, str] = {
    errno.EWOULDBLOCK: "is locked:",
    errno.EACCES: "cannot be locked (Permission denied), which on an SMB share means that",
}

_TRIES = 10
_RETRY_SECONDS = 0.02
_held: set[int] = set()


@contextmanager
def locked(run_folder: Path) -> Iterator[None]:
    """Create the folder if need be, and hold its lock."""
    with durable.writing(run_folder):
        durable.make_folder(run_folder)
        descriptor = os.open(run_folder / _LOCK_NAME, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
    _held.add(descriptor)
    try:
        _acquire(descriptor, run_folder)
        yield
    finally:
        if descriptor in _held:
            _held.remove(descriptor)
            os.close(descriptor)


def is_locked(run_folder: Path) -> bool:
    """Tell whether a `train()` is live in the folder. It writes nothing."""
    try:
        with untrusted.opened(run_folder / _LOCK_NAME) as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError:
        return False
    return False


def _acquire(descriptor: int, run_folder: Path) -> None:
    try:
        for _ in range(_TRIES - 1):  # a reader that asks `is_locked` holds it for an instant
            with suppress(OSError):
                return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            time.sleep(_RETRY_SECONDS)
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if cause := _HELD.get(error.errno):
            raise RunLockedError(
                f"{run_folder} {cause} another train() is writing to it right now. "
                "Wait for that run or stop it, or choose another output_dir."
            ) from None
        logger.warning(
            f"{run_folder} cannot be locked ({error.strerror}). Where a file system has no locks, "
            "nothing prevents a second run from writing there. Make sure that only one does."
        )


def _forget_in_child() -> None:
    # A forked worker shares its parent's lock, and would keep it after the parent's death.
    while _held:
        os.close(_held.pop())


os.register_at_fork(after_in_child=_forget_in_child)
