"""The closure that an optimiser's `step` gets."""

import inspect
from collections.abc import Callable
from typing import Any, Literal

import torch

from orchestra.codec import is_sharded

Use = Literal["required", "optional"] | None

_SAMPLED_PARAMETERS, _SAMPLED_VALUES = 8, 4096


def use_of_closure(optimizer: Any) -> Use:
    """Of torch's own optimisers, only those that require one do anything with it."""
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    if closure is not None and closure.default is closure.empty:
        return "required"
    is_torchs = inspect.unwrap(optimizer.step).__module__.startswith("torch.optim.")
    return None if closure is None or is_torchs else "optional"


class LazyClosure:
    """Returns the step's loss while its gradients are valid, and else computes both again.

    Most optimisers call their closure before they do anything, and so get it for nothing. A
    sharpness-aware one first moves the weights.
    """

    def __init__(
        self, parameters: list[Any], loss: Callable[[], Any], recompute: Callable[[], Any]
    ) -> None:
        self._parameters = [each for each in parameters if each.grad is not None]
        self._loss, self._recompute = loss, recompute
        self._versions, self._sample = self._read_versions(), self._read_sample()

    def __call__(self) -> torch.Tensor:
        is_valid = self._versions == self._read_versions() and all(
            map(torch.equal, self._sample, self._read_sample())
        )
        return torch.as_tensor(self._loss() if is_valid else self._recompute())

    def _read_versions(self) -> list[Any]:
        return [(p._version, p.grad is not None and p.grad._version) for p in self._parameters]

    def _read_sample(self) -> list[torch.Tensor]:
        """A write to `.data` raises no version. These are bytes, since NaN differs from itself."""
        stride = -(-len(self._parameters) // _SAMPLED_PARAMETERS) or 1
        chosen = [each.detach() for each in self._parameters[::stride] + self._parameters[-1:]]
        flat = ((each.to_local() if is_sharded(each) else each).reshape(-1) for each in chosen)
        return [each[:_SAMPLED_VALUES].clone().view(torch.uint8) for each in flat]
