"""What training changes in a torch model that its `state_dict` does not show."""

from collections.abc import Callable
from typing import Any

import torch

from orchestra.codec import JSON_SCALARS
from orchestra.codec.arrays import fingerprint, is_unmaterialized
from orchestra.codec.unusual_tensors import is_ordinary


def unwrapped(model: Any) -> Any:
    """Return the module inside DDP and `torch.compile`, whose own attributes are no state."""
    if isinstance(model, torch.nn.parallel.DistributedDataParallel):
        return unwrapped(model.module)
    return unwrapped(model._orig_mod) if hasattr(model, "_orig_mod") else model


def hold_buffers(model: torch.nn.Module) -> Callable[[], None]:
    """Copy the buffers, such as running means, and return what puts them back."""
    held = [
        (module._buffers, name, buffer, buffer.detach().clone())
        for module in model.modules()
        for name, buffer in module._buffers.items()
        if buffer is not None and not is_unmaterialized(buffer)
    ]

    def put_back() -> None:
        for buffers, name, buffer, values in held:
            buffers[name] = buffer
            # By value, since batch normalisation writes without raising a tensor's version.
            if not is_ordinary(buffer):  # torch cannot compare it
                buffers[name] = buffer if fingerprint(buffer) == fingerprint(values) else values
            elif not torch.equal(buffer, values):
                with torch.no_grad():
                    buffer.resize_as_(values).copy_(values)

    return put_back


def restore_settings(model: torch.nn.Module, snapshot: dict[str, Any]) -> None:
    """Load the attributes and buffers that earlier releases kept beside the optimiser's state."""
    owners: dict[str, Any] = {**dict(model.named_modules()), **dict(model.named_parameters())}
    for key, value in snapshot["attributes"].items():
        owner, _, attribute = key.rpartition(".")
        if owner in owners and type(getattr(owners[owner], attribute, None)) in JSON_SCALARS:
            setattr(owners[owner], attribute, value)
    for name, buffer in snapshot["buffers"].items():
        owner, _, attribute = name.rpartition(".")
        current = getattr(owners[owner], attribute, None)
        device = (next(model.parameters(), buffer) if current is None else current).device
        owners[owner].register_buffer(attribute, buffer.to(device), persistent=False)
