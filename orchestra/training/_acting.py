"""The Trainer's policy: logs, evaluates and saves when the control flags say so."""

import math
from collections.abc import Callable
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any

from orchestra import events
from orchestra.checkpoint._store import checkpoint_name
from orchestra.core import SAVE_BEST, watched_metric
from orchestra.support import checks, logger
from orchestra.training import _folder
from orchestra.training._job import Job
from orchestra.training._saving import Saver


class ControlPolicy:
    def __init__(
        self,
        job: Job,
        evaluate: Callable[[], dict[str, Any]],
        save: Callable[[], None] = lambda: None,
        between_steps: Callable[[], None] = lambda: None,
    ) -> None:
        self._job = job
        self._bench = job.bench
        self._hooks = job.bench.hooks
        self._evaluate = evaluate
        self._save = save
        self.between_steps = between_steps
        self.touches_gradients = self._hooks.has_gradient_listeners
        self.reads_loss = self._hooks.has_loss_listeners
        self.reads_outputs = partial(self._hooks.handler._wants, "outputs")

    def act(self) -> None:
        # Each of these runs hooks, which may replace the control.
        self._log_if_due()
        if self._hooks.control.should_evaluate:
            self._job.loop.release_gradients()
            self._judge(self._evaluate())
            self.agree()
        if self._hooks.control.should_save:
            self._save()
            self.agree()

    def agree(self) -> None:
        """Hooks have run, after which several ranks have to settle on what is due."""

    def leaves_epoch(self) -> bool:
        return bool(self._hooks.control.should_epoch_stop)

    def stops(self) -> bool:
        return bool(self._hooks.control.should_training_stop)

    def load_best_model(self, saver: Saver) -> None:
        state = self._bench.fold.state
        best = state.best_model_checkpoint
        if state.best_global_step is not None:
            wanted = checkpoint_name(state.best_global_step)
            if best is None or Path(best).name != wanted:
                instead = "the last model stays" if best is None else f"{best} is loaded instead"
                logger.warning(
                    f"The best evaluation was at step {state.best_global_step}, which was not "
                    f"saved, so {instead}. Save at every evaluation, or use save_strategy='best'."
                )
        if best is not None:
            _folder.verify_on_all(self._bench.process_group, path := saver.locate(best))
            loaded = self._bench.process_group.from_each(lambda: self._job.load_weights(path))
            if kept := sorted(loaded[0]):
                logger.warning(
                    f"{Path(best).name} lacks {kept[0]} and any other weight that was thawed after "
                    "it, so those keep their last values. Use from_pretrained for the best model."
                )
            self._bench.bus.publish(events.BestModelLoaded(name=Path(best).name))

    def _log_if_due(self) -> bool:
        if not (self._hooks.control.should_log and self._bench.fold.progress.unlogged_steps):
            return False
        progress = self._bench.fold.settled()
        logs = {
            "loss": progress.unlogged_loss / progress.unlogged_steps,
            "grad_norm": self._job.loop.gradient_norm,
            "learning_rate": progress.learning_rate,
        }
        self._bench.log(logs, "training")
        return True

    def _judge(self, metrics: dict[str, Any]) -> None:
        args, state = self._bench.args, self._bench.fold.state
        name = watched_metric(args)
        value = metrics.get("eval_loss") if name is None else _watched_value(name, metrics)
        self._job.optimization.after_evaluation(value)
        if name is None or value is None:
            return
        best = state.best_metric
        is_better = best is None or (value > best if args.greater_is_better else value < best)
        is_new_best = is_better and not math.isnan(value)
        if is_new_best:
            step = None if args.save_strategy == "no" else state.global_step
            self._bench.bus.publish(events.BestImproved(value=value, best_global_step=step))
        if args.save_strategy == SAVE_BEST:
            self._hooks.set_flags(should_save=is_new_best)


def _watched_value(name: str, metrics: dict[str, Any]) -> float:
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
