"""What the loop publishes on behalf of a `LossGuardCallback`."""

from typing import Literal

import attrs

from orchestra.events._base import builtin
from orchestra.events._comparing import comparable
from orchestra.events._training import TrainingEvent


@builtin("guard.step_rejected")
class StepRejected(TrainingEvent):
    """The update of *step* is dropped, and its loss stays out of the logged means.

    *rows* are its source rows. *sources* and *files* say, for each of those, where it is from.
    """

    step: int
    loss: float = attrs.field(eq=comparable)
    reason: Literal["nan", "infinity", "spike", "gradients"]
    action: Literal["stop", "skip", "rollback"]
    rows: list[int]
    sources: list[int]
    files: list[str | None]


@builtin("guard.rolled_back")
class RolledBack(StepRejected):
    """The run has come back to its checkpoint of *to_step*, from a rejected *step*.

    It goes on without the batches for the *dropped* steps, from 0, of the epoch *epoch_index*.
    """

    to_step: int
    epoch_index: int
    dropped: list[int]


@builtin("guard.batches_dropped")
class BatchesDropped(TrainingEvent):
    """A step's worth of batches was passed over, as a `RolledBack` had said."""

    epoch_index: int
    index: int
