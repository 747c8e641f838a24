"""Every finished step of a history, as columns of numbers."""

from itertools import accumulate, compress
from typing import Any

import numpy as np

from orchestra.journal._step_line import BATCH, END
from orchestra.journal._steps import StepLine
from orchestra.report._thinning import Floats


class Steps:
    def __init__(self) -> None:
        self._table = np.empty((6, 1024))
        self._delivered = 0
        self._show(0)

    def add(self, lines: list[StepLine]) -> None:
        orders = [line.data.order for line in lines]
        counts = [order.count(BATCH) for order in orders]
        is_end = [order[-1:] == END for order in orders]
        _, *delivered = accumulate(counts, initial=self._delivered)
        self._delivered += sum(counts)
        ends = list(compress(lines, is_end))
        start, stop = len(self.numbers), len(self.numbers) + len(ends)
        if stop > self._table.shape[1]:
            held, self._table = self._table, np.empty((6, 2 * stop))
            self._table[:, :start] = held[:, :start]
        columns: list[Any] = [
            [line.data.step for line in ends],
            [line.data.loss for line in ends],
            [line.data.learning_rate for line in ends],
            [np.nan if line.data.grad_norm is None else line.data.grad_norm for line in ends],
            [line.time for line in ends],
            list(compress(delivered, is_end)),
        ]
        self._table[:, start:stop] = columns
        self._show(stop)

    def taking(self, batches: Floats, set_at: Floats) -> Floats:
        """Return the step that took each batch, counted from 1, or NaN if none has yet.

        It is never one that had ended by the time *set_at*, should the count have started anew.
        """
        if not len(self.numbers):
            return np.full(len(batches), np.nan)
        # A journal that begins with a snapshot lacks the earlier steps, which had batches too.
        unrecorded = (self.numbers[0] - 1) * self._batches[0]
        places = np.searchsorted(self._batches, batches - unrecorded)
        np.maximum(places, np.searchsorted(self.times, set_at), out=places)
        return np.where(places < len(self.numbers), self.numbers.take(places, mode="clip"), np.nan)

    def _show(self, count: int) -> None:
        columns: list[Floats] = list(self._table[:, :count])
        self.numbers, self.losses, self.rates, self.norms, self.times, self._batches = columns
