"""The steps whose loss stands out from their neighbours', and the rows that they share."""

import heapq
import math
from bisect import bisect_left, insort
from collections import deque
from collections.abc import Iterable, Iterator

import attrs

from orchestra.journal._history import History
from orchestra.journal._steps import Step, steps_of
from orchestra.runs._rows import RowTracer, SourceRow

_NEIGHBOURS = 25  # on each side
# Where the loss is flat, the least wobble would otherwise stand out without bound.
_LEAST_RELATIVE_SPREAD = 0.01
_LEAST_SPREAD = 1e-12

_Scored = tuple[float, float | None, Step]


@attrs.frozen(kw_only=True)
class Spike:
    step: int
    loss: float
    usual_loss: float | None
    """The median of the steps around it. A loss that is not finite has none."""
    score: float
    """How far above that it lies, in interquartile ranges of those steps."""
    rows: list[SourceRow]


def worst_steps(history: History, count: int) -> list[Spike]:
    """Return up to *count* spikes, worst first, in one pass and constant memory."""
    raised = (scored for scored in _scored(steps_of(history)) if scored[0] > 0)
    tracer = RowTracer(history)
    return [
        Spike(
            step=step.step,
            loss=step.loss,
            usual_loss=usual,
            score=score,
            rows=tracer.rows_of(step.segment, step.batches),
        )
        for score, usual, step in heapq.nlargest(count, raised, key=lambda scored: scored[0])
    ]


def shared_rows(spikes: Iterable[Spike]) -> list[tuple[SourceRow, list[int]]]:
    """Return each row that is in several of the spikes, with their steps, most frequent first."""
    found: dict[tuple[int, str, int], tuple[SourceRow, set[int]]] = {}
    for spike in spikes:
        for row in spike.rows:
            found.setdefault((row.source, row.file or "", row), (row, set()))[1].add(spike.step)
    shared = [(row, sorted(steps)) for row, steps in found.values() if len(steps) > 1]
    return sorted(shared, key=lambda each: -len(each[1]))


def _scored(steps: Iterable[Step]) -> Iterator[_Scored]:
    window: deque[float] = deque()
    ordered: list[float] = []
    waiting: deque[Step] = deque()
    was_finite = True
    for step in steps:
        if is_finite := math.isfinite(step.loss):
            window.append(step.loss)
            insort(ordered, step.loss)
            waiting.append(step)
            if len(window) > 2 * _NEIGHBOURS + 1:
                del ordered[bisect_left(ordered, window.popleft())]
            if len(waiting) > _NEIGHBOURS:
                yield _against(ordered, waiting.popleft())
        elif was_finite:  # the NaNs that follow the first say nothing about their own rows
            yield math.inf, None, step
        was_finite = is_finite
    for step in waiting:
        yield _against(ordered, step)


def _against(ordered: list[float], step: Step) -> _Scored:
    last = len(ordered) - 1
    usual = ordered[last // 2]
    spread = ordered[3 * last // 4] - ordered[last // 4]
    spread = max(spread, _LEAST_RELATIVE_SPREAD * abs(usual), _LEAST_SPREAD)
    return (step.loss - usual) / spread, usual, step
