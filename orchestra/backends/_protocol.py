"""The loop owns time: epochs, accumulation, the schedule and hooks. A backend owns the maths."""

from contextlib import AbstractContextManager
from typing import Any, Protocol

import attrs
import numpy as np

from orchestra.core._arguments import TrainingArguments

Array = np.ndarray[Any, Any]
LABELS = "labels"
IGNORED_LABEL = -100


@attrs.frozen
class BatchResult:
    """What the model made of an evaluation batch. *outputs* are those other than the loss."""

    loss: float | None
    outputs: tuple[Any, ...] = ()
    labels: Any = None


class Backend(Protocol):
    """Optimisers of every backend have torch's `param_groups`, `state_dict` and
    `load_state_dict`, so one schedule and one checkpoint format serve them all."""

    def default_optimizer(self, args: TrainingArguments) -> Any:
        """Return AdamW. Its first group has the parameters that weight decay applies to."""

    def begin_training(self, optimizer: Any, seed: int, *, resuming: bool) -> None: ...

    def prepare(self, batch: Any) -> Any:
        """Return *batch* in the form and on the device that the model takes it."""

    def label_count(self, batch: Any) -> int | None:
        """Return how many labels count, if the loss is a mean over those and not over rows."""

    def begin_step(self, step: int) -> None: ...

    def accumulate(self, batch: Any, share: float) -> float:
        """Add *share* times the gradients of the batch's loss, and return that loss unscaled."""

    def clip(self, max_norm: float) -> float:
        """Scale the gradients down to *max_norm*, and return their norm before."""

    def gradient_norm(self) -> float:
        """Return the norm of the gradients, or of those that `clear_gradients` kept."""

    def apply(self) -> None:
        """Let the optimiser update the weights."""

    def apply_keeps_gradients(self) -> bool:
        """Tell whether the gradients are sure to be the same after `apply`."""

    def clear_gradients(self, *, keep: bool = False) -> None:
        """Start from zero. With *keep*, hold on to the old ones until the next step begins."""

    def evaluating(self, seed: int) -> AbstractContextManager[None]:
        """Be in evaluation mode for the block, with random numbers from *seed*."""

    def evaluate(self, batch: Any, *, loss: bool, outputs: bool) -> BatchResult:
        """Run the model on a batch. It may return more than is asked for."""

    def weights(self) -> dict[str, Any]:
        """Return the model's own arrays by name, not copies."""

    def load_weights(self, weights: dict[str, Any]) -> None:
        """Copy *weights* into the model. They have the names and shapes of its own."""

    def snapshot(self) -> dict[str, Any]:
        """Return whatever else of the model decides how training goes on."""

    def restore(self, snapshot: dict[str, Any]) -> None: ...

    def add_missing_groups(self, snapshot: dict[str, Any]) -> None:
        """Give the optimiser the parameter groups that callbacks had added by the snapshot."""


def is_decayed(name: str) -> bool:
    """Tell by its name whether a parameter gets weight decay. Biases and norms do not."""
    *parents, leaf = name.lower().split(".")
    is_norm = any(part.rstrip("_0123456789").endswith("norm") for part in [*parents[-1:], leaf])
    return "bias" not in leaf and not is_norm


def adamw_settings(args: TrainingArguments) -> dict[str, Any]:
    return {
        "lr": args.learning_rate,
        "betas": (args.adam_beta1, args.adam_beta2),
        "eps": args.adam_epsilon,
        "weight_decay": args.weight_decay,
    }
