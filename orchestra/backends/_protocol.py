"""The loop owns time: epochs, accumulation, the schedule and hooks. A backend owns the maths."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, Protocol

import attrs
import numpy as np

from orchestra.codec import Number
from orchestra.core import TrainingArguments
from orchestra.distributed import ProcessGroup

Array = np.ndarray[Any, Any]

LABELS = "labels"
IGNORED_LABEL = -100

_FOR_TORCH_ONLY = ("bf16", "fp16", "torch_compile", "gradient_checkpointing", "rank_invariant")


@attrs.frozen
class BatchResult:
    """What the model made of an evaluation batch. *outputs* are NumPy arrays, without the loss."""

    loss: float | None
    outputs: tuple[Any, ...] = ()
    labels: Any = None


@attrs.frozen(kw_only=True)
class Customization:
    """What a Trainer was given, or its subclass overrides, in place of the usual step."""

    compute_loss_func: Callable[..., Any] | None = None
    compute_loss: Callable[..., Any] | None = None
    training_step: Callable[..., Any] | None = None
    preprocess_logits_for_metrics: Callable[..., Any] | None = None


class Ranks(Protocol):
    """What the backend of several ranks does beyond that of one."""

    closes_step: bool
    """Whether the next batch to be accumulated is its step's last."""
    is_invariant: bool
    """Whether the bits are those of any other number of ranks. Then there may be only one."""

    @property
    def process_group(self) -> ProcessGroup: ...

    @property
    def counts_labels(self) -> bool: ...

    def filler(self, latest: Any, dealt: int) -> Any:
        """Return what this rank runs if the *dealt* batches leave it one short. All call it."""

    def mean_loss(self, own: Number) -> Number:
        """End the step's backward passes, and return the loss of all ranks' batches."""

    def place(self, shape: list[int], read_rows: Callable[[int, int], Any]) -> Any:
        """Return this rank's part of a tensor that was saved in shards."""

    def unsharded(self) -> AbstractContextManager[None]:
        """Let rank 0 save the whole model during the block."""


