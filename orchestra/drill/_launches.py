"""One of a drill's two runs: its launches, and what they have recorded."""

import os
import shlex
import signal
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from orchestra.drill import _process
from orchestra.drill._orders import Orders
from orchestra.drill._records import (
    RESTARTED,
    Bounded,
    Killed,
    history_folder,
    read_launch,
    refusal,
)
from orchestra.drill._trace import Trace
from orchestra.errors import OrchestraError


class DrillError(OrchestraError):
    """The drill has no verdict. *output* is the tail of the script's, if that may tell why."""

    def __init__(self, message: str, output: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.output = list(output)


class Launches:
    """Both work in the same folder, since its path can get into a log or a callback's state."""

    def __init__(
        self, command: Sequence[str], scratch: Path, max_steps: int | None, *, changes_ranks: bool
    ) -> None:
        self._command = command
        self._folder = scratch / "live"
        self._folder.mkdir()
        self._launches = 0
        self.max_steps = max_steps
        self.was_bounded = False
        self._changes_ranks = changes_ranks
        self.by_rank: dict[int, defaultdict[int, Trace]] = {}
        """By the number of the call of `train()`, and then by rank."""

    @property
    def traces(self) -> dict[int, Trace]:
        """Rank 0's, by the number of the call."""
        return {call: ranks[0] for call, ranks in self.by_rank.items()}

    @property
    def steps(self) -> int:
        return sum(len(trace.updated) for trace in self.traces.values())

    def launch(self, **orders: Any) -> tuple[int, int, Killed] | None:
        """Run the command. If it is killed as ordered, return the call, the rank and where."""
        self._launches += 1
        given = Orders(
            drill_pid=os.getpid(),
            scratch=str(self._folder),
            launch=self._launches,
            max_steps=self.max_steps,
            changes_ranks=self._changes_ranks,
            **orders,
        )
        code = launched(self._command, given, self._log)
        kill = None
        for call, rank, record in read_launch(self._folder, self._launches):
            self.by_rank.setdefault(call, defaultdict(Trace))[rank].add(record)
            self.was_bounded |= isinstance(record, Bounded)
            kill = (call, rank, record) if isinstance(record, Killed) else kill
        if code and not (kill or self.was_bounded):
            when = " when it was run again after a kill" if self._launches > 1 else ""
            raise DrillError(f"The command {ended(code)}{when}.", self.output())
        return kill

    def output(self) -> list[str]:
        """Return the tail of the latest launch's."""
        return _process.tail(self._log)

    def history(self, call: int) -> Path:
        """Return a run folder with the journal as the call last left it."""
        return history_folder(self._folder, call)

    def put_away(self, name: str) -> None:
        self._folder = self._folder.rename(self._folder.with_name(name))

    @property
    def _log(self) -> Path:
        return self._folder / f"launch-{self._launches}.log"


def launched(command: Sequence[str], orders: Orders, log: Path | None) -> int:
    """Run the command, and return its exit code. Raise if it cannot start, or be sandboxed."""
    try:
        code = _process.launch(command, orders, log)
    except OSError as error:
        name = shlex.quote(command[0])
        raise DrillError(f"Cannot start {name}: {error.strerror or error}.") from error
    if reason := refusal(orders):
        raise DrillError(reason, _process.tail(log) if log and reason == RESTARTED else ())
    return code


def ended(code: int) -> str:
    if code > 0:
        return f"failed with exit code {code}"
    return f"was ended by signal {-code} ({signal.strsignal(-code)})"
