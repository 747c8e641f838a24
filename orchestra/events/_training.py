"""What the training loop publishes."""

from typing import Any, Literal

import attrs

from orchestra.events._base import Event, builtin
from orchestra.events._comparing import comparable


class TrainingEvent(Event):
    """The base of what the loop publishes."""

    __slots__ = ()


@builtin("train.initialized", operational=True)
class TrainerInitialized(TrainingEvent):
    """A Trainer was built. No journal is open yet."""


@builtin("train.began")
class TrainBegan(TrainingEvent):
    """A run begins, with its length and intervals resolved to whole numbers."""

    max_steps: int
    num_train_epochs: int
    logging_steps: int
    eval_steps: int
    save_steps: int
    train_batch_size: int | None


@builtin("train.resumed", operational=True)
class TrainResumed(TrainBegan):
    """A resumed run tells its handlers again that training has begun."""


@builtin("train.arguments_changed")
class ArgumentsChanged(TrainingEvent):
    """A run was resumed with other arguments. *changes* maps each name to `[old, new]`."""

    changes: dict[str, list[Any]]


@builtin("train.replanned")
class Replanned(TrainingEvent):
    """The run has another length or batch size: it was resumed so, or its data has more batches."""

    max_steps: int
    num_train_epochs: int
    train_batch_size: int | None


@builtin("train.epoch_began")
class EpochBegan(TrainingEvent):
    """An epoch begins. *index* counts from 0."""

    index: int


@builtin("train.epoch_resumed", operational=True)
class EpochResumed(EpochBegan):
    """A resumed run tells its handlers again which epoch it is in."""


@builtin("train.epoch_restarted")
class EpochRestarted(TrainingEvent):
    """`ignore_data_skip` sent the data back to the start of the epoch."""

    index: int


@builtin("train.step_began")
class StepBegan(TrainingEvent):
    """The batches of a step are fetched. *step* is what `global_step` will be after it."""

    step: int


@builtin("train.substep_ended")
class SubstepEnded(TrainingEvent):
    """A batch's gradients were accumulated, and the step has more batches."""

    step: int


@builtin("train.gradients_ready")
class GradientsReady(TrainingEvent):
    """The step's gradients are accumulated and clipped."""

    step: int


@builtin("train.optimizer_stepped")
class OptimizerStepped(TrainingEvent):
    """The weights are updated. The gradients are still there."""

    step: int


@builtin("train.step_ended")
class StepEnded(TrainingEvent):
    """A step is complete; any log, evaluation or save follows.

    *grad_norm* is None when clipping is off, since it is then measured only for logs. In a loop
    of one's own, *loss* and *learning_rate* are None if the step has none.
    """

    step: int
    epoch: float
    loss: float | None = attrs.field(eq=comparable)
    learning_rate: float | None = attrs.field(eq=comparable)
    grad_norm: float | None = attrs.field(eq=comparable)


@builtin("train.epoch_ended")
class EpochEnded(TrainingEvent):
    """An epoch is over. It is not *complete* if training stopped with some of its data left."""

    index: int
    epoch: float
    complete: bool


@builtin("train.logged")
class Logged(TrainingEvent):
    """An entry was added to the log history."""

    step: int
    source: Literal["training", "evaluation", "summary", "user"]
    logs: dict[str, Any] = attrs.field(eq=comparable)


@builtin("train.prediction_stepped")
class PredictionStepped(TrainingEvent):
    """A batch of an evaluation or a prediction went through the model. *index* counts from 0."""

    index: int


@builtin("train.evaluated")
class Evaluated(TrainingEvent):
    """An evaluation is over, and its metrics are logged."""

    step: int
    metrics: dict[str, Any] = attrs.field(eq=comparable)


@builtin("train.predicted")
class Predicted(TrainingEvent):
    """A call of `predict()` is over."""

    step: int
    metrics: dict[str, Any] = attrs.field(eq=comparable)


@builtin("train.best_improved")
class BestImproved(TrainingEvent):
    """The watched metric has a new best. *best_global_step* is None in a run without saves."""

    value: float
    best_global_step: int | None


@builtin("train.save_began")
class SaveBegan(TrainingEvent):
    """The callbacks have exported their state for a checkpoint, which is written next.

    *best_checkpoint* is the name of the best step's folder, if that step has one.
    """

    step: int
    stateful_callbacks: dict[str, Any] = attrs.field(eq=comparable)
    best_checkpoint: str | None


@builtin("train.saved")
class Saved(TrainingEvent):
    """The checkpoint folder *name* is on disk, and older ones are rotated.

    Under `save_async` it is only sure to follow, and `CheckpointCommitted` tells when it has.
    """

    step: int
    name: str


@builtin("train.best_model_loaded")
class BestModelLoaded(TrainingEvent):
    """The model now has the weights of the checkpoint folder *name*."""

    name: str


@builtin("train.ended")
class TrainEnded(TrainingEvent):
    """The run is over."""

    step: int
