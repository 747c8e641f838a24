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
    """Drops the update of a step whose loss spikes, or whose loss or gradients are not finite.

    Args:
        action: What happens next. `"stop"` ends the run. `"skip"` goes on with the next step.
            `"rollback"` returns to the last checkpoint, and goes on without that step's batches.
        spike_factor: A spike is a loss of more than this many times the largest recent one. None
            turns that test off.
        window: How many accepted losses count as recent.
        max_skips: After this many skips in a row, the next bad step stops the run.
        max_rollbacks: After this many rollbacks in all, the next bad step stops the run.
        lookback: A rollback also drops the batches of this many steps before the bad one.

    Raises:
        ValueError: *action* is unknown, or a number is out of range.

    Examples:
        >>> import orchestra
        >>> result = orchestra.Trainer(
        ...     orchestra.NumpyModel({}, lambda params, batch, rng: (batch["x"].mean(), {})),
        ...     orchestra.TrainingArguments("runs/nan", num_train_epochs=1),
        ...     train_dataset=[{"x": 1.0}] * 31 + [{"x": float("nan")}],
        ...     callbacks=[orchestra.LossGuardCallback("skip")],
        ... ).train()
        {...'train_loss': ...}
        >>> [rejected] = orchestra.Run("runs/nan").events(orchestra.events.StepRejected)
        >>> 31 in rejected.rows
        True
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
