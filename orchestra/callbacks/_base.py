"""`TrainerCallback`: the hooks of a run."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

from orchestra.core import TrainerControl, TrainerState, TrainingArguments

_Signature = TypeVar("_Signature")


def typed_as(signature: _Signature) -> Callable[[Callable[..., Any]], _Signature]:
    """Return a decorator that changes a function's type for type checkers, and nothing else."""
    return lambda function: cast(_Signature, function)


def _any_keywords(
    self: Any,
    args: TrainingArguments,
    state: TrainerState,
    control: TrainerControl,
    *named: Any,
    **kwargs: Any,
) -> TrainerControl | None:
    """Type checkers take this ending to mean that an override may name any further parameters."""


overridable = typed_as(_any_keywords)


class TrainerCallback:
    """Watches and steers training. Override the hooks that you need; the others are never called.

    Every hook is called as `hook(args, state, control, **kwargs)`. The keywords are `model`,
    `processing_class`, `optimizer`, `lr_scheduler`, `train_dataloader`, `eval_dataloader` and
    `bus`. The hooks of a step also get `batch`, `loss` and `outputs`. A hook without `**kwargs`
    gets only the keywords that it names.

    A hook may set the flags of *control*, or return a new control. It logs values of its own with
    `control.log`. A callback that remembers anything must also be an `ExportableState`.

    Examples:
        >>> import orchestra
        >>> class StopWhenGood(orchestra.TrainerCallback):
        ...     def on_step_end(self, args, state, control, loss):
        ...         control.should_training_stop |= loss < 0.3
        >>> with orchestra.LiveRun("runs/good", {}, callbacks=[StopWhenGood()]) as run:
        ...     for step in run.steps(100):
        ...         run.log(loss=1 / step)
        {'train_runtime': ...}
        >>> run.state.global_step
        4
    """

    _shows_history = False
    """Whether `on_train_begin` starts a view of the run, which a rollback has to start anew."""

    @overridable
    def on_init_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> TrainerControl | None:
        """The Trainer was built."""

    @overridable
    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> TrainerControl | None:
        """Training begins, or goes on after a resume."""

    @overridable
    def on_epoch_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> TrainerControl | None:
        """An epoch begins, or goes on after a resume."""

    @overridable
    def on_step_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> TrainerControl | None:
        """A step begins. With accumulation, a step has several batches."""

    @overridable
    def on_substep_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> TrainerControl | None:
        """A batch's gradients were accumulated, and the step has more batches."""

    @overridable
    def on_pre_optimizer_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> TrainerControl | None:
        """The gradients are clipped, and the optimiser is about to use them."""

    @overridable
    def on_optimizer_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> TrainerControl | None:
        """The optimiser has stepped, and the gradients are still there."""

    @overridable
    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> TrainerControl | None:
        """A step is complete. Any log, evaluation or save follows."""

    @overridable
    def on_epoch_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> TrainerControl | None:
        """An epoch is over, also if it was stopped."""

    @overridable
    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> TrainerControl | None:
        """The keyword `logs` was added to the log history."""

    @overridable
    def on_prediction_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> TrainerControl | None:
        """A batch of an evaluation or a prediction went through the model."""

    @overridable
    def on_evaluate(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> TrainerControl | None:
        """An evaluation gave the keyword `metrics`. The best metric is not updated yet."""

    @overridable
    def on_predict(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> TrainerControl | None:
        """A prediction gave the keyword `metrics`."""

    @overridable
    def on_save(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> TrainerControl | None:
        """A checkpoint is on disk. After a resume this runs again for that checkpoint."""

    @overridable
    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> TrainerControl | None:
        """Training is over, and the best model is loaded if that was asked for."""


HOOK_NAMES = tuple(name for name in vars(TrainerCallback) if name.startswith("on_"))
STEP_HOOKS = (
    "on_step_begin",
    "on_substep_end",
    "on_pre_optimizer_step",
    "on_optimizer_step",
    "on_step_end",
)
