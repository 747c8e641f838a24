"""Several passes over the input as one."""

from abc import abstractmethod
from typing import Any

import attrs

from orchestra.dataset._context import Context
from orchestra.dataset._plan import Cursor, Operation
from orchestra.dataset._rows import Rows, joined
from orchestra.dataset._skips import Skips
from orchestra.events import RowSkipped
from orchestra.support import logger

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
        return (self.count is None and self.input.size() != 0) or self.input.is_endless()

    def settings(self) -> dict[str, Any]:
        return {"count": self.count}

    def rounds_a_pass(self) -> int:
        return self.count or _ENDLESS_ROUNDS

    def open(self, context: Context) -> Cursor:
        return _RepeatCursor(self, context)


class RoundsCursor(Cursor):
    """Reads one input's pass to its end, and then the next round's."""

    _input: Cursor
    _skips: Skips

    def take(self, count: int) -> Rows:
        parts = [self._checked(self._skips.attach(self._input.take(count)))]
        while (count := self._after(len(parts[-1]), count)) and self._turn():
            parts.append(self._checked(self._skips.attach(self._input.take(count))))
        return joined(parts)

    def skip(self, count: int) -> int:
        left = count
        while True:
            if skipped := self._input.skip(left):
                self._skips.waiting = []  # the row that would have carried them is gone
            if not ((left := self._after(skipped, left)) and self._turn()):
                return count - left

    def trailing_skips(self) -> list[RowSkipped]:
        return [*self._skips.waiting, *self._input.trailing_skips()]

    def _turn(self) -> bool:
        trailing = self._input.trailing_skips()
        if turned := self._next_round():
            self._skips.waiting += trailing
        return turned

    def _checked(self, rows: Rows) -> Rows:
        return rows

    def _after(self, got: int, wanted: int) -> int:
        return wanted - got

    @abstractmethod
    def _next_round(self) -> bool:
        """Make `_input` the start of the next round, if there is one."""


class _RepeatCursor(RoundsCursor):
    def __init__(self, node: Repeat, context: Context) -> None:
        self._input = node.input.open_measured(context)
        self._context = context
        self._count = node.count
        self._rounds_a_pass = node.rounds_a_pass()
        self._warns_of_end = node.count is None and node.input.size() is None
        self._skips = Skips()
        self._first_pass = self._round = 0
        self._round_has_rows = False

    def begin(self, pass_index: int) -> None:
        self._first_pass = pass_index * self._rounds_a_pass
        self._skips = Skips()
        self._begin_round(0)

    def state(self) -> dict[str, Any]:
        own = {"round": self._round, "round_has_rows": self._round_has_rows}
        return {**own, "skips": self._skips.state(), "input": self._input.state()}

    def restore(self, pass_index: int, state: dict[str, Any]) -> None:
        self._first_pass = pass_index * self._rounds_a_pass
        self._round, self._round_has_rows = state["round"], state["round_has_rows"]
        self._skips = Skips.restored(state["skips"])
        self._input.restore(self._first_pass + self._round, state["input"])

    def close(self) -> None:
        self._input.close()

    def _after(self, got: int, wanted: int) -> int:
        self._round_has_rows |= got > 0
        return wanted - got

    def _next_round(self) -> bool:
        # Repeating nothing for ever would hang.
        more = self._round_has_rows if self._count is None else self._round + 1 < self._count
        if more:
            self._context.turns += self._count is None
            self._begin_round(self._round + 1)
        elif self._warns_of_end:
            self._warns_of_end = False
            logger.warning(
                f"An endless repeat() ends after {self._round} pass(es), since a whole pass of its "
                "input gave no row. Check any filter before it, and that the source can be read "
                "again."
            )
        return more

    def _begin_round(self, index: int) -> None:
        self._round, self._round_has_rows = index, False
        self._input.begin(self._first_pass + index)
