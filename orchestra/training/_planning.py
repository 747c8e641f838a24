"""Works out a run's length and intervals."""

import math
from typing import Any

from orchestra.core import TrainingArguments, batches_a_step
from orchestra.dataset.internal import Batch
from orchestra.training._batches import Batches


def check_not_empty(name: str, batches: Batches) -> None:
    plan = batches._plan
    if plan.size() == 0:
        rows = next(plan.walk()).size()
        remedy = "Use a smaller batch size, or keep the last batch." if rows else "Give it rows."
        cause = f"its {rows} rows do not fill one batch" if rows else "it has no rows"
        raise ValueError(f"{name} is empty: {cause}. {remedy}")


def check_finite(name: str, batches: Batches) -> Batches:
    check_not_empty(name, batches)
    if batches._plan.is_endless():
        raise ValueError(f"{name} is endless, so it cannot be evaluated. Remove its repeat().")
    return batches


def check_length_is_known(args: TrainingArguments, batches: Batches) -> None:
    if args.max_steps <= 0 and batches._planned_count() is None:
        raise ValueError(
            "train_dataset has no length, so the schedule has no end: streams, files and filters "
            "are never read just to be counted. Set max_steps."
        )


def _check_global_batch(args: TrainingArguments, batches: Batches) -> None:
    if args.global_train_batch_size is None or batches.batch_size is not None:
        return
    sizes = [
        each.fixed_size()
        if isinstance(each, Batch)
        else getattr(getattr(each, "stream", None), "batch_size", None)  # a DataLoader's
        for each in batches._plan.walk()
    ]
    known = [each for each in sizes if isinstance(each, int)]
    if known and args.per_device_train_batch_size not in known:
        raise ValueError(
            f"train_dataset has its own batches, of {known[-1]} rows, but global_train_batch_size "
            f"counts on per_device_train_batch_size={args.per_device_train_batch_size}. Set that "
            f"to {known[-1]}."
        )


def plan_run(args: TrainingArguments, batches: Batches) -> dict[str, Any]:
    """Return the fields of `TrainBegan`."""
    check_length_is_known(args, batches)
    check_not_empty("train_dataset", batches)
    _check_global_batch(args, batches)
    # A stream's epochs cannot be counted in advance, but each takes at least one step.
    max_steps = epochs = args.max_steps
    batch_count = batches._plan.size() if max_steps > 0 else batches._planned_count()
    if batch_count is not None:
        steps_per_epoch = -(-batch_count // batches_a_step(args))
        if max_steps <= 0:
            max_steps = math.ceil(args.num_train_epochs * steps_per_epoch)
            epochs = math.ceil(args.num_train_epochs)
        elif not batches._plan.gained_length():  # files may be shorter in a later epoch
            epochs = -(-max_steps // steps_per_epoch)

    def resolved(interval: float) -> int:
        return math.ceil(max_steps * interval) if 0 < interval < 1 else int(interval)

    return {
        "max_steps": max_steps,
        "num_train_epochs": epochs,
        "logging_steps": resolved(args.logging_steps),
        "eval_steps": 500 if args.eval_steps is None else resolved(args.eval_steps),
        "save_steps": resolved(args.save_steps),
        "train_batch_size": args.per_device_train_batch_size,
    }
