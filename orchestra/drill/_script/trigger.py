"""Ends a launch with SIGKILL. It works from inside, since a step may be over in microseconds."""

import os
import signal
import sys
import threading
from contextlib import suppress

from orchestra.drill._orders import Activity, Kill
from orchestra.drill._records import Killed, RecordWriter

_SWITCH_SECONDS = 1e-5


class Trigger:
    """Fires after the kill's delay, or at the end of its activity if that comes first."""

    def __init__(self, kill: Kill | None, records: RecordWriter) -> None:
        self._kill = kill
        self._records = records
        self._armed: Killed | None = None

    def enter(self, step: int, activity: Activity) -> None:
        self.leave()
        if (kill := self._kill) is None:
            return
        here, planned = (self._records.call, step), (kill.call, kill.step)
        # A run that has gone astray may pass the planned place by.
        if here > planned or (here == planned and activity == kill.activity):
            self._armed = Killed(step, activity)
            # Or the timer would wait for the interpreter's lock for longer than a step takes.
            sys.setswitchinterval(_SWITCH_SECONDS)
            threading.Timer(kill.delay, self.leave).start()

    def leave(self) -> None:
        if self._armed:
            self._records.write(self._armed)
            end_launch()


def end_launch() -> None:
    """Kill the command's processes, so that no wrapper goes on to its next line."""
    # The drill gave the command a session. A wrapper such as `timeout` starts a group within it.
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(os.getsid(0), signal.SIGKILL)
    os.killpg(0, signal.SIGKILL)


def end_launch_if_orphaned(drill_pid: int) -> None:
    """Do what the drill could not: it was killed, or a wrapper kept this process from it."""
    try:
        for pid in (drill_pid, os.getsid(0)):
            os.kill(pid, 0)
    except ProcessLookupError:
        end_launch()
