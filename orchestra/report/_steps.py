"""Every finished step of a history, as columns of numbers."""

from array import array
from math import nan

import numpy as np

from orchestra.journal import StepLine
from orchestra.report._series import Floats, Series


class Steps:
    def __init__(self) -> None:
        self.numbers, self.times, self.norms = array("d"), array("d"), array("d")
        self.losses, self.rates = Series(thins=False), Series(thins=False)
        """A step without a loss or a rate is no point on that curve."""
        self._batches = array("d")
        """How many had been delivered by the end of each step."""
        self._delivered = 0

    def add(self, lines: list[StepLine]) -> None:
        ends = []
        for line in lines:
            self._delivered += len(line.data.batches)
            if (number := line.ended_step) is not None:
                ends.append(line.data)
                self.numbers.append(number)
                self.times.append(line.time)
                self._batches.append(self._delivered)
        self.norms.fromlist([nan if each.grad_norm is None else each.grad_norm for each in ends])
        with_loss = [each for each in ends if each.loss is not None]
        self.losses.extend([each.step for each in with_loss], [each.loss for each in with_loss])
        with_rate = [each for each in ends if each.learning_rate is not None]
        self.rates.extend(
            [each.step for each in with_rate], [each.learning_rate for each in with_rate]
        )

    def taking(self, batches: Floats, set_at: Floats) -> Floats:
        """Return the step that took each batch, counted from 1, or NaN if none has yet.

        It is never one that had ended by the time *set_at*, should the count have started anew.
        """
        if not self.numbers:
            return np.full(len(batches), np.nan)
        # A journal that begins with a snapshot lacks the earlier steps, which had batches too.
        unrecorded = (self.numbers[0] - 1) * self._batches[0]
        places = np.searchsorted(self._batches, batches - unrecorded)
        np.maximum(places, np.searchsorted(self.times, set_at), out=places)
        taken = np.asarray(self.numbers).take(places, mode="clip")
        return np.where(places < len(self.numbers), taken, np.nan)
