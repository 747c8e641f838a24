"""The routine events of a step, which share one line of the journal.

The line's `order` has a letter for each event. If another event comes between them, the step
takes two lines.
"""

from functools import lru_cache
from typing import Annotated, Any

from msgspec import UNSET, Meta, Struct
from msgspec.structs import asdict

from orchestra import events
from orchestra.disk.untrusted import Count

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

Time = Annotated[float, Meta(ge=0, le=1e11)]
"""When a line was written, in seconds since 1970."""
_Position = Annotated[int, Meta(ge=0)]
_RESULT = ("step", "epoch", "loss", "learning_rate", "grad_norm")
_UNLESS_ENDED: Any = UNSET


# Structs are built, encoded and decoded several times as fast as dicts.
class Batch(Struct, array_like=True, forbid_unknown_fields=True, gc=False):
    first: _Position
    count: Count
    positions: tuple[_Position, ...] | None = None


class StepPart(Struct, gc=False, omit_defaults=True):
    step: Count | None
    order: str
    batches: list[Batch]
    epoch: float = _UNLESS_ENDED
    loss: float | None = _UNLESS_ENDED
    learning_rate: float | None = _UNLESS_ENDED
    grad_norm: float | None = _UNLESS_ENDED
    batch_digest: Count | None = None
    weights_digest: Count | None = None


class StepLine(Struct, gc=False):
    seq: Count
    kind: str
    time: Time
    data: StepPart

    def check(self) -> None:
        """Raise ValueError unless the fields, each of which has its type, fit together."""
        data = self.data
        if _batch_count(data.order) != len(data.batches):
            raise ValueError("its order does not fit its batches")
        if data.step is None and data.order.strip(BATCH):
            raise ValueError("it lacks its step")
        if data.order[-1] == END and (
            data.epoch is _UNLESS_ENDED
            or data.loss is _UNLESS_ENDED
            or data.learning_rate is _UNLESS_ENDED
            or data.grad_norm is _UNLESS_ENDED
        ):
            raise ValueError("it lacks a part of the step's result")

    @property
    def ended_step(self) -> int | None:
        """The step whose end is in this line, if one is."""
        return self.data.step if self.data.order[-1] == END else None

    def events(self) -> list[events.Event]:
        data: Any = self.data
        found: list[events.Event] = []
        batches = iter(data.batches)
        for letter in data.order:
            if letter == BATCH:
                found.append(events.BatchDelivered(**asdict(next(batches))))
            elif letter == END:
                found.append(events.StepEnded(**{name: getattr(data, name) for name in _RESULT}))
            else:
                found.append(_MARKED[letter](step=data.step))
        return found


@lru_cache(maxsize=256)
def _batch_count(order: str) -> int | None:
    """Return None for an order that no step has."""
    is_valid = order and order.lstrip(BATCH + "".join(_MARKED)) in ("", END)
    return order.count(BATCH) if is_valid else None