class Backend(ABC):
    """The maths for one kind of model. Only the abstract methods are needed.

    Optimisers of every backend have torch's `param_groups`, `state_dict` and `load_state_dict`, so
    one schedule and one checkpoint format serve them all.
    """

    keeps_outputs = False
    """Whether `accumulate` is to leave what the model returned in `outputs`, for hooks."""
    outputs: Any = None
    step_label_count: float | None = None
    """The sum of `label_count` over the step under way."""
    label_names: Collection[str] = (LABELS,)
    single_precision = True
    """Whether Python floats in rows become float32."""
    _ranks: "Ranks | None" = None
    _takes_any_batch = False
    """Whether the user's own code calls the model, so that a batch need not be a dict."""

    @abstractmethod
    def default_optimizer(self, args: TrainingArguments) -> Any:
        """Return `args.optim`. Its first group has the parameters that weight decay applies to."""

    @abstractmethod
    def begin_training(self, optimizer: Any, seed: int, *, resuming: bool) -> None:
        """Take the optimiser that `apply` is to use, and the run's seed."""

    @abstractmethod
    def accumulate(self, batch: Any, share: float) -> Number:
        """Add *share* times the gradients of the batch's loss, and return that loss unscaled."""

    @abstractmethod
    def clip(self, max_norm: float) -> Number:
        """Scale the gradients down to *max_norm*, and return their norm before."""

    @abstractmethod
    def gradient_norm(self) -> Number:
        """Return the norm of the gradients, or of those that `clear_gradients` kept."""

    @abstractmethod
    def apply(self) -> bool | None:
        """Let the optimiser update the weights. True says that it left this step out."""

    @abstractmethod
    def clear_gradients(self, *, keep: bool = False) -> None:
        """Start from zero. *keep* comes only under `apply_keeps_gradients`."""

    @abstractmethod
    def evaluate(self, batch: Any, *, loss: bool, outputs: bool) -> BatchResult:
        """Run the model on a batch. It may return more than is asked for."""

    @abstractmethod
    def weights(self) -> dict[str, Any]:
        """Return the arrays that a checkpoint holds, by name. They need not be copies."""

    @abstractmethod
    def load_weights(self, weights: dict[str, Any]) -> None:
        """Copy *weights* into the model. They have the names and shapes of its own."""

    def configure(self, args: TrainingArguments, custom: Customization) -> None:
        """Take on the settings before training or evaluating, and refuse what would be ignored."""
        asked = [name for name in _FOR_TORCH_ONLY if getattr(args, name)]
        asked += [name for name, value in attrs.asdict(custom, recurse=False).items() if value]
        if asked:
            raise ValueError(
                f"{asked[0]} is for a torch model. Remove it, and do that in this model's own "
                "functions."
            )
        self.label_names = (LABELS,) if args.label_names is None else args.label_names

    def adopt(self, optimizer: Any) -> Any:
        """Return the user's optimiser in the form that the loop needs."""
        return optimizer

    def _restore_optimizer(self, optimizer: Any, state: dict[str, Any]) -> None:
        optimizer.load_state_dict(state)

    def _regroup(self, snapshot: dict[str, Any], *, may_shorten: bool) -> None:  # noqa: B027
        """Give the optimiser's groups the parameters that they had at the snapshot."""

    def _find_changed_weights(self) -> None:  # noqa: B027
        """Have `weights` include the frozen ones that have changed. This reads them all."""

    def _by_name(self, given: Any) -> Any:
        """Return weights that are in the framework's own form by their names."""
        return given

    def _gradients_by_name(self) -> dict[str, Any]:
        """Return copies of those that have been accumulated."""
        return {}

    def _trained_weights(self) -> dict[str, Any]:
        return self.weights()

    def rate(self, optimizer: Any) -> float:
        """Return the learning rate to log: by default that of the first parameter group."""
        return float(optimizer.param_groups[0].get("lr") or 0.0)

    def prepare(self, batch: Any) -> Any:
        """Return *batch* in the form and on the device that the model takes it."""
        return batch

    def row_cleaner(self, dataset: Any, collator: Any) -> Callable[[Any], Any] | None:
        """Return what takes the columns that the model has no use for out of a row."""
        return None

    def label_count(self, batch: Any) -> int | None:
        """Return how many labels count, if the loss is a mean over those and not over rows."""
        return None

    def labels_of(self, batch: Any) -> Any:
        """Return the labels, a tuple if there are several, or None if any is missing."""
        labels = [batch.get(name) for name in self.label_names if isinstance(batch, Mapping)]
        if not labels or any(each is None for each in labels):
            return None
        return labels[0] if len(labels) == 1 else tuple(labels)

    def begin_step(self, step: int) -> None:  # noqa: B027
        """Steps count from 1. Derive the step's random numbers from this and the seed."""

    def hold_buffers(self) -> Callable[[], None]:
        """Return what undoes the changes that running the model makes to it from now on."""
        return lambda: None

    def drop_update(self) -> None:  # noqa: B027
        """This comes in place of `apply` for a step that a `LossGuardCallback` rejects."""

    def apply_keeps_gradients(self) -> bool:
        """Tell whether the gradients' norm can wait until after `clear_gradients(keep=True)`."""
        return False

    def evaluating(self, seed: int) -> AbstractContextManager[None]:
        """Be in evaluation mode for the block, with random numbers from *seed*."""
        return nullcontext()

    def evaluate_later(self, batch: Any, *, loss: bool, outputs: bool) -> Callable[[], BatchResult]:
        """As `evaluate`, but the results may stay on the device until they are called for."""
        result = self.evaluate(batch, loss=loss, outputs=outputs)
        return lambda: result

    def weights_like(self, names: Collection[str]) -> dict[str, Any]:
        """Return `weights`, and any others of the model that a checkpoint with *names* sets."""
        return self.weights()

    def write_extras(self, folder: Path) -> None:  # noqa: B027
        """Add the files that the model's own library needs to open a checkpoint."""

    def save_natively(self, folder: Path) -> bool:
        """Write the model as its own library does. Return False if it has no such way."""
        return False

    def snapshot(self) -> dict[str, Any]:
        """Return whatever else of the model decides how training goes on."""
        return {}

    def restore(self, snapshot: dict[str, Any]) -> None:  # noqa: B027
        """Undo `snapshot`."""

    def add_missing_groups(self, snapshot: dict[str, Any]) -> None:  # noqa: B027
        """Give the optimiser the parameter groups that callbacks had added by the snapshot."""


def uncompiled_name(name: str) -> str:
    """Return a weight's name as it is if `torch.compile` wraps none of the modules around it."""
    return name.replace("._orig_mod.", ".").removeprefix("_orig_mod.")


def is_decayed(name: str) -> bool:
    """Tell by its name whether a parameter gets weight decay. Biases and norms do not."""
    *parents, leaf = name.lower().split(".")
    is_norm = any(part.rstrip("_0123456789").endswith("norm") for part in [*parents[-1:], leaf])
    return "bias" not in name.lower() and not is_norm


def optimizer_settings(args: TrainingArguments) -> dict[str, Any]:
    settings: dict[str, Any] = {"lr": args.learning_rate, "weight_decay": args.weight_decay}
    if args.optim.startswith("adamw"):
        settings.update(betas=(args.adam_beta1, args.adam_beta2), eps=args.adam_epsilon)
    return settings
