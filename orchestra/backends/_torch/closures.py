"""The closure that an optimiser's `step` gets."""

import inspect
import sys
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


def takes_closure_first(optimizer: Any) -> bool:
    """A scheduler's patch of `step` shows its `self`."""
    taken = (p for p in inspect.signature(optimizer.step).parameters.values() if p.name != "self")
    first = next(taken, None)
    return first is not None and first.name == "closure" and first.kind is not first.KEYWORD_ONLY


class LazyClosure:
    """Returns the step's loss while its gradients are valid, and else computes both again.

    Most optimisers call their closure before they do anything, and so get it for nothing. A
    sharpness-aware one first moves the weights. A wrapper that scales the gradients or decays the
    weights, and then passes the closure on, needs the gradients to stay as they are.
    """

    def __init__(
        self, parameters: list[Any], loss: Callable[[], Any], recompute: Callable[[], Any]
    ) -> None:
        self._parameters = [each for each in parameters if each.grad is not None]
        self._loss, self._recompute = loss, recompute
        self._versions, self._sample = [p._version for p in self._parameters], self._read_sample()
        self._gradient_versions = [p.grad._version for p in self._parameters]
        self._is_stale = False

    def __call__(self) -> torch.Tensor:
        caller = sys._getframe(1).f_globals.get("__name__", "")
        is_passed_on = caller.startswith("torch.optim.") and caller != torch.optim.LBFGS.__module__
        self._is_stale = (
            self._is_stale or self._are_cleared() or (not is_passed_on and self._have_moved())
        )
        return torch.as_tensor(self._recompute() if self._is_stale else self._loss())

    def _are_cleared(self) -> bool:
        gradients = [each.grad for each in self._parameters if each.grad is not None]
        is_untouched = self._gradient_versions == [each._version for each in gradients]
        return not (is_untouched or any(each.any() for each in gradients))

    def _have_moved(self) -> bool:
        return self._versions != [each._version for each in self._parameters] or not all(
            map(torch.equal, self._sample, self._read_sample())
        )

    def _read_sample(self) -> list[torch.Tensor]:
        """A write to `.data` raises no version. These are bytes, since NaN differs from itself."""
        stride = -(-len(self._parameters) // _SAMPLED_PARAMETERS) or 1
        chosen = [each.detach() for each in self._parameters[::stride] + self._parameters[-1:]]
        flat = ((each.to_local() if is_sharded(each) else each).reshape(-1) for each in chosen)
        return [each[:_SAMPLED_VALUES].clone().view(torch.uint8) for each in flat]
