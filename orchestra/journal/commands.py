"""Commands to a run, as files beside its segments. They are data, and never code.

One waits in the *inbox* until the run takes it. The run then *records* it with its step, in a file
that no resume supersedes, so that every later attempt applies it at that same step.
"""

import math
import os
import re
import secrets
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from orchestra.disk import command_files, durable, untrusted
from orchestra.disk.command_files import INBOX, MOST_BYTES, RECORD_PREFIX
from orchestra.errors import JournalError
from orchestra.journal._lines import seal, unseal
from orchestra.journal._segments import JOURNAL_NAME
from orchestra.support import checks

NAMES = ("save", "evaluate", "stop", "lr_scale", "knob", "skip")

left_here = [0]
"""How many this process has left. A run in the same process then looks at once."""
_ID = re.compile(r"[\w-]{1,64}", re.ASCII)


class Command(msgspec.Struct, frozen=True):
    id: str
    """Later ones sort later."""
    run: str
    name: str
    value: Any = None
    step: int | None = None
    attempt: int = 0
    """The one that took it."""
    refusal: str | None = None
    rollbacks: tuple[int, ...] = ()
    """The steps from which a guard had rolled back when it was taken."""
    epoch: int = 0
    """If it was taken between epochs for the very next step: the index of the epoch to come."""


def new(run: str, name: str, value: Any, step: int | None) -> Command:
    return checked(Command(f"{time.time_ns():020d}-{secrets.token_hex(4)}", run, name, value, step))


def checked(command: Command) -> Command:
    """Raise ValueError unless the value is one that the command takes."""
    name, value = command.name, command.value
    if name not in NAMES:
        raise ValueError(
            f"There is no command {name!r:.80}.{checks.suggestion(str(name), NAMES)} "
            f"Choose from {', '.join(NAMES)}."
        )
    if name == "lr_scale":
        if type(value) not in (int, float) or not (0 <= value < math.inf and value < 1e300):
            raise ValueError(f"lr_scale takes a finite number from 0 up, but got {value!r:.80}.")
    elif name == "knob":
        if not (isinstance(value, dict) and value and all(type(key) is str for key in value)):
            raise ValueError(f"knob takes new values by name, as in {{'p': 0.5}}: {value!r:.80}")
    elif value is not None:
        raise ValueError(
            f"{name} takes no value, but got {value!r:.80}. Give a step as step=N, or --step N."
        )
    return command


def encode(command: Command) -> bytes:
    return seal(msgspec.json.encode(command))


def leave(run_folder: Path, name: str, text: bytes) -> None:
    path = command_files.waiting(run_folder / JOURNAL_NAME, name)
    with durable.writing(path):
        durable.make_folder(path.parent)
        _write(path, text)
    left_here[0] += 1


def waiting(run_folder: Path) -> list[Path]:
    with suppress(OSError):
        inbox = run_folder / JOURNAL_NAME / INBOX
        return [inbox / name for name in sorted(os.listdir(inbox)) if not name.startswith(".")]
    return []


def read(path: Path) -> Command:
    """Raise ValueError for one that is damaged."""
    try:
        if untrusted.regular_size(path) > MOST_BYTES:
            raise ValueError("it is too large")
        command = msgspec.convert(unseal(untrusted.read_text(path)), Command)
        if not (_ID.fullmatch(command.id) and path.stem.removeprefix(RECORD_PREFIX) == command.id):
            raise ValueError("it is not the command that its name says")
        return command if command.refusal else checked(command)
    except (OSError, *untrusted.MALFORMED) as error:
        raise ValueError(f"{path} is damaged: {str(error).rstrip('.')}.") from error


def record(run_folder: Path, command: Command) -> None:
    if _ID.fullmatch(command.id):
        with durable.writing(path := _recorded_path(run_folder, command.id)):
            _write(path, encode(command))


def is_recorded(run_folder: Path, name: str) -> bool:
    return os.path.lexists(_recorded_path(run_folder, name))


def outcome(run_folder: Path, name: str) -> Command | None:
    """Return the command of that id as the run has recorded it, if it has."""
    path = _recorded_path(run_folder, name)
    try:
        return read(path) if _ID.fullmatch(name) and os.path.lexists(path) else None
    except ValueError as error:
        raise JournalError(f"{error} Restore it from a copy.") from error


def recorded(run_folder: Path) -> tuple[list[Command], list[str]]:
    """Return those that were accepted, in the order in which they act; and any damage."""
    accepted, problems = [], []
    for path in sorted((run_folder / JOURNAL_NAME).glob(f"{RECORD_PREFIX}*.json")):
        try:
            accepted.append(read(path))
        except ValueError as error:
            problems.append(f"{error} A resume from before its step goes on without it.")
    return in_order([each for each in accepted if not each.refusal and each.step]), problems


def in_order(commands: list[Command]) -> list[Command]:
    return sorted(commands, key=lambda each: (each.step or 0, each.id))


def _recorded_path(run_folder: Path, name: str) -> Path:
    return command_files.recorded(run_folder / JOURNAL_NAME, name)


def _write(path: Path, text: bytes) -> None:
    with durable.scratch(path.with_name(f".{path.stem}.{secrets.token_hex(4)}")) as aside:
        durable.write(aside, text)
        durable.sync(aside)
        durable.rename(aside, path)
