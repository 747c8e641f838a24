"""Moves the model and its batches to their device, and numbers back, without waiting for it."""

import dataclasses
import os
from collections.abc import Mapping, MutableMapping
from copy import copy
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from orchestra.codec import JSON_SCALARS, Deferred, Number, is_sharded
from orchestra.core import TrainingArguments


def place(model: torch.nn.Module, args: TrainingArguments) -> None:
    """A model that the user has put on an accelerator, or spread over several, stays there."""
    devices = {tensor.device for tensor in (*model.parameters(), *model.buffers())}
    kinds = {each.type for each in devices}
    if kinds - {"cpu"} and args.use_cpu:
        model.to("cpu")
    elif kinds == {"cpu"} and args.device.type != "cpu" and not hasattr(model, "hf_device_map"):
        model.to(args.device)
    elif (
        args.world_size > 1
        and kinds == {"cuda"}
        and len(devices - {args.device}) == len(devices) == 1
    ):
        model.to(args.device)  # the script's .cuda() has put every rank's on the first GPU


def place_unsharded(module: torch.nn.Module, args: TrainingArguments) -> None:
    """Move what FSDP has yet to take over."""
    for tensor in (*module.parameters(), *module.buffers()):
        if not is_sharded(tensor):
            tensor.data = tensor.data.to(args.device)


def use_deterministic_kernels() -> None:
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    os.environ["FLASH_ATTENTION_DETERMINISTIC"] = "1"  # Transformers passes it to flash-attn
    torch.backends.cudnn.deterministic = True
    torch.use_deterministic_algorithms(True)
    torch.backends.cudnn.benchmark = False


def read(scalar: torch.Tensor) -> Number:
    """Return a tensor's one value. From a GPU it is copied behind the work that is queued."""
    if type(scalar) is not torch.Tensor and is_sharded(scalar):
        scalar = scalar.full_tensor()  # type: ignore[attr-defined]
    if not scalar.is_cuda:
        return float(scalar.item())
    host = scalar.detach().to("cpu", non_blocking=True)
    copied = torch.cuda.current_stream(scalar.device).record_event()

    def wait() -> float:
        copied.synchronize()
        return float(host.item())

    return Deferred(wait)


class Mover:
    """The CPU is a step ahead of a GPU, so a copy on another stream overlaps the step before."""

    def __init__(self, device: torch.device, *, pins: bool) -> None:
        self.device = device
        self.is_cpu = device.type == "cpu"
        self._stream: Any = None
        if pins and device.type == "cuda":
            self._stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]

    def move(self, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            value = as_tensor(value)
        if isinstance(value, torch.Tensor):
            if value.is_cpu and self.is_cpu:
                return value
            can_pin = self._stream and value.is_cpu and value.layout == torch.strided
            return self._copy_ahead(value) if can_pin else value.to(self.device)
        if type(value) is dict:
            return {name: self.move(item) for name, item in value.items()}
        if type(value) in (list, tuple):
            return type(value)(map(self.move, value))
        return value if type(value) in JSON_SCALARS else self._move_object(value)

    def _move_object(self, value: Any) -> Any:
        """The dataset may still hold *value*, so it is never written to."""
        if isinstance(value, MutableMapping):  # such as a BatchFeature, whose to() would not pin
            return _with_items(value, self._moved_among(value))
        if callable(getattr(type(value), "to", None)):  # a PackedSequence keeps its sizes here
            own: Any = value if isinstance(value, tuple | torch.nn.Module) else _copy_of(value)
            moved = own.to(self.device)
            return own if moved is None else moved
        if isinstance(value, Mapping):
            return _with_items(value, self._moved_among(value))
        if isinstance(value, list | tuple):
            return _with_items(value, self._moved_among(dict(enumerate(value))))
        if moved := self._moved_among(_fields_of(value)):
            value = copy(value)
            for name, field in moved.items():
                object.__setattr__(value, name, field)  # it may be frozen
        return value

    def _moved_among(self, items: Mapping[Any, Any]) -> dict[Any, Any]:
        return {key: new for key, old in items.items() if (new := self.move(old)) is not old}

    def _copy_ahead(self, tensor: torch.Tensor) -> torch.Tensor:
        computing = torch.cuda.current_stream(self.device)
        with torch.cuda.stream(self._stream):
            moved = tensor.contiguous().pin_memory().to(self.device, non_blocking=True)
        computing.wait_stream(self._stream)
        moved.record_stream(computing)  # or its memory could go to the next copy while it is read
        return moved


def _fields_of(record: Any) -> dict[str, Any]:
    if dataclasses.is_dataclass(record) and not isinstance(record, type):
        return {each.name: getattr(record, each.name, None) for each in dataclasses.fields(record)}
    return vars(record) if isinstance(record, SimpleNamespace) else {}


def _with_items(container: Any, changes: dict[Any, Any]) -> Any:
    if not changes:
        return container
    if isinstance(container, MutableMapping | list):
        changed = _copy_of(container)
        for key, item in changes.items():
            changed[key] = item
        return changed
    kind: Any = type(container)
    plain: Any = (
        {**container, **changes}
        if isinstance(container, Mapping)
        else tuple(changes.get(index, item) for index, item in enumerate(container))
    )
    try:
        return getattr(kind, "_make", kind)(plain)
    except TypeError:  # its constructor takes something else
        return plain


def _copy_of(holder: Any) -> Any:
    """Unless it copies itself, the copy gets its own of the dicts and lists that hold its items."""
    copied = copy(holder)
    if not hasattr(type(holder), "__copy__"):
        for name, value in list(getattr(copied, "__dict__", {}).items()):
            if isinstance(value, dict | list):
                vars(copied)[name] = copied if value is holder else copy(value)
    return copied


def as_tensor(value: Any) -> Any:
    """Return an array of numbers as a tensor, and anything else as it is."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        # from_numpy shares memory, which it can do only with a writable, dense array.
        return torch.from_numpy(value if value.flags.carray else value.copy())
    return value
