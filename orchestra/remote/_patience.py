"""`Patience`: how uploads outlast an outage, and how long training waits for them."""

import threading
from collections.abc import Callable
from time import monotonic
from typing import TypeVar

from orchestra.errors import BucketError
from orchestra.support import OF_THIS_RANK, logger

T = TypeVar("T")

SECONDS = 600.0
"""Whoever waits for an upload gives up after this long without a request that got through."""
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 5.0
_SECONDS_BETWEEN_WARNINGS = 60


class GivenUp(Exception):
    """Ends a thread whose request nobody waits for any more."""


class Patience:
    def __init__(self) -> None:
        self.is_over = threading.Event()
        self.changed = threading.Condition()
        """Tell it when what someone waits for may have come."""
        self._succeeded_at = monotonic()
        self._warned_at: float | None = None
        self._cause = "The bucket does not answer."

    def until_done(self, request: Callable[[], T], *, gives_up: bool = False) -> T:
        """One that *gives_up* does so by itself, since no other thread waits for it."""
        pause, began = _FIRST_PAUSE, monotonic()
        while not self.is_over.is_set():
            try:
                result = request()
            except BucketError as error:
                if gives_up and monotonic() - began > SECONDS:
                    raise
                self._note(error)
                self.is_over.wait(pause := min(2 * pause, _LONGEST_PAUSE))
                continue
            if pause > _FIRST_PAUSE and self._warned_at is not None:
                self._warned_at = None
                logger.info("The bucket answers again.")
            return result
        raise GivenUp

    def note_progress(self) -> None:
        self._succeeded_at = monotonic()
        self.notify()

    def notify(self) -> None:
        with self.changed:
            self.changed.notify_all()

    def wait(self, is_done: Callable[[], bool], seconds: float, *, since: float = 0) -> bool:
        """Tell whether it came before there was no progress for that many *seconds*."""
        with self.changed:
            while not is_done():
                if (left := max(self._succeeded_at, since) + seconds - monotonic()) <= 0:
                    return False
                self.changed.wait(left)
        return True

    def require(self, is_done: Callable[[], bool], seconds: float | None = None) -> None:
        if not self.wait(is_done, seconds := seconds or SECONDS, since=monotonic()):
            raise BucketError(
                f"No upload has got through for {seconds:g} s. {self._cause} What is not in the "
                "bucket is still in this machine's cache. Run the same command here: one rank "
                "then sends it, and several go on from the last save that the bucket has."
            )

    def _note(self, error: BucketError) -> None:
        self._cause = str(error)
        if self._warned_at is None or monotonic() - self._warned_at > _SECONDS_BETWEEN_WARNINGS:
            self._warned_at = monotonic()
            logger.warning(
                f"{error} Trying again; until then, what is new is only on this machine.",
                extra=OF_THIS_RANK,
            )
