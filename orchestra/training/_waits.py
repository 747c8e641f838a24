"""Warns of dataset callbacks that would wait for a signal which training can never give."""

from collections.abc import Collection

from orchestra.core._logging import logger
from orchestra.dataset._feedback.survey import waited_maps
from orchestra.dataset._plan import Node


def warn_of_hopeless_waits(plan: Node, accumulation: int, callbacks: Collection[object]) -> None:
    for waited, rows in waited_maps(plan, accumulation):
        name = type(waited).__name__
        if not any(each is waited for each in callbacks):
            logger.warning(
                f"{name} waits for training, but is not among the training callbacks, so it will "
                "time out unless other code signals it. Add that same object to callbacks."
            )
        if waited.step_size < rows:
            logger.warning(
                f"{name} has step_size={waited.step_size}, but its map has to make {rows} rows "
                f"before the first training step, so it will time out. Use step_size={rows}."
            )
