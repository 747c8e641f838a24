"""The steps whose loss stands out from their neighbours', and the rows that they share."""

from collections.abc import Iterable

import attrs
import numpy as np

from orchestra.journal import History, interpreting
from orchestra.runs._outliers import outliers_of
from orchestra.runs._rows import RowTracer, SourceRow


@attrs.frozen(kw_only=True)
class Spike:
    step: int
    loss: float
    usual_loss: float | None
    """The median of the steps around it. A loss that is not finite has none."""
    rows: list[SourceRow]


def worst_steps(history: History, count: int) -> list[Spike]:
    """Return up to *count* spikes, worst first."""
    numbers = (n for s in history.steps() if s.loss is not None for n in (s.number, s.loss))
    with interpreting(history.folder):
        table = np.fromiter(numbers, np.float64).reshape(-1, 2)
    tracer, spikes = RowTracer(history), []
    for outlier in outliers_of(table[:, 1], count):
        step, loss = int(table[outlier.at, 0]), float(table[outlier.at, 1])
        rows = tracer.rows_of_step(step)
        spikes.append(Spike(step=step, loss=loss, usual_loss=outlier.usual, rows=rows))
    return spikes


def shared_rows(spikes: Iterable[Spike]) -> list[tuple[SourceRow, list[int]]]:
    """Return each row that is in several of the spikes, with their steps, most frequent first."""
    found: dict[tuple[int, str, int], tuple[SourceRow, set[int]]] = {}
    for spike in spikes:
        for row in spike.rows:
            found.setdefault((row.source, row.file or "", row), (row, set()))[1].add(spike.step)
    shared = [(row, sorted(steps)) for row, steps in found.values() if len(steps) > 1]
    return sorted(shared, key=lambda each: -len(each[1]))
