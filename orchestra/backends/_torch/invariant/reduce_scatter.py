"""Adds up FSDP's gradients in the order of their batches, in place of its reduce-scatter."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule

from orchestra.backends._torch.arrivals import late_gradient
from orchestra.backends._torch.invariant.exchange import Exchange


class OrderedUnits:
    """A unit is a bucket. Beside the shards of the gradients, it needs one more of those."""

    def __init__(
        self, model: torch.nn.Module, parameters: Sequence[Any], exchange: Exchange
    ) -> None:
        self._parameters = parameters
        self.used: set[int] = set()
        """The parameters that this rank has given a gradient in this step."""
        unclaimed = {id(each): index for index, each in enumerate(parameters)}
        modules = [each for each in model.modules() if isinstance(each, FSDPModule)]
        self._units = [_Unit(each, unclaimed, exchange) for each in reversed(modules)]

    def begin_step(self) -> None:
        self.used.clear()
        for unit in self._units:
            unit.total = None
        for parameter in self._parameters:
            parameter.grad = None

    def expect(self, loss: torch.Tensor) -> None:
        """FSDP knows when a unit's gradients are ready."""

    @contextmanager
    def round(self, *, counts: bool, is_last: bool) -> Iterator[None]:
        """Add the gradients that the block makes, if it *counts*."""
        with ExitStack() as hooks:
            for unit in self._units:
                unit.begin_round(hooks, counts=counts)
            yield
        for unit in self._units:
            self.used |= unit.sent
            for index in unit.sent:
                unit.check_holds(self._parameters[index].grad)


class _Unit:
    """It has the two methods of FSDP's `ReduceScatter`.

    FSDP would add each round's sum to the gradients, which groups the terms by round. So the first
    round's output, which FSDP makes the gradients' memory, stays the running total, and later
    rounds add to that and give FSDP zeros.
    """

    def __init__(self, module: Any, unclaimed: dict[int, int], exchange: Exchange) -> None:
        self._module, self._exchange = module, exchange
        self._places = {
            unclaimed.pop(id(parameter)): (owner, name)
            for owner in module.modules()
            for name, parameter in owner.named_parameters(recurse=False)
            if id(parameter) in unclaimed
        }
        self.total: torch.Tensor | None = None
        module.set_custom_reduce_scatter(self)
        module.set_force_sum_reduction_for_comms(True)
        module.set_gradient_divide_factor(1.0)

    def begin_round(self, hooks: ExitStack, *, counts: bool) -> None:
        self._counts, self._is_watching = counts, False
        self._arrived: set[int] = set()
        self.sent: set[int] = set()
        if counts:
            hooks.enter_context(self._module.register_forward_pre_hook(partial(self._watch, hooks)))

    def allocate(self, size: Sequence[int], **kind: Any) -> torch.Tensor:
        return torch.empty(size, **kind)

    def __call__(self, output_tensor: torch.Tensor, input_tensor: torch.Tensor, **_: Any) -> None:
        output_tensor.zero_()
        if self.total is None:
            self.total = output_tensor
        if not self._counts:
            input_tensor.zero_()
        self.sent |= self._arrived
        self._exchange.add_in_order(self.total, input_tensor, torch.empty_like(input_tensor))()

    def check_holds(self, gradient: Any) -> None:
        assert self.total is not None
        storages = (each.untyped_storage() for each in (gradient.to_local(), self.total))
        if len({each.data_ptr() for each in storages}) > 1:
            raise RuntimeError(
                f"The FSDP of torch {torch.__version__} has copied a gradient that rank_invariant "
                "adds to in place. Leave fsdp off, or use torch 2.13."
            )

    def _watch(self, hooks: ExitStack, *_: object) -> None:
        """Only now, after FSDP's own hook, do the modules hold the gathered parameters."""
        for index, (owner, name) in () if self._is_watching else self._places.items():
            arrive = partial(self._arrive, index)
            hooks.enter_context(getattr(owner, name).register_post_accumulate_grad_hook(arrive))
        self._is_watching = True

    def _arrive(self, index: int, _: torch.Tensor) -> None:
        if index in self.sent:
            raise late_gradient()
        self._arrived.add(index)
