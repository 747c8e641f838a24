"""Sets the one loop up for a call of `Model.fit` or `Model.train`."""

import os
from collections.abc import Callable, Sequence
from typing import Any

from orchestra.backends import Idle
from orchestra.callbacks import CallbackHandler, DefaultFlowCallback, callback_states
from orchestra.core import OPERATIONAL_ARGUMENTS, RunArguments, TrainingArguments
from orchestra.dataset import Dataset
from orchestra.dataset.internal import Node, StreamSource
from orchestra.hapi._networks import Network, fields_of
from orchestra.support import checks, launcher
from orchestra.training._attempt import Attempt
from orchestra.training._batches import Batches
from orchestra.training._job import Job
from orchestra.training._planning import check_not_empty
from orchestra.training._start import Resume
from orchestra.training._workbench import Workbench

Folder = str | os.PathLike[str] | None


def arguments_for(
    output_dir: Folder, resume: Resume, save_steps: int | None, **others: Any
) -> TrainingArguments:
    if (ranks := launcher.world_size()) > 1:
        raise ValueError(
            f"This is one of {ranks} ranks, but hapi.Model works in one process. Use "
            "orchestra.Trainer, or run the script without torchrun."
        )
    if save_steps is not None:
        checks.whole("save_steps", save_steps, 1)
    given = {"resume_from_checkpoint": resume, "save_steps": save_steps, **others}
    for name in ("resume_from_checkpoint", "save_steps", *OPERATIONAL_ARGUMENTS):
        if output_dir is None and given.get(name):
            raise ValueError(
                f"{name} needs a folder for the journal and checkpoints. Give output_dir."
            )
    strategy = "no" if output_dir is None else "steps" if save_steps else "epoch"
    return TrainingArguments(
        "." if output_dir is None else output_dir,  # type: ignore[arg-type]
        save_strategy=strategy,
        save_steps=save_steps or 1,
        max_grad_norm=0,
        lr_scheduler_type="constant",
        disable_tqdm=True,
        **others,
    )


def workbench(
    module: Any, network: Network, args: TrainingArguments, callbacks: Sequence[Any] = ()
) -> Workbench:
    handler = CallbackHandler([DefaultFlowCallback], module, None, None, None)
    handler.callbacks += callbacks  # two of one class are nothing to warn of here
    return Workbench(network.backend, args, handler)


def job_for(
    bench: Workbench,
    batches: Batches,
    optimizer: Any,
    resume: Resume,
    name: str,
    eval_data: Any = None,
) -> Job:
    check_not_empty(name, batches)
    args = bench.args
    # No step limit: every epoch is read to its end, which the dataset callbacks see.
    plan = {
        "max_steps": -1,
        "num_train_epochs": int(args.num_train_epochs),
        "logging_steps": int(args.logging_steps),
        "eval_steps": 1,
        "save_steps": int(args.save_steps),
        "train_batch_size": batches.batch_size,
    }
    optimizers = (Idle() if optimizer is None else optimizer, Idle())
    return Job(
        bench, batches, optimizers, {}, plan=plan, resuming=bool(resume), eval_data=[eval_data]
    )


def run(
    job: Job,
    network: Network,
    resume: Resume,
    arguments: RunArguments,
    evaluate: Callable[[], dict[str, Any]] = dict,
) -> None:
    bench = job.bench
    job.callback_arguments = callback_states.GivenArguments().before_training(bench.exportables())

    def element(batches: list[Any]) -> list[Any]:
        return fields_of(batches[0])

    def outputs(loss: float) -> Any:
        return network.trained(job.loop.batches[0][0], loss).result

    attempt = Attempt(job, evaluate=evaluate, load_callbacks=bench.restore_in_place)
    with job.running(arguments, element, outputs):
        if bench.args.save_strategy == "no":
            attempt.run_unrecorded()
        else:
            attempt.run(resume)


class CountingArguments(RunArguments):
    """Counts a stream for `batch_num` only if a callback asks, since that reads it once more."""

    def __init__(self, plan: Node, **known: Any) -> None:
        super().__init__(known)
        vars(self)["_plan"] = plan
        if (size := plan.size()) is not None or not _can_be_counted(plan):
            self["batch_num"] = size

    def __missing__(self, name: str) -> Any:
        if name != "batch_num":
            raise KeyError(name)
        return self.setdefault(name, Dataset(vars(self)["_plan"]).get_dataset_size())

    def __contains__(self, name: object) -> bool:
        return name == "batch_num" or super().__contains__(name)

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401


def _can_be_counted(plan: Node) -> bool:
    """Tell whether reading an epoch ends, gives a lasting answer, and uses nothing up."""
    streams = [stage for stage in plan.walk() if isinstance(stage, StreamSource)]
    is_used_up = any(each.has_own_state() or hasattr(each.stream, "__next__") for each in streams)
    return not (plan.is_endless() or plan.all_knob_uses() or is_used_up)
