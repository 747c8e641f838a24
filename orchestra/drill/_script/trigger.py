"""Kills with SIGKILL. It works from inside, since a step may be over in microseconds."""

import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache

import psutil

from orchestra.drill._orders import Activity, Kill, Orders
from orchestra.drill._records import Killed, RecordWriter, note_survivors

_SWITCH_SECONDS = 1e-5


class Trigger:
    """Fires after the kill's delay, or at the end of its activity if that comes first."""

    def __init__(self, kill: Kill | None, records: RecordWriter, die: Callable[[], None]) -> None:
        self._kill = kill
        self._records = records
        self._die = die
        self._armed: Killed | None = None
        self._firing = threading.Lock()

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
            with self._firing:
                self._records.write(self._armed)
                self._die()


def way_to_die(pids: list[int]) -> Callable[[], None]:
    """Return what kills this rank of those with the *pids*, or the launch if it is the only one."""
    above = _up_to_command()[1:]
    if len(pids) == 1:
        return end_launch

    def end_rank() -> None:
        # The launcher is to deal with the other ranks, but no wrapper is to go on to its next line.
        for wrapper in above[1:]:
            with suppress(psutil.Error):
                wrapper.suspend()
        note_survivors(Orders.from_environment(), [pid for pid in pids if pid != os.getpid()])
        if above and os.getpgid(0) == os.getpid():  # then the group is this rank and its workers
            os.killpg(0, signal.SIGKILL)
        os.kill(os.getpid(), signal.SIGKILL)

    return end_rank


def end_launch() -> None:
    """Kill the command's processes, so that no wrapper goes on to its next line."""
    # The drill gave the command a session, but torchrun gives each rank another.
    if (line := _up_to_command()) and (command := line[-1]).pid != os.getsid(0):
        others = line[:0:-1]
        with suppress(psutil.Error):
            others += command.children(recursive=True)
        for process in others:
            with suppress(psutil.Error):
                if process.pid != os.getpid():
                    process.kill()
    # A wrapper such as `timeout` starts a group within the session.
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(os.getsid(0), signal.SIGKILL)
    os.killpg(0, signal.SIGKILL)


def end_launch_if_orphaned(drill_pid: int) -> None:
    """Do what the drill could not: it was killed, or a wrapper kept this process from it."""
    try:
        for pid in (drill_pid, os.getsid(0), *(each.pid for each in _up_to_command()[-1:])):
            os.kill(pid, 0)
    except ProcessLookupError:
        end_launch()


@cache  # once the drill is gone, nothing tells where the command begins
def _up_to_command() -> list[psutil.Process]:
    """Return this process and its ancestors below the drill, or none if it is not among them."""
    line = [psutil.Process()]
    with suppress(psutil.Error):
        while parent := line[-1].parent():
            if parent.pid == Orders.from_environment().drill_pid:
                return line
            line.append(parent)
    return []


os.register_at_fork(after_in_child=_up_to_command.cache_clear)
