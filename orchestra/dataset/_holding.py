"""The input of a stage that holds rows back, such as a shuffle.

A state has the offsets of the held rows, and a *landmark*: the input's state from shortly before
the oldest of them, from which they are read again. Only behind a stream with a state of its own,
which may be dear to rewind, does it have the rows themselves.
"""

from bisect import bisect_right
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from orchestra.core._arrays import fingerprint
from orchestra.core._packing import pack, unpack
from orchestra.dataset._context import Context
from orchestra.dataset._plan import Cursor, Node
from orchestra.dataset._positions import Position
from orchestra.dataset._rows import NO_ROWS, Rows, values
from orchestra.errors import ResumeError, UnstorableError

Entry = tuple[Any, ...]
"""A held row: its offset in the input's pass, its position, and then its values."""

_LEAST_SPACING = 64


class HeldInput:
    def __init__(self, node: Node, cursor: Cursor, context: Context, capacity: int) -> None:
        self._context = context
        self._may_store_rows = node.has_own_state() and not node.resumes_from_start()
        self._cursor = cursor
        self._is_replayed = node.resumes_from_start()
        # A stream that is read from its start anyway gains nothing from later landmarks.
        self._spacing = float("inf") if self._is_replayed else max(capacity, _LEAST_SPACING)
        self.names: tuple[str, ...] = ()
        self.reset()

    def reset(self) -> None:
        self.count = 0
        """How many rows were read in this pass."""
        self.ended = False
        self._landmarks: list[tuple[int, dict[str, Any]]] = []
        self._last_row: str | None = None
        self._stored: dict[int, Any] = {}
        """The packed rows that a restore brought back. No landmark leads to those."""

    def read(self, count: int, held: Iterable[Entry]) -> list[Entry]:
        """Return the next rows. *held* are those that the stage has now."""
        if not self._landmarks or self.count - self._landmarks[-1][0] >= self._spacing:
            self._add_landmark(held)
        rows = self._cursor.take(count)
        self.ended |= len(rows) < count
        if not rows:
            return []
        self.names = rows.names
        offsets = range(self.count, self.count + len(rows))
        self.count = offsets.stop
        entries = list(zip(offsets, rows.positions, *map(values, rows.columns), strict=True))
        if self._is_replayed:
            self._last_row = fingerprint(entries[-1][2:])
        return entries

    def rows(self, entries: list[Entry]) -> Rows:
        if not entries:
            return NO_ROWS
        _, positions, *columns = map(list, zip(*entries, strict=True))
        return Rows(self.names, list(columns), positions)

    def state(self, held: Iterable[Entry]) -> dict[str, Any]:
        entries = list(held)
        stored = [self._stored[entry[0]] for entry in entries if entry[0] in self._stored]
        if self._may_store_rows and self._context.is_saving and not self._context.may_skip_rows:
            with suppress(UnstorableError):
                stored = pack([[at, _listed(p), *row] for at, p, *row in entries], "the rows")
        missing = {entry[0] for entry in entries} - {entry[0] for entry in stored}
        oldest = min(missing, default=-1)
        earlier = [landmark for landmark in self._landmarks if landmark[0] <= oldest]
        start, state = earlier[-1] if earlier else (self.count, self._cursor.state())
        return {
            "held": [entry[0] for entry in entries],
            "names": list(self.names),
            "rows": stored,
            "read": self.count,
            "ended": self.ended,
            "last_row": self._last_row,
            "from": start,
            "input": state,
        }

    def restore(self, pass_index: int, state: dict[str, Any]) -> list[Entry]:
        """Return the held rows, in the order in which `state` got them."""
        self.reset()
        self._cursor.restore(pass_index, state["input"])
        self.names = tuple(state["names"])
        self._stored = {entry[0]: entry for entry in state["rows"]}
        self.count = state["from"]
        self._landmarks = [(self.count, state["input"])]
        spacing, self._spacing = self._spacing, float("inf")
        found = {offset: tuple(unpack(entry)) for offset, entry in self._stored.items()}
        last = [state["read"] - 1] if state["read"] > self.count else []
        self._last_row = None if last else state["last_row"]
        for start, length in _runs(sorted({*(set(state["held"]) - found.keys()), *last})):
            self.count += self._cursor.skip(start - self.count)
            found.update((entry[0], entry) for entry in self.read(length, ()))
        if self.count < state["read"]:
            raise stream_changed(
                f"{state['read']} rows had been read, and now there are {self.count}"
            )
        if self._last_row != state["last_row"]:
            raise stream_changed(
                f"{self.count} rows had been read, and the last of them now differs"
            )
        if state["ended"]:
            self.read(1, ())  # finding the end reads the rows that an earlier stage drops
        self._spacing = spacing
        return [found[offset] for offset in state["held"]]

    def _add_landmark(self, held: Iterable[Entry]) -> None:
        starts = [start for start, _ in self._landmarks]
        needed = {bisect_right(starts, entry[0]) - 1 for entry in held} - {-1}
        self._landmarks = [self._landmarks[index] for index in sorted(needed)]
        self._landmarks.append((self.count, self._cursor.state()))


def _listed(position: Position) -> Position:
    return position if isinstance(position, int) else list(map(_listed, position))


def _runs(offsets: list[int]) -> list[list[int]]:
    """Return sorted offsets as runs of `[start, length]`."""
    runs: list[list[int]] = []
    for offset in offsets:
        if runs and offset == sum(runs[-1]):
            runs[-1][1] += 1
        else:
            runs.append([offset, 1])
    return runs


def stream_changed(evidence: str) -> ResumeError:
    return ResumeError(
        f"Cannot resume the stream: {evidence}. Make it give the same rows every time, give it "
        "state_dict() and load_state_dict(), or start the epoch's data afresh (under a Trainer, "
        "with ignore_data_skip=True)."
    )
