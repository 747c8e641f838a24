"""Runs the user's command once, and leaves none of its processes behind."""

import os
import re
import signal
import subprocess
import time
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from multiprocessing.connection import wait
from pathlib import Path

import psutil

from orchestra.drill._orders import Orders
from orchestra.drill._records import refusal, survivors

_STDERR = 2
_SECONDS_TO_DIE = 10
_SECONDS_TO_REACT = 10
_POLL_SECONDS = 0.05
_TAIL_BYTES = 65_536
_TAIL_LINES = 20
_TORCHRUNS_REPORT = re.compile(r"^[WE]\d{4} .*elastic/multiprocessing/api\.py", re.MULTILINE)
_LEFT_WAITING = re.compile(r"RankError: Rank (\d+) has lost the others")
_PROCESSES = re.compile(r"--nproc(?:[-_]per[-_]node)?(=.*)?")


def launch(command: Sequence[str], orders: Orders, log: Path | None) -> int:
    """Return the exit code, which is minus the number of a fatal signal.

    Without a *log*, the command reads our stdin, writes to our stderr, and gets each Ctrl-C.
    """
    environment = {**os.environ, **orders.to_environment()}
    environment["PYTHONUNBUFFERED"] = "1"  # a kill would take the last lines with it
    if orders.ranks:
        environment["PET_NPROC_PER_NODE"] = str(orders.ranks)  # torchrun's default for the option
        command = _with_ranks(command, orders.ranks)
    # The command's processes inherit one end, so the other tells when they are all gone.
    ours, theirs = os.pipe()
    with open(ours, "rb") as presence:
        with open(theirs, "wb"), log.open("wb") if log else nullcontext(_STDERR) as output:
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL if log else None,
                stdout=output,
                stderr=subprocess.STDOUT,
                env=environment,
                pass_fds=[theirs],
                start_new_session=True,
            )
        others: list[psutil.Process] = []
        try:
            while not log and process.returncode is None:
                try:
                    process.wait()
                except KeyboardInterrupt:
                    os.killpg(process.pid, signal.SIGINT)
            while process.returncode is None and not (survivors(orders) or refusal(orders)):
                with suppress(subprocess.TimeoutExpired):
                    process.wait(_POLL_SECONDS)
            # What the other ranks do once one is dead, such as a last save, is part of the test.
            _wait_for(others := _processes(survivors(orders)), _SECONDS_TO_REACT)
        finally:
            ended = _end(others + _processes([process.pid] * (process.returncode is None)))
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            # A large process takes a while to let go of its device and of the run's lock.
            wait([presence.fileno()], _SECONDS_TO_DIE)
            _wait_for(ended, _SECONDS_TO_DIE)
    return process.returncode


def _with_ranks(command: Sequence[str], ranks: int) -> list[str]:
    for index, word in enumerate(command):
        if option := _PROCESSES.fullmatch(word):
            rest = command[index + (1 if option[1] else 2) :]
            return [*command[:index], f"{word.partition('=')[0]}={ranks}", *rest]
    return list(command)


def _processes(pids: list[int]) -> list[psutil.Process]:
    found = []
    for pid in pids:
        with suppress(psutil.Error):
            found.append(psutil.Process(pid))
    return found


def _end(roots: list[psutil.Process]) -> list[psutil.Process]:
    """Kill them and their descendants, which may have sessions of their own. Return them all."""
    family = list(roots)
    for process in family:  # which grows
        with suppress(psutil.Error):
            process.suspend()  # or it could start another before it is killed
            family += [child for child in process.children() if child not in family]
    for process in family:
        with suppress(psutil.Error):
            process.kill()
    return family


def _wait_for(processes: list[psutil.Process], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    for process in processes:
        with suppress(psutil.Error):
            while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS / 10)


def tail(log: Path) -> list[str]:
    """Return the last lines as a terminal would have left them, progress bars included."""
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - _TAIL_BYTES))
        text = file.read().decode(errors="replace")
    text = _TORCHRUNS_REPORT.split(text)[0] or text  # it would hide the script's own error
    lines = list(filter(None, (line.rstrip().rpartition("\r")[2] for line in text.split("\n"))))
    # So would the errors of the ranks that it left waiting, which may come later.
    bystanders = tuple(f"[rank{rank}]:" for rank in _LEFT_WAITING.findall(text))
    return ([line for line in lines if not line.startswith(bystanders)] or lines)[-_TAIL_LINES:]
