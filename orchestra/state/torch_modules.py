"""What training changes in a torch model that its `state_dict` does not show."""

from collections.abc import Callable
from typing import Any

import torch

from orchestra.codec import JSON_SCALARS
from orchestra.codec.arrays import is_unmaterialized

# Transformers' note that it has installed hooks, which a new process has yet to install.
_OF_THIS_PROCESS = ("_output_capturing_hooks_installed",)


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
        if buffer is not None and not (is_unmaterialized(buffer) or buffer.is_sparse)
    ]

    def put_back() -> None:
        for buffers, name, buffer, values in held:
            buffers[name] = buffer
            # By value, since batch normalisation writes without raising a tensor's version.
            if not torch.equal(buffer, values):
                with torch.no_grad():
                    buffer.resize_as_(values).copy_(values)

    return put_back


class ModelSettings:
    """Tracks modules' plain attributes (dropout rates, modes, counters), `requires_grad`, and
    buffers that are not persistent.

    Only what differs from the start is saved, so that a change in the user's code takes effect.
    """

    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model
        self._at_start = {key: getattr(*place) for key, place in self._places().items()}
        self._buffers_at_start = {n: (b, b._version) for n, b in self._loose_buffers().items()}

    def changes(self) -> dict[str, Any]:
        now = {key: getattr(*place) for key, place in self._places().items()}
        buffers = {}
        for name, buffer in self._loose_buffers().items():
            original, version = self._buffers_at_start.get(name, (None, 0))
            if buffer is not original or buffer._version != version:
                buffers[name] = buffer
        changed = {
            k: v for k, v in now.items() if k not in self._at_start or v != self._at_start[k]
        }
        return {"attributes": changed, "buffers": buffers}

    def restore(self, changes: dict[str, Any]) -> None:
        owners = self._owners()
        for key, value in {**self._at_start, **changes["attributes"]}.items():
            owner, _, attribute = key.rpartition(".")
            current = getattr(owners.get(owner), attribute, None)
            # An attribute that has since become an object, such as a cache, is not ours to reset.
            if owner in owners and type(current) in JSON_SCALARS and current is not value:
                setattr(owners[owner], attribute, value)
        for name, buffer in changes["buffers"].items():
            owner, _, attribute = name.rpartition(".")
            current = getattr(owners[owner], attribute, None)
            if current is None:
                current = next(self._model.parameters(), buffer)
            owners[owner].register_buffer(attribute, buffer.to(current.device), persistent=False)

    def _owners(self) -> dict[str, Any]:
        return {**dict(self._model.named_modules()), **dict(self._model.named_parameters())}

    def _places(self) -> dict[str, tuple[Any, str]]:
        places = {}
        for name, owner in self._owners().items():
            is_module = isinstance(owner, torch.nn.Module)
            scalars = (key for key, value in vars(owner).items() if type(value) in JSON_SCALARS)
            for attribute in scalars if is_module else ["requires_grad"]:
                if attribute not in _OF_THIS_PROCESS:
                    places[f"{name}.{attribute}"] = (owner, attribute)
        return places

    def _loose_buffers(self) -> dict[str, torch.Tensor]:
        return {
            f"{name}.{key}": buffer
            for name, module in self._model.named_modules()
            for key, buffer in module.named_buffers(recurse=False)
            if key in module._non_persistent_buffers_set and not buffer.is_inference()
        }
