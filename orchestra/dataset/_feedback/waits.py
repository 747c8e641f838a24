"""Warns of dataset callbacks that would wait for a signal which training can never give."""

from collections.abc import Collection
from itertools import pairwise

from orchestra.dataset._feedback.callbacks import overrides
from orchestra.dataset._feedback.survey import Demand, waited_maps
from orchestra.dataset._plan import Node
from orchestra.support import logger

_MOST_STEPS = 100_000
"""How far into an epoch the advice looks."""


def warn_of_hopeless_waits(plan: Node, accumulation: int, callbacks: Collection[object]) -> None:
    for waited, made in waited_maps(plan):
        name = type(waited).__name__
        if not any(each is waited for each in callbacks):
            logger.warning(
                f"{name} waits for training, but is not among the training callbacks, so it will "
                "time out unless other code signals it. Add that same object to callbacks."
            )
        rows = made(accumulation)
        if waited.step_size < rows and overrides(waited, "sync_step_begin"):
            batches = plan.size()
            doubt = ", or more if a later step takes more rows" if batches is None else ""
            logger.warning(
                f"{name} has step_size={waited.step_size}, but its map has to make {rows} rows "
                "before the first training step, so it will time out. "
                f"Use step_size={_working_step_size(made, accumulation, batches)}{doubt}."
            )


def _working_step_size(made: Demand, accumulation: int, batches: int | None) -> int:
    """Return a step_size under which the map never waits twice between two training steps."""
    steps = _MOST_STEPS if batches is None else -(-batches // accumulation)
    totals = (made(step * accumulation) for step in range(max(1, min(steps, _MOST_STEPS)) + 1))
    size = max(after - before for before, after in pairwise(totals))
    if batches:
        # A wait among the rows that are dropped after the last step would take the signal which
        # the first row of the next epoch needs.
        trained, total = made(steps * accumulation), made(batches + 1)
        while (total - 1) // size * size >= trained:
            size += 1
    return size
