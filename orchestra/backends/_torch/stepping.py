"""One batch through a torch model: its precision, its loss, and a user's own versions of those."""

import functools
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from orchestra.backends._protocol import LABELS, Customization
from orchestra.backends._torch.inputs import ITEMS_KEYWORD, Prepared, Signature, not_a_dict
from orchestra.backends._torch.outputs import loss_of, map_tensors, no_loss


class Stepper:
    """A loss is its own batch's mean, so a model gets that batch's count as `num_items_in_batch`.

    Weighting it afterwards is right whether or not the model uses the count.
    """

    def __init__(
        self,
        signature: Signature,
        custom: Customization,
        device_type: str,
        dtype: torch.dtype | None = None,
        label_names: Collection[str] = (),
    ) -> None:
        self._signature = signature
        self._loss_func = custom.compute_loss_func
        self._own_loss = custom.compute_loss and _with_optional_keywords(custom.compute_loss)
        self.own_step = custom.training_step and _with_optional_keywords(custom.training_step)
        self._device_type = device_type
        self._dtype = dtype
        self._fixed = (
            {"use_cache": False}
            if signature.is_pretrained and "use_cache" in signature.names
            else {}
        )
        # Labels that the model does not take may still be for the metrics.
        self._withheld = set() if signature.takes_any else set(label_names) - signature.names
        self.counts_labels = signature.takes_count or self._loss_func is not None
        self.before_backward: Callable[[Any], Any] | None = None
        """Gets each weighted loss, and returns what is differentiated."""
        self.runs_every_backward = False
        self.is_in_last_backward = False
        """Whether it is that of the batch's loss. A `compute_loss` may have run others before."""
        self.reset_scaler()

    def reset_scaler(self) -> None:
        is_needed = self._dtype is torch.float16
        self.scaler = torch.amp.GradScaler(self._device_type) if is_needed else None

    @contextmanager
    def precision(self, model: Any) -> Iterator[None]:
        """For the block, autocast each call of the model, and make its outputs float32.

        A loss that is computed from those, wherever that happens, keeps its precision.
        """
        if self._dtype is None or getattr(model.forward, "is_autocast", False):
            yield
            return
        own, forward = vars(model).get("forward"), model.forward

        @functools.wraps(forward)
        def autocast(*args: Any, **keywords: Any) -> Any:
            with torch.autocast(self._device_type, self._dtype):
                return map_tensors(_in_float32, forward(*args, **keywords))

        vars(autocast)["is_autocast"] = True
        vars(model)["forward"] = autocast
        try:
            yield
        finally:
            del vars(model)["forward"]
            vars(model).update({"forward": own} if own else {})

    def label_count(self, batch: Any) -> int | None:
        if type(batch) is Prepared:
            return batch.label_count
        return self._signature.label_count(batch) if self.counts_labels else None

    def backward(self, loss: Any, *, is_last: bool = False) -> None:
        self.is_in_last_backward = is_last
        self.scaled(self.before_backward(loss) if self.before_backward else loss).backward()

    def scaled(self, loss: Any) -> Any:
        return self.scaler.scale(loss) if self.scaler else loss

    def loss(self, model: Any, batch: Any, *, outputs: bool) -> tuple[Any, Any]:
        """Return the batch's loss, or None, and the model's outputs if they are to be had."""
        count = self.label_count(batch)
        count = None if count is None else max(count, 1)
        if not self._own_loss:
            return self.usual_loss(model, batch, count)
        with self.precision(model):
            # A copy, since most such methods pop the labels.
            wants = {"return_outputs": True} if outputs else {}
            inputs = dict(batch) if isinstance(batch, Mapping) else batch
            result = self._own_loss(model, inputs, count, **wants)
        return (result[0], result[1]) if isinstance(result, tuple) else (result, None)

    def usual_loss(self, model: Any, batch: Any, count: Any) -> tuple[Any, Any]:
        if not isinstance(batch, (dict, Mapping)):
            raise not_a_dict(batch)
        inputs = dict(batch)
        labels = inputs.pop(LABELS, None) if self._loss_func else None
        if count is not None and self._signature.takes_count:
            inputs[ITEMS_KEYWORD] = count
        outputs = self.forward(model, inputs)
        if self._loss_func:
            return self._loss_func(outputs, labels, num_items_in_batch=count), outputs
        return loss_of(outputs), outputs

    def forward(self, model: Any, inputs: Mapping[str, Any]) -> Any:
        taken = {name: value for name, value in inputs.items() if name not in self._withheld}
        if self._dtype is None:
            return model(**{**self._fixed, **taken})
        with self.precision(model):
            return model(**{**self._fixed, **taken})

    def train(self, model: Any, batch: Any, share: float, *, outputs: bool) -> tuple[Any, Any]:
        """Add *share* of the batch's gradients. Return its loss unscaled, and any *outputs*."""
        loss, returned = self.loss(model, batch, outputs=outputs)
        if not (getattr(loss, "requires_grad", False) and loss.numel() == 1):
            raise no_loss(returned, loss, batch)
        if not outputs:
            returned = None  # a language model's logits would otherwise outlast the backward pass
        if not share:  # without a label that counts, a mean is NaN
            if self.runs_every_backward:
                self.backward(loss, is_last=True)
            return loss.new_zeros(()), returned
        self.backward(loss if share == 1 else loss * share, is_last=True)
        return loss, returned


def _in_float32(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


def _with_optional_keywords(method: Callable[..., Any]) -> Callable[..., Any]:
    """Overrides may leave out `return_outputs`, and those for older Transformers the count."""
    parameters = inspect.signature(method).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())

    def call(model: Any, inputs: Any, count: float | None, **keywords: Any) -> Any:
        keywords[ITEMS_KEYWORD] = count
        taken = {name: v for name, v in keywords.items() if takes_any or name in parameters}
        return method(model, inputs, **taken)

    return call
