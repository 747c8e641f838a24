"""Passes that add nothing of their own, which a rank runs for the collectives inside them."""

import io
import pickle
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch.autograd.graph import get_gradient_edge
from torch.overrides import TorchFunctionMode

from orchestra.backends._torch.outputs import map_tensors
from orchestra.rng import global_rng
from orchestra.state.torch_modules import hold_buffers

_DIFFERENTIATORS = (torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad)


def pickled(batch: Any) -> bytes:
    _BatchPickler(file := io.BytesIO()).dump(batch)
    return file.getvalue()


class _BatchPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """A view would take its whole storage along, and a GPU's tensor that GPU's number."""
        if type(value) is not torch.Tensor:
            return NotImplemented
        own = value.detach().to("cpu", copy=True).requires_grad_(value.requires_grad)
        return own.__reduce_ex__(pickle.DEFAULT_PROTOCOL)  # type: ignore[no-untyped-call]


def hold(model: torch.nn.Module) -> Callable[[], None]:
    """Return what puts back the buffers, the modules' attributes and the global generators."""
    attributes = [(vars(module), dict(vars(module))) for module in model.modules()]
    put_buffers_back, draws = hold_buffers(model), global_rng.capture()

    def put_back() -> None:
        for live, held in attributes:
            live.update(held)
            for name in live.keys() - held.keys():
                del live[name]
        put_buffers_back()
        global_rng.restore(draws)

    return put_back


@contextmanager
def unnoticed(model: torch.nn.Module) -> Iterator[None]:
    put_back = hold(model)
    try:
        yield
    finally:
        put_back()


def times_zero(loss: torch.Tensor) -> torch.Tensor:
    """A mean over no labels has NaN gradients even so. Each is dropped where it arises, before a
    collective can take it to the other ranks.
    """
    zero = loss * 0
    seen, nodes = set(), [zero.grad_fn]
    while nodes:
        # A parameter's node has none after it, and would keep the hook for later passes.
        if (node := nodes.pop()) is not None and node not in seen and node.next_functions:
            seen.add(node)
            node.register_hook(lambda gradients, _: tuple(map(_finite, gradients)))
            nodes += [each for each, _ in node.next_functions]
    return zero


def _finite(gradient: Any) -> Any:
    """An overflow that comes from another rank shows in that rank's own gradients."""
    if gradient is None:
        return None
    return (gradient.coalesce() if gradient.is_sparse else gradient).nan_to_num(0, 0, 0)


@contextmanager
def sifting_gradients(parameters: Iterable[torch.Tensor], *, keeps_zeros: bool) -> Iterator[None]:
    """For the backward pass of a loss times 0: keep only what other ranks' losses send through it.

    A mean over no labels gives NaN, and zeros would make an unused parameter count as used.
    """
    with ExitStack() as stack:
        nodes = [get_gradient_edge(each).node for each in parameters]  # hooks last as these do
        for node in nodes:
            stack.enter_context(node.register_prehook(partial(_sifted, keeps_zeros=keeps_zeros)))
        yield


def _sifted(gradients: tuple[Any], *, keeps_zeros: bool) -> tuple[Any]:
    [gradient] = gradients
    if gradient is None:
        return gradients
    finite = _finite(gradient)
    values = finite.values() if finite.is_sparse else finite
    return (finite if keeps_zeros or values.any() else None,)


class ZeroLosses(TorchFunctionMode):
    """Multiplies by 0 whatever is differentiated, for a step that calls `backward()` itself."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _DIFFERENTIATORS:
            with torch.enable_grad():
                args = (map_tensors(lambda loss: loss * 0, args[0]), *args[1:])
        return func(*args, **(kwargs or {}))
