"""The kinds of live object that a part may be, each with its saving and its loading."""

import sys
from collections.abc import Callable, Container, Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from orchestra.codec import is_sharded, is_tensor, strict_json, to_plain
from orchestra.codec.arrays import is_unmaterialized
from orchestra.codec.unusual_tensors import is_composite, is_sparse
from orchestra.errors import UnstorableError
from orchestra.rng import generators
from orchestra.state import digests
from orchestra.state._offloading import offload_again, offloaded_state
from orchestra.support import logger

FIRST_SETTINGS = "_orchestra_first_settings"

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

    def differences(self, packed: Any, read: Read, path: str) -> Iterator[str]:
        """Say where it is not what has been loaded into it."""
        yield from digests.differences(packed, read, self.save(), path)


class Generator(Stateful):
    def save(self) -> Any:
        return generators.state_of(self.value)

    def load(self, packed: Any, read: Read) -> None:
        generators.restore(self.value, read(packed))


class Array(Stateful):
    """An array or a tensor that others hold too, such as a parameter of no module."""

    def save(self) -> Any:
        return {"values": self.value, "gradient": _gradient_of(self.value)}

    def differences(self, packed: Any, read: Read, path: str) -> Iterator[str]:
        yield from digests.differences(packed["values"], read, self.value, path)

    def load(self, packed: Any, read: Read) -> None:
        array, saved = self.value, read(packed["values"])
        if (array.shape, array.dtype) != (saved.shape, saved.dtype):
            raise ValueError(f"it was saved as {saved.dtype} of shape {tuple(saved.shape)}")
        if _are_composite_alike(array, saved):
            _refill_composite(array, saved)
        overwritten(array, saved)
        if is_tensor(array) and array.requires_grad:
            _set_gradient(array, read(packed["gradient"]))


class Module(Stateful):
    """Its gradients are state too, since a loop may add to them over several steps."""

    def __init__(self, value: Any) -> None:
        from orchestra.state.torch_modules import unwrapped

        super().__init__(unwrapped(value))

    def save(self) -> Any:
        gradients = {name: _gradient_of(each) for name, each in self.value.named_parameters()}
        return {
            "weights": dict(self.value.state_dict()),
            "gradients": {name: each for name, each in gradients.items() if each is not None},
        }

    def differences(self, packed: Any, read: Read, path: str) -> Iterator[str]:
        saved = {name: each for name, each in packed["weights"].items() if each is not None}
        yield from digests.differences(saved, read, self.value.state_dict(), path)

    def load(self, packed: Any, read: Read) -> None:
        state, saved = self.value.state_dict(), packed["weights"]
        for name in state.keys() - saved.keys():
            del state[name]
        for name, each in saved.items():
            if each is not None or name not in state:  # None for a lazy one that has no shape yet
                state[name] = overwritten(state.get(name), read(each))
        refill_composite_weights(self.value, state)
        self.value.load_state_dict(state)
        for name, parameter in self.value.named_parameters():
            _set_gradient(parameter, read(packed["gradients"].get(name)))


class Optimizer(Stateful):
    """It also saves those of its parameters whose ids are *loose*, since no other part has them."""

    loose: Container[int] = ()
    is_first = True
    """Or else the loop has built it, and its first settings are not known."""

    def __init__(self, value: Any) -> None:
        super().__init__(value)
        first_settings(value)

    def parameters(self) -> list[Any]:
        return [each for group in self.value.param_groups for each in group["params"]]

    def save(self) -> Any:
        own = enumerate(self.parameters())
        return {
            "state": self.value.state_dict(),
            "parameters": {str(n): Array(p).save() for n, p in own if id(p) in self.loose},
            "has_stepped": getattr(self._inner(), "_opt_called", False),
            "first_settings": first_settings(self.value) if self.is_first else [],
            **offloaded_state(self.value),
        }

    def differences(self, packed: Any, read: Read, path: str) -> Iterator[str]:
        yield from digests.differences(packed["state"], read, self.value.state_dict(), path)

    def load(self, packed: Any, read: Read) -> None:
        load_optimizer(self.value, lambda: read(packed["state"]), self.value.load_state_dict)
        offload_again(self.value, read(packed.get("offloaded", [])))
        warn_of_edited_settings(self.value, read(packed["first_settings"]))
        # Or a scheduler whose first step comes right after the resume would warn of a wrong order.
        self._inner()._opt_called = packed["has_stepped"]
        for number, parameter in enumerate(self.parameters()):
            if saved := packed["parameters"].get(str(number)):
                Array(parameter).load(saved, read)

    def _inner(self) -> Any:
        return getattr(self.value, "optimizer", self.value)  # Accelerate's wrapper has one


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
    with suppress(Exception):  # a config's __getattr__ may raise anything, or return None
        has_methods = callable(value.state_dict) and callable(value.load_state_dict)  # type: ignore[attr-defined]
        return Stateful if has_methods and not isinstance(value, type) else None
    return None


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


def refill_composite_weights(model: Any, weights: dict[str, Any]) -> None:
    """`load_state_dict` refuses a sparse tensor that has gained or lost elements."""
    has_any = any(is_tensor(each) and is_composite(each) for each in weights.values())
    for name, own in model.state_dict(keep_vars=True).items() if has_any else ():
        if _are_composite_alike(own, saved := weights.get(name)):
            _refill_composite(own, saved)


