"""The backend for a `torch.nn.Module`. Only a run that has such a model imports it."""

import inspect
import os
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from orchestra.backends._idle import Idle
from orchestra.backends._protocol import (
    IGNORED_LABEL,
    LABELS,
    BatchResult,
    adamw_settings,
    is_decayed,
)
from orchestra.backends._torch_settings import ModelSettings
from orchestra.core._arguments import TrainingArguments

_ITEMS_KEYWORD = "num_items_in_batch"
_LEAVE_GRADIENTS_ALONE = (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW)


class TorchBackend:
    _optimizer: torch.optim.Optimizer

    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model
        forward = getattr(model, "_orig_mod", model).forward  # under torch.compile's wrapper
        self._counts_items = _ITEMS_KEYWORD in inspect.signature(forward).parameters
        self._kept: list[torch.Tensor | None] = []
        self._step_batches: list[tuple[Any, float]] | None = None
        self._survey_model()

    def default_optimizer(self, args: TrainingArguments) -> torch.optim.Optimizer:
        in_norms = {
            id(parameter)
            for module in self._model.modules()
            if "Norm" in type(module).__name__
            for parameter in module.parameters(recurse=False)
        }
        decayed: list[torch.Tensor] = []
        others: list[torch.Tensor] = []
        # Frozen parameters too: they cost nothing, and a callback may thaw them.
        for name, parameter in self._model.named_parameters():
            gets_decay = is_decayed(name) and id(parameter) not in in_norms
            (decayed if gets_decay else others).append(parameter)
        groups: list[dict[str, Any]] = [
            {"params": decayed},
            {"params": others, "weight_decay": 0.0},
        ]
        return torch.optim.AdamW(groups, **adamw_settings(args))

    def begin_training(self, optimizer: Any, seed: int, *, resuming: bool) -> None:
        if not hasattr(optimizer, "zero_grad"):
            raise TypeError(
                f"A torch model needs a torch optimiser, but got a {type(optimizer).__name__}."
            )
        self._optimizer = optimizer
        closure = inspect.signature(optimizer.step).parameters.get("closure")
        needs_closure = closure is not None and closure.default is closure.empty
        self._step_batches = [] if needs_closure else None
        self._survey_model()
        own = set(map(id, self._parameters))
        optimized = (each for group in optimizer.param_groups for each in group["params"])
        self._foreign_parameters = [each for each in optimized if id(each) not in own]
        is_idle = isinstance(optimizer, Idle)
        if (
            own
            and not is_idle
            and own.isdisjoint(id(p) for g in optimizer.param_groups for p in g["params"])
        ):
            raise ValueError(
                "The optimiser has none of the model's parameters, so nothing would be trained. "
                "Build it from model.parameters(), after the model is on its device."
            )
        self._model.train()
        # A model that has trained here before has moved on from how the user's code builds it.
        if not (resuming and hasattr(self, "_settings")):
            self._settings = ModelSettings(self._model)
        self.clear_gradients()

    def prepare(self, batch: Any) -> Any:
        if type(batch) is not dict and not isinstance(batch, Mapping):
            raise TypeError(
                f"A torch model is called as model(**batch), so a batch must be a dict, but it "
                f"is a {type(batch).__name__}. Return a dict from the data_collator."
            )
        prepared = dict(batch)
        for name, value in prepared.items():
            if not (type(value) is torch.Tensor and self._is_on_cpu and value.is_cpu):
                prepared[name] = self._on_device(value)
        return prepared

    def label_count(self, batch: Any) -> int | None:
        if self._counts_items and isinstance(batch.get(LABELS), torch.Tensor):
            return int((batch[LABELS] != IGNORED_LABEL).sum())
        return None

    def begin_step(self, step: int) -> None:
        self._kept = []

    def accumulate(self, batch: Any, share: float) -> float:
        if not self._model.training:
            self._model.train()
        if self._step_batches is not None:
            self._step_batches.append((batch, share))
        return self._backward(batch, share)

    def clip(self, max_norm: float) -> float:
        if self._has_sparse_gradients:
            norm = self.gradient_norm()
            for gradient in self._gradients():
                gradient.mul_(min(1.0, max_norm / (norm + 1e-6)))
            return norm
        return torch.nn.utils.clip_grad_norm_(self._parameters, max_norm).item()

    def gradient_norm(self) -> float:
        gradients = self._gradients() or [each for each in self._kept if each is not None]
        dense = [each.coalesce().values() if each.is_sparse else each for each in gradients]
        return torch.nn.utils.get_total_norm(dense).item()

    def apply(self) -> None:
        if self._step_batches is None:
            self._optimizer.step()
        else:
            self._optimizer.step(self._recompute)

    def apply_keeps_gradients(self) -> bool:
        optimizer = self._optimizer
        return type(optimizer) in _LEAVE_GRADIENTS_ALONE and not optimizer.defaults.get("nesterov")

    def clear_gradients(self, *, keep: bool = False) -> None:
        parameters = self._parameters
        self._kept = [parameter.grad for parameter in parameters] if keep else []
        # zero_grad() does the same, behind a profiler scope that costs tens of microseconds.
        for parameter in parameters:
            parameter.grad = None
        for parameter in self._foreign_parameters:
            parameter.grad = None
        if self._step_batches:
            self._step_batches.clear()

    @contextmanager
    def evaluating(self, seed: int) -> Iterator[None]:
        modes = [(module, module.training) for module in self._model.modules()]
        self._survey_model()
        self._model.eval()
        try:
            yield
        finally:
            # A module's own train() may do more than set the flag, so it is called first.
            self._model.train(modes[0][1])
            for module, training in modes:
                module.training = training

    def evaluate(self, batch: Any, *, loss: bool, outputs: bool) -> BatchResult:
        with torch.no_grad():
            value, others = _split(self._forward(batch))
        mean = None if value is None else value.mean().item()
        if not outputs:
            return BatchResult(mean)
        kept = tuple(to_numpy(each) for each in others if _holds_tensors(each))
        return BatchResult(mean, kept, to_numpy(batch.get(LABELS)))

    def weights(self) -> dict[str, Any]:
        return dict(self._model.state_dict())

    def load_weights(self, weights: dict[str, Any]) -> None:
        state: Any = OrderedDict(weights)
        # Without the modules' versions, they would take the weights for an old format.
        state._metadata = getattr(self._model.state_dict(), "_metadata", None)
        self._model.load_state_dict(state)

    def snapshot(self) -> dict[str, Any]:
        names = {id(parameter): name for name, parameter in self._model.named_parameters()}
        groups = [[names.get(id(p)) for p in g["params"]] for g in self._optimizer.param_groups]
        return {**self._settings.changes(), "groups": groups}

    def restore(self, snapshot: dict[str, Any]) -> None:
        self._settings.restore(snapshot)

    def add_missing_groups(self, snapshot: dict[str, Any]) -> None:
        parameters = dict(self._model.named_parameters())
        for names in snapshot["groups"][len(self._optimizer.param_groups) :]:
            self._optimizer.add_param_group({"params": [parameters[n] for n in names if n]})

    def _survey_model(self) -> None:
        self._parameters = list(self._model.parameters())
        tensors = [*self._parameters[:1], *self._model.buffers()]
        self._device = tensors[0].device if tensors else torch.device("cpu")
        self._is_on_cpu = self._device.type == "cpu"
        self._has_sparse_gradients = any(
            getattr(module, "sparse", False) is True for module in self._model.modules()
        )

    def _gradients(self) -> list[torch.Tensor]:
        return [each.grad for each in self._parameters if each.grad is not None]

    def _on_device(self, value: Any) -> Any:
        if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
            # from_numpy shares memory, which it can do only with a writable, dense array.
            value = torch.from_numpy(value if value.flags.carray else value.copy())
            if self._is_on_cpu:
                return value
        if isinstance(value, torch.Tensor):
            return value.to(self._device)
        if type(value) is dict:
            return {name: self._on_device(item) for name, item in value.items()}
        if type(value) in (list, tuple):
            return type(value)(map(self._on_device, value))
        return value

    def _forward(self, batch: Any) -> Any:
        if self._counts_items and (count := self.label_count(batch)) is not None:
            # Its own count makes the loss a mean, which the loop then weighs by its share.
            return self._model(**{**batch, _ITEMS_KEYWORD: max(count, 1)})
        return self._model(**batch)

    def _backward(self, batch: Any, share: float) -> float:
        outputs = self._forward(batch)
        if isinstance(outputs, (dict, Mapping)):
            loss: Any = outputs.get("loss")
        else:
            loss = outputs[0] if isinstance(outputs, (tuple, list)) and outputs else None
        if not (getattr(loss, "requires_grad", False) and loss.numel() == 1):
            raise _no_loss(outputs, loss, batch)
        if share:  # without a label that counts, a mean is NaN
            (loss if share == 1 else loss * share).backward()
        return float(loss.item()) if share else 0.0

    def _recompute(self) -> float:
        """The closure for an optimiser such as LBFGS, which evaluates the step several times."""
        self._optimizer.zero_grad()
        batches = self._step_batches or []
        return sum(share * self._backward(batch, share) for batch, share in batches)


