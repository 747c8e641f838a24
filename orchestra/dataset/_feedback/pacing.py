"""How far workers may run ahead of the consumer, behind a knob or a dataset callback.

A row gets the knob values of the batch that a serial run would make it for. A stage can work
ahead only if the plan tells which batch that is. Otherwise it shares out just the rows that it has
been asked for.
"""

import attrs

from orchestra.dataset._feedback.knob import KnobSchedule


@attrs.frozen
class Pace:
    rows_per_batch: int | None = None
    """How many of the stage's rows each delivered batch takes. None forbids working ahead."""
    lag: int = 0


class Pacer:
    """Distances count from the first row that the stage has not handed on."""

    def __init__(self, pace: Pace, knobs: KnobSchedule) -> None:
        self._pace = pace
        self._knobs = knobs
        self._serving = (0, 0)
        self._handed_on = 0
        self.request_rows = 1
        """About how many rows there are to share out at a time."""

    def begin_request(self, count: int) -> None:
        if (serving := (self._knobs.epochs_ended, self._knobs.batch)) != self._serving:
            self._serving, self._handed_on = serving, 0
        self.request_rows = self._pace.rows_per_batch or count

    def count(self, rows: int) -> None:
        self._handed_on += rows

    def allowance(self, distance: int, demand: int) -> tuple[int, int]:
        """Return the batch of the row at *distance*, and how many rows may be read from there."""
        size, batch = self._pace.rows_per_batch, self._knobs.batch
        if size is None:
            return batch, max(0, demand - distance)
        ahead, into_batch = divmod(self._handed_on + distance, size)
        assert distance or not ahead, "a batch took more rows than its plan says"
        is_settled = batch + ahead <= self._knobs.requested + self._pace.lag
        return batch + ahead, size - into_batch if is_settled else 0
