"""The input of a stage that holds rows back, such as a shuffle.

A state has the offsets of the held rows, and a *landmark*: the input's state from shortly before
the oldest of them, from which they are read again. That takes the knob values they were made with.
It has the rows themselves only behind dataset callbacks, whose doings cannot be repeated, and
behind a stream with a state of its own, which may be dear to rewind; and it has *stragglers*, the
few that have waited so long that their landmark is far back.
"""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from contextlib import suppress
from operator import itemgetter
from typing import Any

import numpy as np

from orchestra.codec import strict_json
from orchestra.codec.arrays import fingerprint
from orchestra.codec.packing import pack, unpack
from orchestra.dataset._context import Context
from orchestra.dataset._feedback.knob import Values
from orchestra.dataset._held_rows import Entry, entries_of, packed_rows, unpacked_row
from orchestra.dataset._nested import memory_of
from orchestra.dataset._plan import Cursor, Node
from orchestra.dataset._positions import first_position, source_positions
from orchestra.dataset._rows import NO_ROWS, Rows, values
from orchestra.errors import ResumeError, UnstorableError

__all__ = ["Entry", "ReplayBuffer", "stream_changed"]

_LEAST_SPACING = 64
"""In source rows."""
_HELD_ROWS_A_ROW = 4
"""A landmark lists what earlier stages hold. This is how much of that each source row may cost."""
_PATIENCE = 16
"""A row is a straggler after that many spacings. In a shuffle, 1 row in 9 million waits so long."""
_STRAGGLERS_BYTES = 1 << 20
_HAS_TEXT = "text "


class ReplayBuffer:
    def __init__(self, node: Node, cursor: Cursor, context: Context, capacity: int) -> None:
        self._context = context
        self._may_store_rows = node.has_own_state() and not node.resumes_from_start()
        self._must_store_rows = node.has_callbacks()
        self._has_knobs = bool(node.all_knob_uses())
        self._cursor = cursor
        self._is_replayed = node.resumes_from_start()
        self._had_other_widths = self._is_replayed and any(
            stage.is_batched() or stage.listing() for stage in node.walk()
        )
        """Whether format 1 may have made the rows' texts in arrays of another dtype."""
        self._capacity = capacity
        self.names: tuple[str, ...] = ()
        self.reset()

    def reset(self) -> None:
        self.count = 0
        """How many rows were read in this pass."""
        self.ended = False
        self._landmarks: list[tuple[int, dict[str, Any]]] = []
        self._spacing = self._capacity
        self._held_earlier: int | None = None
        """How many rows earlier stages held at a new landmark, until its spacing is known."""
        self._last_row: str | None = None
        self._last_position = 0
        self._knob_log = _KnobLog()
        self._stored: dict[int, Any] = {}
        """Packed: stragglers, and rows that a restore brought back. No landmark leads to them."""

    def read(self, count: int, held: Iterable[Entry]) -> list[Entry]:
        """Return the next rows. *held* are those that the stage has now."""
        first = self.count
        return entries_of(self.read_rows(count, held), range(first, self.count))

    def read_rows(self, count: int, held: Iterable[Entry]) -> Rows:
        """As `read`, column by column."""
        if not self._landmarks or self.count - self._landmarks[-1][0] >= self._spacing:
            self._add_landmark(held)
        if self._has_knobs and not self.ended:
            self._knob_log.note(self.count, self._context.knobs.values)
        rows = self._take(count)
        if rows.positions and self._held_earlier is not None:
            source_rows = max(_LEAST_SPACING, self._held_earlier // _HELD_ROWS_A_ROW)
            spacing = source_rows // len(source_positions(rows.positions[0]))
            self._spacing, self._held_earlier = max(self._capacity, spacing), None
        return rows

    def _take(self, count: int) -> Rows:
        rows = self._cursor.take(count)
        self.ended |= len(rows.positions) < count
        if not rows.positions:
            return NO_ROWS
        self.names = rows.names
        self.count += len(rows.positions)
        self._last_position = first_position(rows.positions[-1])
        if self._is_replayed:
            self._last_row = _digest(tuple([values(each[-1:])[0] for each in rows.columns]))
        return rows

    def rows(self, entries: list[Entry]) -> Rows:
        if not entries:
            return NO_ROWS
        _, positions, *columns = zip(*entries, strict=True)
        return Rows(self.names, list(map(list, columns)), list(positions))

    def state(self, held: Iterable[Entry]) -> dict[str, Any]:
        entries = list(held)
        stored = [self._stored[entry[0]] for entry in entries if entry[0] in self._stored]
        if self._context.is_saving and self._must_store_rows:
            stored = packed_rows(entries)
        elif self._context.is_saving and self._may_store_rows:
            with suppress(UnstorableError):
                stored = packed_rows(entries)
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
            "positions": self._positions(entries),
            "from": start,
            "input": state,
            **({"knobs": self._knob_log.since(start)} if self._has_knobs else {}),
        }

    def restore(self, pass_index: int, state: dict[str, Any]) -> list[Entry]:
        """Return the held rows, in the order in which `state` got them."""
        self.reset()
        self._cursor.restore(pass_index, state["input"])
        self.names = tuple(state["names"])
        self._stored = {entry[0]: entry for entry in state["rows"]}
        self.count = state["from"]
        self._landmarks = [(self.count, state["input"])]
        self._knob_log = _KnobLog(state.get("knobs", ()))
        found = {offset: unpacked_row(entry) for offset, entry in self._stored.items()}
        last = [state["read"] - 1] if state["read"] > self.count else []
        self._last_row = None if last else state["last_row"]
        for start, length in _runs(sorted({*(set(state["held"]) - found.keys()), *last})):
            for count in self._as_before(start - self.count):
                self.count += self._cursor.skip(count)
            for count in self._as_before(length):
                first = self.count
                entries = entries_of(self._take(count), range(first, self.count))
                found.update((entry[0], entry) for entry in entries)
        if self.count < state["read"]:
            raise stream_changed(
                f"{state['read']} rows had been read, and now there are {self.count}"
            )
        if not self._is_last_row(state["last_row"]):
            raise stream_changed(
                f"{self.count} rows had been read, and the last of them now differs"
            )
        held = [found[offset] for offset in state["held"]]
        if "positions" in state:
            self._last_position = self._last_position if last else int(state["positions"][0], 16)
            if self._positions(held) != state["positions"]:
                raise ResumeError(
                    "Cannot resume: the rows that were held back have to be made again, but other "
                    "rows now come in their places. A filter must keep the same rows every time. "
                    "Mend that, or start the epoch's data afresh (under a Trainer, with "
                    "ignore_data_skip=True)."
                )
        self.ended = state["ended"]
        for count in self._as_before(1 if self.ended and not self._must_store_rows else 0):
            self._take(count)  # finding the end reads the rows that an earlier stage drops
        return held

    def _is_last_row(self, saved: str | None) -> bool:
        found = self._last_row
        if found and saved and found.startswith(_HAS_TEXT) and not saved.startswith(_HAS_TEXT):
            return self._had_other_widths or found == _HAS_TEXT + saved  # format 1
        return found == saved

    def _positions(self, held: list[Entry]) -> list[str]:
        """Return what shows that a replay has come to the same source rows."""
        try:
            total = sum(map(itemgetter(1), held))
        except TypeError:  # some have notes, or are made of several rows
            total = sum(first_position(entry[1]) for entry in held)
        return [hex(self._last_position), hex(total)]

    def _as_before(self, count: int) -> Iterator[int]:
        """Split the next *count* rows into runs, each under the knob values that it had."""
        knobs = self._context.knobs
        for length, values_then in self._knob_log.runs(self.count, count):
            with knobs.making(knobs.batch, values_then):
                yield length

    def _add_landmark(self, held: Iterable[Entry]) -> None:
        starts = [start for start, _ in self._landmarks]
        replayed = self._without_stragglers(list(held))
        needed = {bisect_right(starts, entry[0]) - 1 for entry in replayed} - {-1}
        self._landmarks = [self._landmarks[index] for index in sorted(needed)]
        self._landmarks.append((self.count, self._cursor.state()))
        self._held_earlier = _held_in(self._landmarks[-1][1])
        self._knob_log.forget_before(self._landmarks[0][0])

    def _without_stragglers(self, held: list[Entry]) -> list[Entry]:
        """Store the stragglers, if they are small and plain. Return the rows that aren't stored."""
        horizon = self.count - _PATIENCE * max(self._spacing, _LEAST_SPACING)
        stored = {row[0]: self._stored[row[0]] for row in held if row[0] in self._stored}
        late = [row for row in held if row[0] < horizon]
        new = [row for row in late if row[0] not in stored]
        if new and sum(memory_of(list(row[2:])) for row in late) <= _STRAGGLERS_BYTES:
            with suppress(UnstorableError):
                stored.update((packed[0], packed) for packed in packed_rows(new))
        self._stored = stored
        return [row for row in held if row[0] not in stored] if stored else held


