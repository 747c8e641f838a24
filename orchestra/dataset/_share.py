"""`Share`: which of a stage's rows are for this rank. The others pass by as blanks."""

from collections.abc import Iterator
from typing import NamedTuple

import attrs


class Grouping(NamedTuple):
    """A later stage makes one row of this many."""

    rows: int


class Repeating(NamedTuple):
    """A later stage makes one pass of this many *rounds*, each of so many *rows*."""

    rows: int
    rounds: int


@attrs.frozen
class Share:
    """A pass's batch number k is for rank k modulo *ranks*. *route* leads from a row to its batch.

    Every rank walks the same plan over the same positions. So their states are interchangeable, and
    each knows the whole step's rows without asking the others.
    """

    rank: int
    ranks: int
    route: tuple[Grouping | Repeating, ...] = ()

    def before(self, stage: Grouping | Repeating) -> "Share":
        return attrs.evolve(self, route=(stage, *self.route))

    def has(self, pass_index: int, offset: int) -> bool:
        return self._batch_of(pass_index, offset)[0] % self.ranks == self.rank

    def runs(self, pass_index: int, offset: int, count: int) -> Iterator[tuple[int, int, bool]]:
        """Split *count* rows from *offset* into `(start, stop, is_own)`, counted from there."""
        start = 0
        while start < count:
            batch, rows = self._batch_of(pass_index, offset + start)
            stop = min(count, start + rows)
            yield start, stop, batch % self.ranks == self.rank
            start = stop

    def _batch_of(self, pass_index: int, offset: int) -> tuple[int, int]:
        """Return a row's batch, and how many rows from that one on are sure to be in it."""
        rows = 0
        for stage in self.route:
            if isinstance(stage, Grouping):
                rows = rows or stage.rows - offset % stage.rows
                offset //= stage.rows
            else:
                pass_index, round_index = divmod(pass_index, stage.rounds)
                offset += round_index * stage.rows
        return offset, rows or 1
