"""Moves the model and its batches to their device, and numbers back, without waiting for it."""

from collections.abc import MutableMapping
from copy import copy
from typing import Any

import numpy as np
import torch

from orchestra.codec import Deferred, Number, is_sharded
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
        if isinstance(value, MutableMapping) and not self.is_cpu:  # such as a BatchFeature
            moved = copy(value)
            for name, item in value.items():
                moved[name] = self.move(item)
            return moved
        if type(value) in (list, tuple):
            return type(value)(map(self.move, value))
        return value

    def _copy_ahead(self, tensor: torch.Tensor) -> torch.Tensor:
        computing = torch.cuda.current_stream(self.device)
        with torch.cuda.stream(self._stream):
            moved = tensor.contiguous().pin_memory().to(self.device, non_blocking=True)
        computing.wait_stream(self._stream)
        moved.record_stream(computing)  # or its memory could go to the next copy while it is read
        return moved


def as_tensor(value: Any) -> Any:
    """Return an array of numbers as a tensor, and anything else as it is."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        # from_numpy shares memory, which it can do only with a writable, dense array.
        return torch.from_numpy(value if value.flags.carray else value.copy())
    return value
