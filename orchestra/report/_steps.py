"""Every finished step of a history, as columns."""

from array import array
from math import nan
from typing import NamedTuple

import numpy as np

from orchestra.journal._history import History
from orchestra.journal._steps import steps_of
from orchestra.report._thinning import Floats


class Steps(NamedTuple):
    numbers: Floats
    losses: Floats
    rates: Floats
    norms: Floats
    """NaN where the norm was not measured."""
    times: Floats
    batches: Floats
    """How many the pipeline had delivered by the end of each step."""

    def taking(self, batches: Floats, set_at: Floats) -> Floats:
        """Return the step that took each batch, or NaN if none has yet.

        It is never one that had ended by the time *set_at*, should the count have started anew.
        """
        places = np.searchsorted(self.batches, batches)
        np.maximum(places, np.searchsorted(self.times, set_at), out=places)
        return np.append(self.numbers, nan)[places]


def read_steps(history: History) -> Steps:
    columns = [array("d") for _ in Steps._fields]
    add_number, add_loss, add_rate, add_norm, add_time, add_count = (c.append for c in columns)
    for number, loss, rate, norm, time, _, batches in steps_of(history):
        add_number(number)
        add_loss(loss)
        add_rate(rate)
        add_norm(nan if norm is None else norm)
        add_time(time)
        add_count(len(batches))
    steps = Steps(*map(np.frombuffer, columns))
    # A journal that begins with a snapshot lacks the earlier steps, which had batches too.
    steps.batches[:1] *= steps.numbers[:1]
    np.cumsum(steps.batches, out=steps.batches)
    return steps
