"""The buffered shuffle."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import attrs
import numpy as np

from orchestra.dataset._context import Context
from orchestra.dataset._held_rows import entries_of
from orchestra.dataset._nested import objects
from orchestra.dataset._permutation import Indices, Numbers, splitmix64
from orchestra.dataset._plan import Cursor, Operation, OperationCursor
from orchestra.dataset._replay_buffer import Entry, ReplayBuffer
from orchestra.dataset._rows import Rows, joined, values
from orchestra.rng.rng_keys import derive_int

_LEAST_IN_BULK = 256


@attrs.frozen(eq=False, slots=False)
class Shuffle(Operation):
    op = "shuffle"
    buffer_size: int

    def settings(self) -> dict[str, Any]:
        return {"buffer_size": self.buffer_size}

    def is_shuffled(self) -> bool:
        return True

    def resume_cost(self) -> str:
        # The oldest of n buffered rows has waited for about n ln n others.
        reach = float(f"{self.buffer_size * (math.log(self.buffer_size) + 1) + 32:.2g}")
        return f"makes its {self.buffer_size} buffered rows again, from about {reach:.0f} rows back"

    def open(self, context: Context) -> Cursor:
        return _ShuffleCursor(self, context)


class _ShuffleCursor(OperationCursor):
    _buffer: list[Entry]

    def __init__(self, node: Shuffle, context: Context) -> None:
        super().__init__(node.input.open_measured(context), context)
        self._replay = ReplayBuffer(node.input, self._input, context, node.buffer_size)
        self._capacity = node.buffer_size
        self._least_in_bulk = (
            max(_LEAST_IN_BULK, 2 * node.buffer_size) if context.reads_in_bulk else math.inf
        )
        self._name = (context.seed, context.name_stage("shuffle"))
        self._reset(0, [])

    def begin(self, pass_index: int) -> None:
        self._input.begin(pass_index)
        self._replay.reset()
        self._reset(pass_index, [])

    def take(self, count: int) -> Rows:
        buffer = self._buffer
        emitted = self._replay.count - len(buffer)
        # One place stays free for the row that arrives with each draw, so nothing is read early.
        room = self._capacity - 1 - len(buffer)
        first, rows = self._replay.count, self._replay.read_rows(count + room, buffer)
        if not room and (arrived := len(rows.positions)) >= self._least_in_bulk:
            rows = self._exchange(rows, first, emitted)
            return rows if arrived == count else joined([rows, self.take(count - arrived)])
        incoming = entries_of(rows, range(first, self._replay.count))
        buffer += incoming[:room]
        arrivals = incoming[room:]
        draws = self._numbers.at(emitted, min(count, len(buffer) + len(arrivals)))
        chosen, capacity, filled = [], self._capacity, len(buffer)
        for draw, arrival in zip(draws, arrivals, strict=False):
            if (slot := draw % capacity) < filled:
                arrival, buffer[slot] = buffer[slot], arrival  # noqa: PLW2901
            chosen.append(arrival)
        for draw in draws[len(arrivals) :]:
            slot = draw % len(buffer)
            chosen.append(buffer[slot])
            buffer[slot] = buffer[-1]
            buffer.pop()
        return self._replay.rows(chosen)

    def _exchange(self, arrivals: Rows, first: int, emitted: int) -> Rows:
        """Do what `take` does with a full buffer, but for many rows at once."""
        held, count = len(self._buffer), len(arrivals)
        slots = splitmix64(self._key, emitted, emitted + count) % np.uint64(self._capacity)
        # The held rows and then the arrivals, each with its slot: a row evicts the one before it.
        slots = np.concatenate([np.arange(held), slots.astype(np.int64)])
        by_slot = np.argsort(slots.astype(np.min_scalar_type(held)), kind="stable")  # by radix
        evicted = np.empty_like(by_slot)
        evicted[by_slot[1:]] = by_slot[:-1]
        chosen = np.where(slots == held, np.arange(held + count), evicted)[held:]
        staying = by_slot[np.cumsum(np.bincount(slots)[:held]) - 1]
        new = [range(first, first + count), arrivals.positions, *arrivals.columns]
        pools = list(map(_pooled, zip(*self._buffer, strict=True), new))
        self._buffer = list(zip(*(values(pool(staying)) for pool in pools), strict=True))
        positions, *columns = (pool(chosen) for pool in pools[1:])
        return Rows(arrivals.names, columns, positions)

    def state(self) -> dict[str, Any]:
        return self._replay.state(self._buffer)

    def restore(self, pass_index: int, state: dict[str, Any]) -> None:
        self._reset(pass_index, self._replay.restore(pass_index, state))

    def _reset(self, pass_index: int, buffer: list[Entry]) -> None:
        self._key = derive_int(*self._name, pass_index)
        self._numbers = Numbers(self._key)
        self._buffer = buffer


def _pooled(held: Sequence[Any], new: Any) -> Callable[[Indices], Any]:
    """Return what picks among the *held* values and then the *new* ones, with arrays if it can."""
    if isinstance(new, range) and new.stop < 2**63 and set(map(type, held)) == {int}:
        numbers = np.concatenate([held, np.arange(new.start, new.stop, new.step)])
        if numbers.dtype == np.int64:
            return lambda indices: numbers[indices].tolist()
    if isinstance(new, np.ndarray) and new.dtype.kind in "biufc" and _are_rows_of(held, new):
        return partial(np.concatenate([np.array(held), new], dtype=new.dtype).take, axis=0)
    items = objects([*held, *(values(new) if isinstance(new, np.ndarray) else new)])
    return lambda indices: items[indices].tolist()


def _are_rows_of(held: Sequence[Any], array: Any) -> bool:
    dtype, shape = array.dtype, array.shape[1:]
    return all(type(v) is np.ndarray and v.dtype == dtype and v.shape == shape for v in held)
