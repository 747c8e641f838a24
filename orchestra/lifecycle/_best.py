"""The best model: judges evaluations, and finds its checkpoint."""

import math
from numbers import Real
from pathlib import Path
from typing import Any

from orchestra import events
from orchestra.callbacks import HookAdapter
from orchestra.checkpoint import checkpoint_name
from orchestra.core import SAVE_BEST, Fold, TrainingArguments, located, relative, watched_metric
from orchestra.support import checks, logger


def watched_value(args: TrainingArguments, metrics: dict[str, Any]) -> float | None:
    """Return the metric that decides the best model; without one, any loss."""
    if (name := watched_metric(args)) is None:
        return metrics.get("eval_loss")
    if name not in metrics:
        raise KeyError(
            f"metric_for_best_model asks for {name!r}, but the evaluation gave {list(metrics)}."
            f"{checks.suggestion(name, metrics)}"
        )
    if not isinstance(metrics[name], Real):
        raise TypeError(
            f"metric_for_best_model asks for {name!r}, which is {metrics[name]!r:.80}. "
            "Make compute_metrics return one number for it."
        )
    return float(metrics[name])


def judge(hooks: HookAdapter, value: float | None) -> bool:
    """Publish a new best, and tell whether *value* is one."""
    args, state = hooks.args, hooks.fold.state
    if args.metric_for_best_model is None or value is None:
        return False
    best = state.best_metric
    is_better = best is None or (value > best if args.greater_is_better else value < best)
    if is_new_best := is_better and not math.isnan(value):
        step = None if args.save_strategy == "no" else state.global_step
        hooks.bus.publish(events.BestImproved(value=value, best_global_step=step))
    if args.save_strategy == SAVE_BEST:
        hooks.set_flags(should_save=is_new_best)
    return is_new_best


def best_folder(fold: Fold, run_folder: Path) -> Path | None:
    """Return what `load_best_model_at_end` loads, whatever the working directory is now."""
    best, step = fold.state.best_model_checkpoint, fold.state.best_global_step
    if step is not None and (best is None or Path(best).name != checkpoint_name(step)):
        instead = "the last model stays" if best is None else f"{best} is loaded instead"
        logger.warning(
            f"The best evaluation was at step {step}, which was not saved, so {instead}. "
            "Save at every evaluation, or use save_strategy='best'."
        )
    path = located(relative(best, fold.run_folder), str(run_folder))
    return None if path is None else Path(path)
