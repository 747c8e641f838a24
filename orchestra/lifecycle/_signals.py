"""Puts signals off until training has saved, and then gives them their effect."""

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any

from orchestra.support import logger

TIME_LIMIT = "time limit"

_CAUGHT = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
_TIME_LIMIT_STATUS = 124  # as from timeout(1)
_CTRL_C_NOTICE = b"\norchestra: Saving after this step. Press Ctrl-C again to leave at once.\n"

_catchers: list["Signals"] = []


class Interruption(BaseException):
    """How an attempt leaves its loop in good order, before the run is finished.

    It is no Exception, so that it passes the handlers in users' code. It ends at the run's block.
    """

    def __init__(self, cause: str) -> None:
        super().__init__(cause)
        self.cause = cause


class Signals:
    def __init__(self) -> None:
        self.received: list[signal.Signals] = []
        self._displaced: dict[signal.Signals, Any] = {}

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """Note signals during the block. After one, the block's end is that of the process."""
        cause = ""  # a signal that is named here may have come to another rank
        try:
            self.catch()
            yield
        except Interruption as interruption:
            cause = interruption.cause
        except Exception as error:
            # A signal to the whole group may have ended something that the step needed.
            if not self.received:
                raise
            logger.warning(
                f"Stopping for {self.received[0].name} without a new save, because of "
                f"{type(error).__name__}: {error}"
            )
        finally:
            self._release()
            self._call_users_handlers()
        numbers = [
            *self.received,
            *([signal.Signals[cause]] if cause in signal.Signals.__members__ else []),
        ]
        if signal.SIGINT in numbers:
            raise KeyboardInterrupt from None
        if numbers:
            raise SystemExit(128 + numbers[0])
        if cause == TIME_LIMIT:
            raise SystemExit(_TIME_LIMIT_STATUS)

    def catch(self) -> None:
        """Called again, this takes over from the handlers that were installed meanwhile."""
        if threading.current_thread() is not threading.main_thread():
            return
        if self not in _catchers:
            _catchers.append(self)
        for number in _CAUGHT:
            # None stands for a handler that C code installed, which could not be put back.
            if (handler := signal.getsignal(number)) not in (signal.SIG_IGN, None, self._note):
                self._displaced[number] = handler
                signal.signal(number, self._note)

    def _release(self) -> None:
        for number, handler in self._displaced.items():
            if signal.getsignal(number) == self._note:  # or a hook has installed its own
                signal.signal(number, handler)
        if self in _catchers:
            _catchers.remove(self)

    def _note(self, number: int, frame: FrameType | None) -> None:
        # A scheduler and a launcher may each send SIGTERM, so only a second Ctrl-C means haste.
        if number not in self.received:
            self.received.append(signal.Signals(number))
            if number == signal.SIGINT:
                with suppress(OSError):
                    os.write(2, _CTRL_C_NOTICE)  # print() may be what was interrupted
        elif number == signal.SIGINT:
            raise KeyboardInterrupt

    def _call_users_handlers(self) -> None:
        """They come after the save, since many end the process. None may call the run finished."""
        for number in self.received:
            handler = self._displaced[number]
            if callable(handler) and handler is not signal.default_int_handler:
                with suppress(SystemExit):
                    handler(number, sys._getframe())


def _release_in_child() -> None:
    # A forked process would note a SIGTERM and never act on it, and whoever ends it would hang.
    for catcher in reversed(_catchers[:]):
        catcher._release()
        if signal.getsignal(signal.SIGUSR1) == signal.SIG_DFL:  # a DataLoader's worker is needed
            signal.signal(signal.SIGUSR1, lambda *_: None)


os.register_at_fork(after_in_child=_release_in_child)
