"""Runs the user's command once, and leaves none of its processes behind."""

import os
import re
import signal
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import wait
from pathlib import Path

from orchestra.drill._orders import Orders

_BOOT = Path(__file__).absolute().with_name("_boot")
_DROPS_PYTHON_PATH = re.compile(
    r"\bpython[0-9.]*(?: -[a-zA-Z]+)*? -[a-zA-Z]*[EIS][a-zA-Z]*\b|\bPYTHONPATH=(?!\S*PYTHONPATH)\S*"
)
_SECONDS_TO_DIE = 10
_TAIL_BYTES = 16_384
_TAIL_LINES = 20


def way_around_drill(command: Sequence[str]) -> str | None:
    """Return the words, if any, by which the command would train unseen, in its real folder."""
    match = _DROPS_PYTHON_PATH.search(" ".join(command))
    return match[0] if match else None


def launch(command: Sequence[str], orders: Orders, log: Path) -> int:
    """Return the exit code, which is minus the number of a fatal signal."""
    python_path = os.pathsep.join(filter(None, [str(_BOOT), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, **orders.to_environment(), "PYTHONPATH": python_path}
    environment["PYTHONUNBUFFERED"] = "1"  # a kill would take the last lines with it
    # The command's processes inherit one end, so the other tells when they are all gone.
    ours, theirs = os.pipe()
    with open(ours, "rb") as presence:
        with open(theirs, "wb"), log.open("wb") as output:
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                env=environment,
                pass_fds=[theirs],
                start_new_session=True,
            )
        try:
            return process.wait()
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            # A large process takes a while to let go of its device and of the run's lock.
            wait([presence.fileno()], _SECONDS_TO_DIE)


def tail(log: Path) -> list[str]:
    """Return the last lines as a terminal would have left them, progress bars included."""
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - _TAIL_BYTES))
        text = file.read().decode(errors="replace")
    lines = (line.rstrip().rpartition("\r")[2] for line in text.split("\n"))
    return list(filter(None, lines))[-_TAIL_LINES:]
