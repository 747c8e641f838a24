"""`LossGuardCallback`."""

import math
from collections import deque
from typing import Any, Literal, get_args

from orchestra.callbacks._base import TrainerCallback, overridable
from orchestra.core import ExportableState, TrainerControl, TrainerState, TrainingArguments
from orchestra.support import checks

Action = Literal["stop", "skip", "rollback"]
Reason = Literal["nan", "infinity", "spike", "gradients"]

_FEWEST_LOSSES = 5
"""Before there are this many, nothing counts as a spike."""


class LossGuardCallback(TrainerCallback, ExportableState):
    """Keeps a step whose loss or gradients are not finite, or whose loss spikes, from the weights.

    Then it stops the run; or skips on to the next step; or rolls back to the last checkpoint, and
    goes on without that step's batches and those of the *lookback* steps before it. It stops
    anyway after *max_skips* skips in a row, or *max_rollbacks* in all.

    A spike is a loss of more than *spike_factor* times the largest of the last *window*.
    """

    def __init__(
        self,
        action: Action = "stop",
        *,
        spike_factor: float | None = 10.0,
        window: int = 100,
        max_skips: int = 10,
        max_rollbacks: int = 5,
        lookback: int = 0,
    ) -> None:
        if action not in get_args(Action):
            raise ValueError(f"action must be one of {list(get_args(Action))}, but got {action!r}.")
        self.action = action
        if spike_factor is not None:
            spike_factor = checks.number("spike_factor", spike_factor, 1, math.inf)
        self.spike_factor = spike_factor
        self.window = checks.whole("window", window, _FEWEST_LOSSES)
        self.max_skips = checks.whole("max_skips", max_skips, 1)
        self.max_rollbacks = checks.whole("max_rollbacks", max_rollbacks, 1)
        self.lookback = checks.whole("lookback", lookback, 0)
        self._losses: deque[float] = deque()
        self._faults_in_a_row = 0

    @overridable
    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if state.global_step == 0:
            self._losses, self._faults_in_a_row = deque(), 0

    def state(self) -> dict[str, Any]:
        names = ("action", "spike_factor", "window", "max_skips", "max_rollbacks", "lookback")
        return {
            "args": {name: getattr(self, name) for name in names},
            "attributes": {"_losses": self._losses, "_faults_in_a_row": self._faults_in_a_row},
        }

    def _judge(self, loss: float, gradients_are_finite: bool) -> Reason | None:
        """Return what is wrong with a step. A sound one's loss is remembered."""
        reason = self._fault_of(loss) or (None if gradients_are_finite else "gradients")
        self._faults_in_a_row = self._faults_in_a_row + 1 if reason else 0
        if not reason:
            self._losses.append(loss)
            while len(self._losses) > self.window:
                self._losses.popleft()
        return reason

    def _fault_of(self, loss: float) -> Reason | None:
        if not math.isfinite(loss):
            return "nan" if math.isnan(loss) else "infinity"
        if self.spike_factor is None or len(self._losses) < _FEWEST_LOSSES:
            return None
        # Against the largest, and not a mean, since small batches' losses have a long tail.
        top, size = max(self._losses), max(map(abs, self._losses))
        return "spike" if size and loss - top > (self.spike_factor - 1) * size else None
