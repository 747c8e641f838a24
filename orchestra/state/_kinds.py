"""The kinds of live object that a part may be, each with its saving and its loading."""

import sys
from collections.abc import Callable, Container
from typing import Any

import numpy as np

from orchestra.codec import is_sharded, is_tensor
from orchestra.codec.arrays import is_unmaterialized
from orchestra.rng import generators

Read = Callable[[Any], Any]
"""Unpacks a piece of a saved state. Reading piece by piece keeps little in memory at once."""


class Stateful:
    """An object with `state_dict` and `load_state_dict`. Its subclasses know more of theirs."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def save(self) -> Any:
        return self.value.state_dict()

    def load(self, packed: Any, read: Read) -> None:
        self.value.load_state_dict(read(packed))


class Generator(Stateful):
    def save(self) -> Any:
        return generators.state_of(self.value)

    def load(self, packed: Any, read: Read) -> None:
        generators.restore(self.value, read(packed))


class Array(Stateful):
    """An array or a tensor that others hold too, such as a parameter of no module."""

    def save(self) -> Any:
        return {"values": self.value, "gradient": _gradient_of(self.value)}

    def load(self, packed: Any, read: Read) -> None:
        array, saved = self.value, read(packed["values"])
        if (array.shape, array.dtype) != (saved.shape, saved.dtype):
            raise ValueError(f"it was saved as {saved.dtype} of shape {tuple(saved.shape)}")
        overwritten(array, saved)
        if is_tensor(array) and array.requires_grad:
            _set_gradient(array, read(packed["gradient"]))


class Module(Stateful):
    """Its gradients are state too, since a loop may add to them over several steps."""

    def __init__(self, value: Any) -> None:
        from orchestra.state.torch_modules import ModelSettings, unwrapped

        super().__init__(unwrapped(value))
        self._settings = ModelSettings(self.value)

    def save(self) -> Any:
        gradients = {name: _gradient_of(each) for name, each in self.value.named_parameters()}
        return {
            "weights": dict(self.value.state_dict()),
            "gradients": {name: each for name, each in gradients.items() if each is not None},
            "settings": self._settings.changes(),
        }

    def load(self, packed: Any, read: Read) -> None:
        state, saved = self.value.state_dict(), packed["weights"]
        for name in state.keys() - saved.keys():
            del state[name]
        for name, each in saved.items():
            if each is not None or name not in state:  # None for a lazy one that has no shape yet
                state[name] = overwritten(state.get(name), read(each))
        self.value.load_state_dict(state)
        self._settings.restore(read(packed["settings"]))
        for name, parameter in self.value.named_parameters():
            _set_gradient(parameter, read(packed["gradients"].get(name)))


class Optimizer(Stateful):
    """It also saves those of its parameters whose ids no other part *holds*."""

    holds: Container[int] = ()

    def save(self) -> Any:
        loose = {str(n): Array(p).save() for n, p in self._numbered() if id(p) not in self.holds}
        has_stepped = getattr(self._inner(), "_opt_called", False)
        return {"state": self.value.state_dict(), "parameters": loose, "has_stepped": has_stepped}

    def load(self, packed: Any, read: Read) -> None:
        load_optimizer(self.value, lambda: self.value.load_state_dict(read(packed["state"])))
        # Or a scheduler whose first step comes right after the resume would warn of a wrong order.
        self._inner()._opt_called = packed["has_stepped"]
        for number, parameter in self._numbered():
            if saved := packed["parameters"].get(str(number)):
                Array(parameter).load(saved, read)

    def _inner(self) -> Any:
        return getattr(self.value, "optimizer", self.value)  # Accelerate's wrapper has one

    def _numbered(self) -> list[tuple[int, Any]]:
        return list(enumerate(p for group in self.value.param_groups for p in group["params"]))


class Accelerator(Stateful):
    """Accelerate's `accumulate` counts its calls there, and `fp16` has its scaler there."""

    def save(self) -> Any:
        scaler = self.value.scaler
        return [self.value.step, self.value.sync_gradients, scaler and scaler.state_dict()]

    def load(self, packed: Any, read: Read) -> None:
        self.value.step, self.value.sync_gradients, scaler = read(packed)
        if scaler and self.value.scaler:
            self.value.scaler.load_state_dict(scaler)


def kind_of(value: object) -> type[Stateful] | None:
    """Return the kind of an object that only the script can build, so that it is never replaced."""
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.nn.Module):
        return Module
    if torch and isinstance(value, torch.optim.Optimizer):
        return Optimizer
    if torch and isinstance(value, torch.Tensor) and value.requires_grad and value.is_leaf:
        return Array
    if isinstance(value, getattr(sys.modules.get("accelerate.accelerator"), "Accelerator", ())):
        return Accelerator
    if generators.is_generator(value):
        return Generator
    has_methods = hasattr(value, "state_dict") and hasattr(value, "load_state_dict")
    return Stateful if has_methods and not isinstance(value, type) else None


def overwritten(current: Any, saved: Any) -> Any:
    """Return *current* with the elements of *saved*, if it can take them; and else *saved*.

    A model that is loaded through this never has a second copy of its weights beside it.
    """
    if not _fits(current, saved):
        return saved
    if is_tensor(current):
        current.detach().copy_(saved)
    else:
        current[...] = saved
    return current


def load_optimizer(optimizer: Any, load: Callable[[], None]) -> None:
    """Call *load*, with the old state out of its way, and keep the dicts of the groups."""
    groups, torch = optimizer.param_groups, sys.modules.get("torch")
    if torch and isinstance(optimizer, torch.optim.Optimizer):
        optimizer.state.clear()
    load()
    loaded = optimizer.param_groups
    # Loading makes new groups, but the script or a callback may have kept one of the old.
    for old, new in zip(groups, loaded, strict=False):
        if old is not new:
            old.clear()
            old.update(new)
    loaded[: len(groups)] = groups[: len(loaded)]


def _fits(current: Any, saved: Any) -> bool:
    if is_tensor(current) and is_tensor(saved):
        is_plain = not (is_unmaterialized(current) or current.is_sparse or current.is_meta)
        steps = zip(current.shape, current.stride(), strict=True) if is_plain else ()
        is_writable = is_plain and all(stride or size < 2 for size, stride in steps)
        is_writable &= is_sharded(current) == is_sharded(saved)
    else:
        are_arrays = isinstance(current, np.ndarray) and isinstance(saved, np.ndarray)
        is_writable = are_arrays and current.flags.writeable
    return is_writable and (current.shape, current.dtype) == (saved.shape, saved.dtype)


def _gradient_of(array: Any) -> Any:
    gradient = array.grad if is_tensor(array) and array.is_leaf else None
    if gradient is not None and gradient.is_sparse:  # as it lies, since sums depend on the order
        return gradient._indices(), gradient._values()
    return gradient


def _set_gradient(parameter: Any, saved: Any) -> None:
    import torch

    if isinstance(saved, tuple):
        saved = torch.sparse_coo_tensor(saved[0], saved[1], parameter.shape, check_invariants=True)
    elif saved is not None:
        saved = overwritten(
            parameter.grad if _fits(parameter.grad, saved) else torch.empty_like(parameter), saved
        )
    parameter.grad = saved
