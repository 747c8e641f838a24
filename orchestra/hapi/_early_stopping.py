"""`EarlyStopping`."""

import math
from typing import Any

import numpy as np

from orchestra.core import ExportableState
from orchestra.hapi._callback import Callback, Logs, overridable
from orchestra.support import logger
from orchestra.support.checks import number, suggestion, whole


class EarlyStopping(Callback, ExportableState):
    """Stops after *patience* evaluations in a row (at least one) gain no more than *min_delta*.

    *monitor* is a metric's name, or "loss" for the summed losses, averaged over the evaluation's
    rows. *mode* is "min", "max", or "auto", which is "max" only if the name contains "acc".

    `best` is the value at the last gain, and `evaluations_without_gain` counts from there. Both
    are checkpointed, so a resume does not reset them.
    """

    def __init__(
        self, monitor: str = "loss", patience: int = 0, min_delta: float = 0.0, mode: str = "auto"
    ) -> None:
        if not isinstance(monitor, str):
            raise TypeError(f"monitor must be the name of a metric, but got {monitor!r}.")
        if mode not in ("auto", "min", "max"):
            raise ValueError(f"mode must be 'auto', 'min' or 'max', but got {mode!r}.")
        self.monitor = monitor
        self.patience = whole("patience", patience, 0)
        self.min_delta = number("min_delta", min_delta)
        self.mode = mode
        self.best: float | None = None
        self.evaluations_without_gain = 0
        # Not exported: a resume repeats an unfinished evaluation from its start.
        self._loss_sum = 0.0
        self._rows = 0

    @overridable
    def on_train_begin(self, logs: Logs | None = None) -> None:
        self.best, self.evaluations_without_gain = None, 0

    @overridable
    def on_eval_begin(self, logs: Logs | None = None) -> None:
        self._loss_sum, self._rows = 0.0, 0

    @overridable
    def on_eval_batch_end(self, step: int, logs: Logs | None = None) -> None:
        if self.monitor == "loss" and logs and "loss" in logs:
            rows = logs.get("batch_size", 1)
            if rows:  # the mean loss of no rows is NaN
                self._loss_sum += self._value_in(logs) * rows
                self._rows += rows

    @overridable
    def on_eval_end(self, logs: Logs | None = None) -> None:
        value = float(self._loss_sum / self._rows) if self._rows else self._value_in(logs or {})
        self._loss_sum, self._rows = 0.0, 0
        if self._is_gain(value):
            self.best, self.evaluations_without_gain = value, 0
            return
        self.evaluations_without_gain += 1
        if self.evaluations_without_gain >= self.patience and self.model is not None:
            self.model.stop_training = True

    @overridable
    def on_train_end(self, logs: Logs | None = None) -> None:
        if self.best is None and not self.evaluations_without_gain:
            logger.warning(
                "EarlyStopping saw no evaluation, so it had nothing to judge. Give fit eval_data."
            )

    def state(self) -> dict[str, Any]:
        return {
            "args": {
                "monitor": self.monitor,
                "patience": self.patience,
                "min_delta": self.min_delta,
                "mode": self.mode,
            },
            "attributes": {
                "best": self.best,
                "evaluations_without_gain": self.evaluations_without_gain,
            },
        }

    def _value_in(self, logs: Logs) -> float:
        if self.monitor not in logs:
            names = [name for name in logs if name not in ("batch_size", "step")]
            hint = suggestion(self.monitor, names) or " Set monitor to one of them."
            raise ValueError(
                f"EarlyStopping watches {self.monitor!r}, but the evaluation gave {names}."
                + (hint if names else " It needs rows, and a loss or metrics from Model.prepare.")
            )
        values = np.asarray(logs[self.monitor])
        has_right_size = values.size >= 1 if self.monitor == "loss" else values.size == 1
        if values.dtype.kind not in "biuf" or not has_right_size:
            raise TypeError(
                f"EarlyStopping needs one number as {self.monitor!r}, not "
                f"{logs[self.monitor]!r:.80}."
            )
        return float(sum(values.ravel().tolist()))

    def _is_gain(self, value: float) -> bool:
        maximises = self.mode == "max" or (self.mode == "auto" and "acc" in self.monitor.lower())
        sign = 1 if maximises else -1
        best = -math.inf if self.best is None else sign * self.best
        return sign * value - best > self.min_delta  # false for NaN
