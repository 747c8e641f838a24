"""What a launch tells the drill: a file of JSON lines for each call of `train()` and rank."""

import itertools
import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import msgspec

from orchestra.drill._orders import Activity, Orders
from orchestra.journal import JOURNAL_NAME

RESTARTED = "A rank failed that the drill had not killed, and torchrun started them all again."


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
    ranks: int = 1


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
    ranks: int = 1
    whole_batch: str = ""
    """Under `rank_invariant`, that of all ranks' batches."""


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
    def __init__(self, scratch: Path, launch: int, call: int, rank: int) -> None:
        self._scratch, self.call = scratch, call
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
        self._descriptor = os.open(_records_path(scratch, launch, call, rank), flags, 0o666)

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


def take_call(scratch: Path, launch: int) -> int:
    """Take the launch's next call number, also where the launch has several processes."""
    for call in itertools.count():
        (path := _records_path(scratch, launch, call, 0)).parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):
            path.touch(exist_ok=False)
            break
    return call


def read_launch(scratch: Path, launch: int) -> Iterator[tuple[int, int, Record]]:
    """Yield each record with its call and rank. A line that a kill has torn is left out."""
    decode = msgspec.json.Decoder(Record).decode
    for call in itertools.count():
        if not (first := _records_path(scratch, launch, call, 0)).exists():
            return
        for path in sorted(first.parent.glob(f"launch-{launch}-rank-*.jsonl")):
            rank = int(path.stem.rpartition("-")[2])
            with path.open("rb") as lines:
                for line in lines:
                    with suppress(msgspec.DecodeError):
                        yield call, rank, decode(line)


def note_survivors(orders: Orders, pids: list[int]) -> None:
    """Tell the drill that a rank is about to die, and which processes the other ranks are."""
    _survivors_path(orders).write_bytes(msgspec.json.encode(pids))


def survivors(orders: Orders) -> list[int]:
    """Return none until a rank has been killed."""
    with suppress(FileNotFoundError, msgspec.DecodeError):
        return msgspec.json.decode(_survivors_path(orders).read_bytes(), type=list[int])
    return []


def history_folder(scratch: Path, call: int) -> Path:
    return scratch / f"train-{call + 1}"


def note_refusal(orders: Orders, reason: str) -> None:
    # Appended, since another rank may be killed just as it has emptied the file.
    with (orders.folder / "refusal").open("a") as file:
        file.write(f"{reason}\n")


def refusal(orders: Orders) -> str:
    """Return why the launch cannot be drilled, if one of its processes has said so."""
    with suppress(FileNotFoundError):
        return (orders.folder / "refusal").read_text().partition("\n")[0]
    return ""


def _survivors_path(orders: Orders) -> Path:
    return orders.folder / f"launch-{orders.launch}-survivors.json"


def _records_path(scratch: Path, launch: int, call: int, rank: int) -> Path:
    return history_folder(scratch, call) / f"launch-{launch}-rank-{rank}.jsonl"