def make_deterministic() -> None:
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    torch.backends.cudnn.benchmark = False


def _split(outputs: Any) -> tuple[Any, list[Any]]:
    """Return the loss, if there is one, and the other outputs."""
    if isinstance(outputs, Mapping):
        return outputs.get("loss"), [value for name, value in outputs.items() if name != "loss"]
    if not isinstance(outputs, tuple | list):
        return None, [outputs]
    first = outputs[0] if outputs else None
    is_loss = first is None or (isinstance(first, torch.Tensor) and first.ndim == 0)
    return (first, list(outputs[1:])) if is_loss else (None, list(outputs))


def _no_loss(outputs: Any, loss: Any, batch: Any) -> ValueError:
    if isinstance(loss, torch.Tensor) and loss.numel() != 1:
        return ValueError(
            f"The model returned no loss: in its place is a tensor of shape {tuple(loss.shape)}. "
            "Return the loss first, reduced to one number with mean()."
        )
    if loss is not None:
        return ValueError(
            "The model's loss has no gradient. Return a tensor that is computed from trainable "
            "parameters, without detach(), item() or no_grad()."
        )
    is_mapping = isinstance(outputs, Mapping)
    found = f"the keys {list(outputs)}" if is_mapping else f"a {type(outputs).__name__}"
    return ValueError(
        f"The model returned no loss, only {found}, for a batch with the keys {list(batch)}. "
        'Return a dict with "loss", or a tuple with the loss first.'
    )


def _holds_tensors(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return bool(value) and all(map(_holds_tensors, value))
    return isinstance(value, torch.Tensor)


def to_numpy(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        # A copy: the model may return a buffer that it reuses. NumPy has no bfloat16.
        dtype = torch.float32 if value.dtype == torch.bfloat16 else value.dtype
        return value.detach().to("cpu", dtype, copy=True).numpy()
    if _holds_tensors(value):
        return tuple(map(to_numpy, value))
    return None if value is None else np.asarray(value)
