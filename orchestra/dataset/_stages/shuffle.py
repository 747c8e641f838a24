"""The buffered shuffle."""

from typing import Any

import attrs

from orchestra.core._keys import derive_int
from orchestra.core._packing import pack, unpack
from orchestra.dataset._permutation import splitmix64
from orchestra.dataset._plan import Context, Cursor, Operation, OperationCursor
from orchestra.dataset._rows import NO_ROWS, Rows, values
from orchestra.dataset._stages.stream import stream_changed

_DRAWN_AHEAD = 1024

Entry = tuple[Any, ...]
"""A buffered row: its offset in the input's pass, its position, and then its values."""


@attrs.frozen(eq=False, slots=False)
class Shuffle(Operation):
    op = "shuffle"
    buffer_size: int

    def settings(self) -> dict[str, Any]:
        return {"buffer_size": self.buffer_size}

    def open(self, context: Context) -> Cursor:
        return _ShuffleCursor(self, context)


class _ShuffleCursor(OperationCursor):
    _buffer: list[Entry]

    def __init__(self, node: Shuffle, context: Context) -> None:
        super().__init__(node, context)
        self._capacity = node.buffer_size
        self._stage = context.name_stage("shuffle")
        self._names: tuple[str, ...] = ()
        self._reset(0)

    def begin(self, pass_index: int) -> None:
        self._input.begin(pass_index)
        self._reset(pass_index)

    def take(self, count: int) -> Rows:
        buffer = self._buffer
        incoming = self._read(count + self._capacity - 1 - len(buffer))
        room = self._capacity - 1 - len(buffer)
        buffer += incoming[:room]
        arrivals = incoming[room:]
        count = min(count, len(buffer) + len(arrivals))
        draws = self._next_draws(count)
        chosen = []
        for index, draw in enumerate(draws):
            if index < len(arrivals):
                buffer.append(arrivals[index])
            slot = draw % len(buffer)
            chosen.append(buffer[slot])
            buffer[slot] = buffer[-1]
            buffer.pop()
        if not chosen:
            return NO_ROWS
        _, positions, *columns = map(list, zip(*chosen, strict=True))
        return Rows(self._names, list(columns), positions)

    def state(self) -> dict[str, Any]:
        state = {"read": self._read_count, "ended": self._ended, "input": self._input.state()}
        if self._context.replays_cheaply:
            return {**state, "offsets": [entry[0] for entry in self._buffer]}
        entries = [[offset, _listed(position), *row] for offset, position, *row in self._buffer]
        rows = pack(entries, f"the rows in the buffer of {self._stage}")
        return {**state, "names": list(self._names), "rows": rows}

    def restore(self, pass_index: int, state: dict[str, Any]) -> None:
        if "rows" in state:
            self._input.restore(pass_index, state["input"])
            self._reset(pass_index)
            self._names = tuple(state["names"])
            self._buffer = [tuple(entry) for entry in unpack(state["rows"])]
        else:
            self.begin(pass_index)
            self._refill(state["offsets"], state["read"])
            if state["ended"]:
                self._read(1)  # finding the end reads the rows that an earlier stage drops
            if _last_row(self._input.state()) != _last_row(state["input"]):
                raise stream_changed(f"{self._stage} read it again and arrived at another row")
        self._read_count, self._ended = state["read"], state["ended"]
        self._emitted = self._read_count - len(self._buffer)

    def _reset(self, pass_index: int) -> None:
        self._key = derive_int(self._context.seed, self._stage, pass_index)
        self._buffer = []
        self._read_count = self._emitted = 0
        self._ended = False
        self._drawn_from = 0
        self._drawn: list[int] = []

    def _read(self, count: int) -> list[Entry]:
        rows = self._input.take(count)
        self._ended |= len(rows) < count
        if not rows:
            return []
        self._names = rows.names
        offsets = range(self._read_count, self._read_count + len(rows))
        self._read_count = offsets.stop
        return list(zip(offsets, rows.positions, *map(values, rows.columns), strict=True))

    def _next_draws(self, count: int) -> list[int]:
        """Return the numbers that choose the next rows. Each depends on its row's offset alone."""
        start = self._emitted
        self._emitted += count
        if not self._drawn_from <= start <= self._drawn_from + len(self._drawn) - count:
            self._drawn_from = start
            self._drawn = splitmix64(self._key, start, start + max(count, _DRAWN_AHEAD)).tolist()
        return self._drawn[start - self._drawn_from : self._emitted - self._drawn_from]

    def _refill(self, offsets: list[int], read_count: int) -> None:
        """Read the buffered rows again, and skip those between them."""
        found = {}
        for offset in sorted(offsets):
            self._read_count += self._input.skip(offset - self._read_count)
            found.update({entry[0]: entry for entry in self._read(1)})
        self._read_count += self._input.skip(read_count - self._read_count)
        if self._read_count < read_count:
            raise stream_changed(
                f"{self._stage} had read {read_count} rows, and now finds {self._read_count}"
            )
        self._buffer = [found[offset] for offset in offsets]


def _listed(position: Any) -> Any:
    return position if isinstance(position, int) else [_listed(each) for each in position]


def _last_row(state: dict[str, Any]) -> Any:
    """Return the checksum of the last row that the source gave, if it keeps one."""
    return _last_row(state["input"]) if "input" in state else state.get("last_row")
