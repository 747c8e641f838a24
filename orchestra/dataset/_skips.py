"""Rows that a stage leaves out, and how the news of bad ones reaches the consumer.

A skip travels with the next row that the stage keeps, and is published when that is delivered. So
it comes at the same place in the history whatever ran ahead.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from orchestra.dataset import config
from orchestra.dataset._positions import Noted, Position, skips_in
from orchestra.dataset._rows import Rows
from orchestra.errors import PipelineError
from orchestra.events import RowSkipped

# Before a pass has ended, a share means little until this many rows were bad.
_BAD_ROWS_TO_JUDGE = 100
_BAD_ROWS_FORGIVEN = 2


class Skips:
    """One stage's skips in one pass."""

    def __init__(self) -> None:
        self.waiting: list[RowSkipped] = []
        self._seen = self._bad = 0
        self._latest = ""

    def survivors(
        self, positions: Sequence[Position], dropped: Mapping[int, RowSkipped | None]
    ) -> Sequence[Position]:
        """Return the positions of the rows that are kept. *dropped* has the others by index."""
        self._seen += len(positions)
        if not dropped and not self.waiting:
            return positions
        kept = []
        for index, position in enumerate(positions):
            if index in dropped:
                self.waiting += skips_in(position)
                if skip := dropped[index]:
                    self._count(skip)
            else:
                kept.append(Noted(position, self.waiting) if self.waiting else position)
                self.waiting = []
        if self._bad >= _BAD_ROWS_TO_JUDGE:
            self._check_share()
        return kept

    def attach(self, rows: Rows) -> Rows:
        """Let the first of *rows* carry what is waiting."""
        if not (self.waiting and rows):
            return rows
        return Rows(rows.names, rows.columns, self.survivors(rows.positions, {}))

    def end_pass(self) -> None:
        if self._bad > _BAD_ROWS_FORGIVEN or 0 < self._bad == self._seen:
            self._check_share()

    def state(self) -> dict[str, Any]:
        if not (self._seen or self.waiting):
            return {}
        waiting = [attrs.asdict(skip) for skip in self.waiting]  # type: ignore[arg-type]
        return {"seen": self._seen, "bad": self._bad, "latest": self._latest, "waiting": waiting}

    @classmethod
    def restored(cls, state: dict[str, Any]) -> "Skips":
        skips = cls()
        if state:
            skips._seen, skips._bad, skips._latest = state["seen"], state["bad"], state["latest"]
            skips.waiting = [RowSkipped(**fields) for fields in state["waiting"]]
        return skips

    def _count(self, skip: RowSkipped) -> None:
        self.waiting.append(skip)
        self._bad += 1
        self._latest = f"{skip.stage} failed at {skip.row}: {skip.error}"

    def _check_share(self) -> None:
        if self._bad > config.get_max_bad_share() * self._seen:
            raise PipelineError(
                f"{self._bad} of {self._seen} rows were bad, and on_error='skip' allows a share of "
                f"{config.get_max_bad_share():.0%}. Mend the data or the code, or raise that with "
                f"ds.config.set_max_bad_share(). The latest: {self._latest}"
            )
