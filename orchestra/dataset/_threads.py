"""The engine's threads. They are daemons, so that a hung row cannot block the exit.

But Python kills a daemon that comes back from native code while the interpreter shuts down, and
under C++, such as OpenCV's or torch's, that aborts the process. So they are ended before then.
"""

import atexit
import ctypes
import threading
import time
from collections.abc import Callable

_SECONDS_TO_FINISH = 0.5
_SECONDS_TO_UNWIND = 1.5
_POLL_SECONDS = 0.05


class EngineThread(threading.Thread):
    """*ask_to_end* makes *target* return soon, and may be called more than once."""

    def __init__(
        self, name: str, target: Callable[[], None], ask_to_end: Callable[[], None]
    ) -> None:
        super().__init__(target=target, name=f"orchestra-{name}", daemon=True)
        self.ask_to_end: Callable[[], None] | None = ask_to_end

    def run(self) -> None:
        try:
            super().run()
        finally:
            self.ask_to_end = None  # it would keep the pipeline alive


@atexit.register
def _end_all() -> None:
    for thread in _left_after(_SECONDS_TO_FINISH):
        # A long row ends as soon as its current native call returns.
        ctypes.pythonapi.PyThreadState_SetAsyncExc(
            ctypes.c_ulong(thread.ident or 0), ctypes.py_object(SystemExit)
        )
    _left_after(_SECONDS_TO_UNWIND)


def _left_after(seconds: float) -> list[EngineThread]:
    """Wait for the threads, and for any that those start meanwhile."""
    deadline = time.monotonic() + seconds
    while (threads := _running()) and time.monotonic() < deadline:
        for ask_to_end in [thread.ask_to_end for thread in threads]:
            if ask_to_end:
                ask_to_end()
        threads[0].join(_POLL_SECONDS)
    return threads


def _running() -> list[EngineThread]:
    return [t for t in threading.enumerate() if isinstance(t, EngineThread) and t.is_alive()]
