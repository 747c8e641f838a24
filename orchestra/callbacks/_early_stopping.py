"""`EarlyStoppingCallback`."""

import math
from numbers import Real
from typing import Any

from orchestra.callbacks._base import TrainerCallback, overridable
from orchestra.core import (
    ExportableState,
    TrainerControl,
    TrainerState,
    TrainingArguments,
    watched_metric,
)
from orchestra.support import logger


class EarlyStoppingCallback(TrainerCallback, ExportableState):
    """Stops training once `metric_for_best_model` has stopped improving.

    Its counter is checkpointed, so a resume does not reset it.

    Args:
        early_stopping_patience: Stop after this many evaluations in a row without a gain.
        early_stopping_threshold: A gain over the best value has to be larger than this.

    Raises:
        AssertionError: When training begins, if there are no evaluations or no metric to watch.

    Examples:
        >>> import orchestra
        >>> stopping = orchestra.EarlyStoppingCallback(early_stopping_patience=2)
        >>> best = {"metric_for_best_model": "loss", "load_best_model_at_end": True}
        >>> with orchestra.LiveRun("runs/early", {}, callbacks=[stopping], **best) as run:
        ...     for step in run.steps(100):
        ...         run.log_evaluation(loss=abs(step - 3))
        {...}
        >>> run.state.best_global_step, run.state.global_step
        (3, 5)
    """

    def __init__(
        self, early_stopping_patience: int = 1, early_stopping_threshold: float | None = 0.0
    ) -> None:
        self.early_stopping_patience = early_stopping_patience
        self.early_stopping_threshold = early_stopping_threshold
        self.early_stopping_patience_counter = 0

    @overridable
    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if args.metric_for_best_model is None:
            raise AssertionError(
                "EarlyStoppingCallback has nothing to watch. Set metric_for_best_model."
            )
        if args.eval_strategy == "no":
            raise AssertionError(
                "EarlyStoppingCallback needs evaluations. Set eval_strategy to 'steps' or 'epoch'."
            )
        if not args.load_best_model_at_end:
            logger.warning(
                "EarlyStoppingCallback is used without load_best_model_at_end, so training will "
                "end with the last model, not the best one."
            )

    @overridable
    def on_evaluate(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        metrics: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        name = watched_metric(args)
        value = (metrics or {}).get(name or "")
        if value is None:
            logger.warning(
                f"EarlyStoppingCallback ignores this evaluation: it has no metric {name!r}, "
                f"only {sorted(metrics or {})}."
            )
            return
        if not isinstance(value, Real):
            raise TypeError(
                f"EarlyStoppingCallback needs one number as {name!r}, not {value!r:.80}."
            )
        if self._is_gain(float(value), state.best_metric, bool(args.greater_is_better)):
            self.early_stopping_patience_counter = 0
        else:
            self.early_stopping_patience_counter += 1
        if self.early_stopping_patience_counter >= self.early_stopping_patience:
            control.should_training_stop = True

    def state(self) -> dict[str, Any]:
        return {
            "args": {
                "early_stopping_patience": self.early_stopping_patience,
                "early_stopping_threshold": self.early_stopping_threshold,
            },
            "attributes": {"early_stopping_patience_counter": self.early_stopping_patience_counter},
        }

    def _is_gain(self, value: float, best: float | None, greater_is_better: bool) -> bool:
        if best is None:
            return not math.isnan(value)
        gain = value - best if greater_is_better else best - value
        return gain > max(0.0, self.early_stopping_threshold or 0.0)
