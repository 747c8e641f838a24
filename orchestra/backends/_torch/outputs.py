"""Finds the loss among what a model returns, and turns the rest into arrays."""

import copy
from collections.abc import Callable, Collection, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch


def loss_of(outputs: Any) -> Any:
    if isinstance(outputs, Mapping):
        return outputs.get("loss")
    return outputs[0] if isinstance(outputs, (tuple, list)) and outputs else None


def split(outputs: Any, ignored: Collection[str]) -> tuple[Any, list[Any]]:
    """Return the loss, if there is one, and the other outputs that hold tensors."""
    if isinstance(outputs, Mapping):
        loss = outputs.get("loss")
        others = [v for name, v in outputs.items() if name != "loss" and name not in ignored]
    elif isinstance(outputs, tuple | list):
        first = outputs[0] if outputs else None
        is_loss = first is None or (isinstance(first, torch.Tensor) and first.ndim == 0)
        loss, others = (first, list(outputs[1:])) if is_loss else (None, list(outputs))
    else:
        loss, others = None, [outputs]
    return loss, list(filter(_holds_tensors, others))


def no_loss(outputs: Any, loss: Any, batch: Any) -> ValueError:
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
        'Give it labels, and return a dict with "loss" or a tuple with the loss first; or give '
        "the Trainer a compute_loss_func."
    )


def _holds_tensors(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return bool(value) and all(map(_holds_tensors, value))
    return isinstance(value, torch.Tensor)


def map_tensors(change: Callable[[torch.Tensor], Any], value: Any) -> Any:
    """Return *value* with each tensor changed, in copies of its dicts, lists and tuples."""
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, MutableMapping):
        changed = copy.copy(value)
        for name, item in value.items():
            changed[name] = map_tensors(change, item)
        return changed
    if isinstance(value, tuple | list):
        items = [map_tensors(change, item) for item in value]
        return getattr(type(value), "_make", type(value))(items)
    return value


def to_numpy(value: Any) -> Any:
    """Return arrays, in dicts and tuples. A list of dicts is an array with one for each row."""
    if isinstance(value, torch.Tensor):
        # A copy: the model may return a buffer that it reuses. NumPy has no bfloat16.
        dtype = torch.float32 if value.dtype == torch.bfloat16 else value.dtype
        return value.detach().to("cpu", dtype, copy=True).numpy()
    if isinstance(value, Mapping):
        return {name: to_numpy(item) for name, item in value.items()}
    if isinstance(value, list) and value and isinstance(value[0], Mapping):
        return np.fromiter(map(to_numpy, value), object)
    if isinstance(value, tuple) or _holds_tensors(value):
        return tuple(map(to_numpy, value))
    return None if value is None else np.asarray(value)
