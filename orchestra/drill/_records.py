"""What a launch tells the drill: a file of JSON lines for each call of `train()`."""

import itertools
import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import msgspec

from orchestra.drill._orders import Activity
from orchestra.journal import JOURNAL_NAME


class _Record(msgspec.Struct, frozen=True, tag=True):
    pass


class Began(_Record, frozen=True, kw_only=True):
    """The call starts after *step*, from *checkpoint* if it has one."""

    output_dir: str
    step: int
    checkpoint: str | None
    was_made_to_resume: bool
    had_time_limit: bool
    hooks: dict[str, list[str]]
    """The user's callbacks, each with the hooks that it overrides."""
    is_own_loop: bool = False


class Inputs(_Record, frozen=True, kw_only=True):
    """Fingerprints of what goes into *step*. The step after the last stands for the run's end."""

    step: int
    batch: str
    random: dict[str, str]
    weights: str
    exported: dict[str, str]
    attributes: dict[str, str]
    """Those of the user's callbacks, exported or not. Both are keyed by `Class.attribute`."""
    parts: dict[str, str] = {}
    """Those that the user has named. They count in *weights* too."""
    variables: dict[str, str] = {}
    """Those of the code around a loop of the user's own."""


class Updated(_Record, frozen=True):
    """The fingerprint of the weights as the optimiser left them."""

    step: int
    weights: str


class Spent(_Record, frozen=True):
    step: int
    activity: Activity
    seconds: float


class Killed(_Record, frozen=True):
    step: int
    activity: Activity


class Bounded(_Record, frozen=True):
    """The launch ends here, because it has taken the steps that the drill allows."""


Record = Began | Inputs | Updated | Spent | Killed | Bounded


class RecordWriter:
    """Takes the launch's next call number, also where the launch has several processes."""

    def __init__(self, scratch: Path, launch: int) -> None:
        self._scratch = scratch
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND
        self.call = 0
        while True:
            path = _records_path(scratch, launch, self.call)
            path.parent.mkdir(parents=True, exist_ok=True)
            with suppress(FileExistsError):
                self._descriptor = os.open(path, flags, 0o666)
                return
            self.call += 1

    def write(self, record: Record) -> None:
        os.write(self._descriptor, msgspec.json.encode(record) + b"\n")

    def keep_history(self, run_folder: Path) -> None:
        """Copy the journal, which a later call in the same folder would move or add to."""
        copy = history_folder(self._scratch, self.call) / JOURNAL_NAME
        shutil.rmtree(copy, ignore_errors=True)
        if (run_folder / JOURNAL_NAME).is_dir():
            shutil.copytree(run_folder / JOURNAL_NAME, copy)

    def close(self) -> None:
        os.close(self._descriptor)


def read_launch(scratch: Path, launch: int) -> Iterator[tuple[int, Record]]:
    """Yield each record with the number of its call. A line that a kill has torn is left out."""
    decode = msgspec.json.Decoder(Record).decode
    for call in itertools.count():
        if not (path := _records_path(scratch, launch, call)).exists():
            return
        with path.open("rb") as lines:
            for line in lines:
                with suppress(msgspec.DecodeError):
                    yield call, decode(line)


def history_folder(scratch: Path, call: int) -> Path:
    return scratch / f"train-{call + 1}"


def refusal_path(scratch: Path) -> Path:
    """Return where a launch that cannot be drilled says why, in a line for each process."""
    return scratch / "refusal"


def _records_path(scratch: Path, launch: int, call: int) -> Path:
    return history_folder(scratch, call) / f"launch-{launch}.jsonl"
