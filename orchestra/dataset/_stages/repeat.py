"""Several passes over the input as one."""

from typing import Any

import attrs

from orchestra.dataset._plan import Context, Cursor, Operation, OperationCursor
from orchestra.dataset._rows import Rows, joined

# An endless pass has no end to count from, so the next one starts this many rounds later.
_ENDLESS_ROUNDS = 1 << 20


@attrs.frozen(eq=False, slots=False)
class Repeat(Operation):
    op = "repeat"
    count: int | None

    def size(self) -> int | None:
        size = self.input.size()
        if size == 0:
            return 0
        return None if size is None or self.count is None else size * self.count

    def is_endless(self) -> bool:
        return self.count is None or self.input.is_endless()

    def settings(self) -> dict[str, Any]:
        return {"count": self.count}

    def open(self, context: Context) -> Cursor:
        return _RepeatCursor(self, context)


class _RepeatCursor(OperationCursor):
    def __init__(self, node: Repeat, context: Context) -> None:
        super().__init__(node, context)
        self._count = node.count
        self._first_pass = self._round = 0
        self._round_has_rows = False

    def begin(self, pass_index: int) -> None:
        self._first_pass = pass_index * (self._count or _ENDLESS_ROUNDS)
        self._begin_round(0)

    def take(self, count: int) -> Rows:
        parts = [self._input.take(count)]
        while (count := self._after(len(parts[-1]), count)) and self._next_round():
            parts.append(self._input.take(count))
        return joined(parts)

    def skip(self, count: int) -> int:
        left = count
        while (left := self._after(self._input.skip(left), left)) and self._next_round():
            pass
        return count - left

    def state(self) -> dict[str, Any]:
        own = {"round": self._round, "round_has_rows": self._round_has_rows}
        return {**own, "input": self._input.state()}

    def restore(self, pass_index: int, state: dict[str, Any]) -> None:
        self._first_pass = pass_index * (self._count or _ENDLESS_ROUNDS)
        self._round, self._round_has_rows = state["round"], state["round_has_rows"]
        self._input.restore(self._first_pass + self._round, state["input"])

    def _after(self, got: int, wanted: int) -> int:
        self._round_has_rows |= got > 0
        return wanted - got

    def _next_round(self) -> bool:
        # Repeating nothing for ever would hang.
        more = self._round_has_rows if self._count is None else self._round + 1 < self._count
        if more:
            self._begin_round(self._round + 1)
        return more

    def _begin_round(self, index: int) -> None:
        self._round, self._round_has_rows = index, False
        self._input.begin(self._first_pass + index)