def first_settings(optimizer: Any) -> list[dict[str, Any]]:
    """Return the settings of its groups as the script gave them, before any run changed those."""
    if FIRST_SETTINGS not in (attributes := getattr(optimizer, "__dict__", {})):
        attributes[FIRST_SETTINGS] = list(map(_settings_of, getattr(optimizer, "param_groups", ())))
    settings: list[dict[str, Any]] = attributes[FIRST_SETTINGS]
    return settings


def warn_of_edited_settings(optimizer: Any, saved: list[dict[str, Any]]) -> None:
    edits = {
        f"{name} from {before[name]} to {value}": None
        for before, now in zip(saved, first_settings(optimizer), strict=False)
        for name, value in strict_json.differing(now, before).items()
        if name in before
    }
    if edits:
        getattr(optimizer, "__dict__", {})[FIRST_SETTINGS] = saved  # what the run goes on with
        logger.warning(
            f"The script has changed its {type(optimizer).__name__}'s {', '.join(edits)}, which "
            "has no effect: a resume goes on with the saved settings. To change one, write to "
            "param_groups in a step, or start a new run."
        )


def load_optimizer(
    optimizer: Any,
    read: Callable[[], Any],
    load: Callable[[Any], None],
    *,
    keeps_dtypes: bool = True,
) -> None:
    """Load the state that `read()` returns, with the old one out of its way.

    The groups stay the same dicts. None says that nothing is to be loaded.
    """
    groups, torch = optimizer.param_groups, sys.modules.get("torch")
    if is_of_torch := torch and isinstance(optimizer, torch.optim.Optimizer):
        optimizer.state.clear()
    if (saved := read()) is None:
        return
    load(saved)
    if is_of_torch and keeps_dtypes:
        _undo_casts(optimizer, saved)
    loaded = optimizer.param_groups
    # Loading makes new groups, but the script or a callback may have kept one of the old.
    for old, new in zip(groups, loaded, strict=False):
        if old is not new:
            old.clear()
            old.update(new)
    loaded[: len(groups)] = groups[: len(loaded)]


def _settings_of(group: dict[str, Any]) -> dict[str, Any]:
    settings = {}
    for name in group.keys() - {"params", "param_names", "initial_lr"}:
        with suppress(UnstorableError):
            # A scheduler has already replaced the rate.
            settings[name] = to_plain(group.get("initial_lr" * (name == "lr"), group[name]), name)
    return dict(sorted(settings.items()))


def _undo_casts(optimizer: Any, saved: dict[str, Any]) -> None:
    """torch gives all state its parameter's dtype, which rounds off float32 copies and counters."""
    numbers = (number for group in saved.get("param_groups", ()) for number in group["params"])
    parameters = (each for group in optimizer.param_groups for each in group["params"])
    for number, parameter in zip(numbers, parameters, strict=False):
        loaded = optimizer.state.get(parameter, {})
        for name, value in saved.get("state", {}).get(number, {}).items():
            now = loaded.get(name)
            if is_tensor(value) and is_tensor(now) and is_sharded(now) == is_sharded(value):
                loaded[name] = value.to(now.device) if now.dtype != value.dtype else now
            elif isinstance(value, str) and name in loaded:
                loaded[name] = value


def _fits(current: Any, saved: Any) -> bool:
    if is_tensor(current) and is_tensor(saved):
        is_plain = not (is_unmaterialized(current) or current.is_meta)
        is_plain = is_plain and not (is_composite(current) or is_composite(saved))
        steps = zip(current.shape, current.stride(), strict=True) if is_plain else ()
        is_writable = is_plain and all(stride or size < 2 for size, stride in steps)
        is_writable &= is_sharded(current) == is_sharded(saved)
    else:
        are_arrays = isinstance(current, np.ndarray) and isinstance(saved, np.ndarray)
        is_writable = are_arrays and current.flags.writeable
    return is_writable and (current.shape, current.dtype) == (saved.shape, saved.dtype)


def _are_composite_alike(current: Any, saved: Any) -> bool:
    are_tensors = is_tensor(current) and is_tensor(saved)
    return are_tensors and is_composite(current) and _nature(current) == _nature(saved)


def _nature(tensor: Any) -> object:
    return tensor.layout, tensor.dtype, tensor.shape


def _refill_composite(current: Any, saved: Any) -> None:
    """Not through `detach`, which gives it indices or scales of its own."""
    with sys.modules["torch"].no_grad():
        saved = saved.to(current.device)
        if is_sparse(current) and not current.is_sparse:  # one of the compressed layouts
            current.resize_as_sparse_(saved)
        current.copy_(saved)


def _gradient_of(array: Any) -> Any:
    gradient = array.grad if is_tensor(array) and array.is_leaf else None
    if gradient is not None and gradient.is_sparse:  # as it lies, since sums depend on the order
        return gradient._indices(), gradient._values()
    return gradient


def _set_gradient(parameter: Any, saved: Any) -> None:
    import torch

    if isinstance(saved, tuple):
        saved = torch.sparse_coo_tensor(saved[0], saved[1], parameter.shape, check_invariants=True)
    elif saved is not None and not is_sparse(saved):
        saved = overwritten(
            parameter.grad if _fits(parameter.grad, saved) else torch.empty_like(parameter), saved
        )
    parameter.grad = saved