class _KnobLog:
    """Each offset at which the knob values changed, with the new ones, packed."""

    def __init__(self, changes: Iterable[list[Any]] = ()) -> None:
        self._changes = list(changes)
        self._latest: Values | None = None

    def note(self, offset: int, knobs: Values) -> None:
        if knobs is not self._latest:
            self._latest, packed = knobs, pack(knobs, "the knobs")
            # As text, since 1 equals 1.0.
            if not self._changes or strict_json.encode(packed) != strict_json.encode(
                self._changes[-1][1]
            ):
                self._changes.append([offset, packed])

    def since(self, offset: int) -> list[list[Any]]:
        return self._changes[max(0, bisect_right(self._changes, offset, key=itemgetter(0)) - 1) :]

    def forget_before(self, offset: int) -> None:
        self._changes = self.since(offset)

    def runs(self, offset: int, count: int) -> Iterator[tuple[int, Values | None]]:
        end = offset + count
        while offset < end:
            current, following, *_ = [*self.since(offset)[:2], None, None]
            stop = min(end, following[0]) if following else end
            yield stop - offset, unpack(current[1]) if current else None
            offset = stop


def _digest(row: tuple[Any, ...]) -> str:
    has_text = any(isinstance(each, np.ndarray) and each.dtype.kind in "USTO" for each in row)
    return _HAS_TEXT * has_text + fingerprint(row)


def _held_in(state: dict[str, Any] | None) -> int:
    if not state:
        return 0
    inputs = state.get("inputs") or [state.get("input")]
    return len(state.get("held", ())) + sum(map(_held_in, inputs))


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
