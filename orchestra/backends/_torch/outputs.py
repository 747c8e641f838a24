"""Finds the loss among what a model returns, and turns the rest into arrays."""

import copy
import dataclasses
from collections.abc import Callable, Collection, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch

_NUMPYS_FLOATS = (torch.float16, torch.float32, torch.float64)


def loss_of(outputs: Any) -> Any:
    if isinstance(outputs, (dict, Mapping)):
        return outputs.get("loss")
    return outputs[0] if isinstance(outputs, (tuple, list)) and outputs else None


def split(outputs: Any, ignored: Collection[str]) -> tuple[Any, dict[Any, Any]]:
    """Return the loss, if there is one, and the other outputs by their names or places."""
    if isinstance(outputs, Mapping):
        others = {name: v for name, v in outputs.items() if name not in ignored}
        return others.pop("loss", None), others
    if not isinstance(outputs, tuple | list):
        return None, {0: outputs}
    others, first = dict(enumerate(outputs)), next(iter(outputs), None)
    is_loss = first is None or (isinstance(first, torch.Tensor) and first.ndim == 0)
    return others.pop(0, None) if is_loss else None, others


def holds_data(value: Any) -> bool:
    """Tell whether there is an array in it, or a list, which may have an item for each row."""
    if isinstance(value, Mapping | tuple):
        return any(map(holds_data, value.values() if isinstance(value, Mapping) else value))
    if _is_dataclass(value):
        return holds_data(_fields_of(value))
    return isinstance(value, torch.Tensor | np.ndarray) or (isinstance(value, list) and bool(value))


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
    given = f"a batch with the keys {list(batch)}" if isinstance(batch, Mapping) else "this batch"
    return ValueError(
        f"The model returned no loss, only {found}, for {given}. "
        'Give it labels, and return a dict with "loss" or a tuple with the loss first; or give '
        "the Trainer a compute_loss_func."
    )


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
    """Return arrays, in dicts, tuples and lists. A list of dicts is an array with one a row."""
    if isinstance(value, torch.Tensor):
        if value.is_nested:
            return list(map(to_numpy, value.unbind()))
        # A copy: the model may return a buffer that it reuses. NumPy has no bfloat16 or float8.
        is_foreign = value.is_floating_point() and value.dtype not in _NUMPYS_FLOATS
        dtype = torch.float32 if is_foreign else value.dtype
        return value.detach().to_dense().to("cpu", dtype, copy=True).numpy()
    if isinstance(value, Mapping) or _is_dataclass(value):
        fields = value if isinstance(value, Mapping) else _fields_of(value)
        return {name: to_numpy(item) for name, item in fields.items()}
    if isinstance(value, tuple):
        return tuple(map(to_numpy, value))
    if not isinstance(value, list):
        return None if value is None else np.array(value)
    items = list(map(to_numpy, value))
    if items and isinstance(items[0], dict):
        return np.fromiter(items, object)
    has_tensors = any(isinstance(each, torch.Tensor) for each in value)
    shapes = {getattr(item, "shape", None) for item in items}
    return items if has_tensors or len(shapes) > 1 or None in shapes else np.array(items)


def _is_dataclass(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def _fields_of(value: Any) -> dict[str, Any]:
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
