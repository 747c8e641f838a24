"""The routine events of a step, which share one line of the journal.

The line's `order` has a letter for each event. If another event comes between them, the step
takes two lines.
"""

from collections.abc import Iterator
from typing import Any

import msgspec

from orchestra import events

BATCH = "b"
BEGIN = "s"
END = "e"
MARKS: dict[type, str] = {
    events.StepBegan: BEGIN,
    events.SubstepEnded: "u",
    events.GradientsReady: "g",
    events.OptimizerStepped: "o",
}
UPDATE = MARKS[events.GradientsReady] + MARKS[events.OptimizerStepped]
"""What every finished step went through. The loop publishes these only if someone listens."""
_MARKED = {letter: cls for cls, letter in MARKS.items()}


# Structs are built and encoded several times as fast as dicts.
class StepPart(msgspec.Struct, gc=False):
    step: int | None
    order: str
    batches: list[tuple[Any, ...]]
    """For each batch: `first`, `count`, and `positions` if it has those."""


class FinishedStep(StepPart, gc=False):
    epoch: float
    loss: float
    learning_rate: float
    grad_norm: float | None


class StepLine(msgspec.Struct, gc=False):
    seq: int
    kind: str
    time: float
    data: StepPart


def expand(data: dict[str, Any]) -> Iterator[events.Event]:
    batches = iter(data["batches"])
    for letter in data["order"]:
        if letter == BATCH:
            first, count, *listed = next(batches)
            positions = tuple(listed[0]) if listed else None
            yield events.BatchDelivered(first=first, count=count, positions=positions)
        elif letter == END:
            yield events.StepEnded(
                step=data["step"],
                epoch=data["epoch"],
                loss=data["loss"],
                learning_rate=data["learning_rate"],
                grad_norm=data["grad_norm"],
            )
        else:
            yield _MARKED[letter](step=data["step"])
