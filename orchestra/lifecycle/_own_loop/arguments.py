"""The arguments and the callbacks of a loop of one's own."""

import dataclasses
import math
import os
from collections.abc import Iterable
from typing import Any

from orchestra.callbacks import (
    CallbackOrClass,
    EarlyStoppingCallback,
    HookAdapter,
    LossGuardCallback,
    TrainerCallback,
    standard_handler,
)
from orchestra.core import SAVE_BEST, RunCallback, TrainingArguments
from orchestra.dataset import config
from orchestra.distributed import ProcessGroup
from orchestra.support import checks, logger

_NAMES = (
    *("max_steps", "seed", "full_determinism", "ddp_timeout", "on_divergence"),
    *("logging_strategy", "logging_steps", "logging_first_step"),
    *("disable_tqdm", "report_to", "run_name"),
    *("save_strategy", "save_steps", "save_total_limit", "save_async"),
    *("save_every_seconds", "time_limit_seconds"),
    *("load_best_model_at_end", "metric_for_best_model", "greater_is_better"),
)
_OF_EVALUATIONS = ("eval_strategy", "eval_steps", "eval_delay")
_HOOKS_INSIDE_A_STEP = ("on_substep_end", "on_pre_optimizer_step", "on_optimizer_step")


class _OwnArguments(TrainingArguments):
    def _take_own_gpu(self) -> None:
        """The script chooses its devices."""

    def to_dict(self) -> dict[str, Any]:
        """The journal and the trackers are not to show a learning rate that nothing used."""
        kept = ("output_dir", *_NAMES, *_OF_EVALUATIONS)
        return {name: value for name, value in super().to_dict().items() if name in kept}


def set_up(
    output_dir: str | os.PathLike[str],
    callbacks: Iterable[CallbackOrClass] | None,
    given: dict[str, Any],
) -> tuple[HookAdapter, ProcessGroup]:
    args = _arguments(output_dir, given)
    handler = standard_handler(args, callbacks, None, None, None, None)
    for callback in handler.callbacks:
        is_run_style = isinstance(callback, RunCallback) and not isinstance(
            callback, TrainerCallback
        )
        if is_run_style or isinstance(callback, LossGuardCallback):
            raise TypeError(
                f"{type(callback).__name__} works only in a Trainer or a hapi.Model, which take "
                "the steps themselves. Remove it, or do its work in the loop."
            )
        if isinstance(callback, EarlyStoppingCallback) and args.metric_for_best_model is None:
            args = _arguments(output_dir, {**given, "metric_for_best_model": "loss"})
    for hook in _HOOKS_INSIDE_A_STEP:
        for callback in handler._overriding(hook):
            logger.warning(
                f"{type(callback).__name__}.{hook} is never called, since a LiveRun does not see "
                "inside a step. Do that in the loop."
            )
    ranks = ProcessGroup()
    if args.world_size > 1:
        from orchestra.distributed.torch_group import join

        ranks = join(dataclasses.replace(args, use_cpu=True))  # the script chooses its devices
    return HookAdapter(handler, args, ranks), ranks


def _arguments(output_dir: Any, given: dict[str, Any]) -> TrainingArguments:
    for name in given.keys() - set(_NAMES):
        hint = checks.suggestion(name, _NAMES) or " Remove it."
        if name == "rank_invariant":
            hint = " Only a Trainer has the same bits on any number of ranks. Use that instead."
        elif name in TrainingArguments.__dataclass_fields__:
            hint = " Your loop sees to that itself, so remove it."
        raise TypeError(f"LiveRun has no argument {name!r}.{hint}")
    defaults: dict[str, Any] = {"seed": config._iterator_seed(TrainingArguments.seed)}
    if given.get("save_strategy") == SAVE_BEST:
        defaults["metric_for_best_model"] = "loss"
    if given.get("save_strategy") == "no" and given.get("load_best_model_at_end"):
        raise ValueError("load_best_model_at_end needs saves, but save_strategy is 'no'. Set one.")
    for name in ("logging_steps", "save_steps"):
        if 0 < checks.number(name, given.get(name, 1)) < 1:
            raise ValueError(
                f"{name} is a fraction, but a LiveRun does not know its length in advance. "
                "Give a number of steps."
            )
    # Callbacks see that there are evaluations, and the endless delay leaves their time to the loop.
    strategy = "epoch" if given.get("save_strategy") == "epoch" else "steps"
    evaluations = dict(zip(_OF_EVALUATIONS, (strategy, 1, math.inf), strict=True))
    return _OwnArguments(output_dir, **{**defaults, **given, **evaluations})
