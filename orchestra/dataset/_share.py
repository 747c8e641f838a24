"""`Share`: which of a stage's rows are for this rank. The others pass by as blanks."""

from collections.abc import Iterator
from typing import NamedTuple

import attrs

from orchestra.dataset._apportioning import Apportioning


class Grouping(NamedTuple):
    """A later stage makes one row of this many."""

    rows: int


class Repeating(NamedTuple):
    """A later stage makes one pass of this many *rounds*, each of so many *rows*."""

    rows: int
    rounds: int


class Mixing(NamedTuple):
    """A later mixture has these rows, so many *rows* in a pass, as its input *number*."""

    apportioning: Apportioning
    number: int
    rows: int
    has_knobs: bool


Routing = Grouping | Repeating | Mixing


@attrs.frozen
class Share:
    """A pass's batch number k is for rank k modulo *ranks*. *route* leads from a row to its batch.

    Every rank walks the same plan over the same positions. So their states are interchangeable, and
    each knows the whole step's rows without asking the others.
    """

    rank: int
    ranks: int
    route: tuple[Routing, ...] = ()
    batches_a_step: int = 0
    """If given, the dealing begins again at rank 0 after so many."""

    def before(self, stage: Routing) -> "Share":
        return attrs.evolve(self, route=(stage, *self.route))

    def is_steered(self) -> bool:
        """Tell whether a knob may still change whose a row is, until that row is asked for."""
        return any(isinstance(stage, Mixing) and stage.has_knobs for stage in self.route)

    def has(self, pass_index: int, offset: int) -> bool:
        return self._is_own(self._batch_of(pass_index, offset)[0])

    def runs(self, pass_index: int, offset: int, count: int) -> Iterator[tuple[int, int, bool]]:
        """Split *count* rows from *offset* into `(start, stop, is_own)`, counted from there."""
        start = stop = 0
        was_own = False
        while stop < count:
            batch, rows = self._batch_of(pass_index, offset + stop)
            is_own = self._is_own(batch)
            if stop and is_own != was_own:
                yield start, stop, was_own
                start = stop
            stop, was_own = min(count, stop + rows), is_own
        if count:
            yield start, stop, was_own

    def _is_own(self, batch: int) -> bool:
        return batch % (self.batches_a_step or self.ranks) % self.ranks == self.rank

    def _batch_of(self, pass_index: int, offset: int) -> tuple[int, int]:
        """Return a row's batch, and how many rows from that one on are sure to be in it."""
        rows = 0
        for stage in self.route:
            if isinstance(stage, Grouping):
                rows = rows or stage.rows - offset % stage.rows
                offset //= stage.rows
            elif isinstance(stage, Mixing):
                row = stage.apportioning.row_of(stage.number, pass_index * stage.rows + offset)
                pass_index, offset = divmod(row, stage.apportioning.size)
                rows = rows or 1
            else:
                pass_index, round_index = divmod(pass_index, stage.rounds)
                offset += round_index * stage.rows
        return offset, rows or 1
