"""Commands on their way to a run in a bucket. Each is an object until a commit has its record."""

from collections.abc import Container
from contextlib import suppress
from pathlib import Path

from orchestra.disk import command_files
from orchestra.errors import RunFolderError
from orchestra.remote._bucket import Bucket
from orchestra.remote._layout import JOURNAL
from orchestra.remote._local import replace

_COMMANDS = ".commands"


def leave_command(url: str, name: str, text: bytes) -> None:
    Bucket(url).put(f"{_COMMANDS}/{name}.json", text)


def copy_commands(url: str, folder: Path) -> None:
    """Give the inbox of a reader's own *folder* those that are on their way."""
    pass_commands_on(Bucket(url), folder, ())


def pass_commands_on(bucket: Bucket, folder: Path, committed: Container[str]) -> None:
    """Copy new ones to the working folder's inbox. *committed* has the journal's files."""
    journal, done = folder / JOURNAL, []
    for listed in bucket.objects(_COMMANDS) if journal.is_dir() else ():
        name = listed.name.rpartition("/")[2].removesuffix(".json")
        waiting = command_files.waiting(journal, name)
        recorded = command_files.recorded(journal, name)
        with suppress(RunFolderError, OSError):  # no command is worth a run
            if recorded.name in committed:
                done.append(listed.name)
            elif not (waiting.exists() or recorded.exists()):
                stored = (
                    bucket.get(listed.name) if listed.size <= command_files.MOST_BYTES else None
                )
                waiting.parent.mkdir(exist_ok=True)
                replace(waiting, stored.data if stored else b"")
    bucket.delete(done)
