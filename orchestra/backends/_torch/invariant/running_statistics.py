"""Updates batch normalisation's running statistics in the order of the batches.

A call makes a statistic `(1 - momentum) * old + momentum * new`. So a batch runs on zeros, which
leaves its own term, and every rank then folds in the terms of all batches.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from orchestra.backends._torch.invariant.exchange import Exchange

_NAMES = ("running_mean", "running_var", "num_batches_tracked")


class RunningStatistics:
    """Those of one step. The model has the old ones until it ends."""

    def __init__(self, model: torch.nn.Module, exchange: Exchange) -> None:
        self._exchange = exchange
        self._layers: list[Any] = [
            each
            for each in model.modules()
            if type(each).forward is torch.nn.BatchNorm2d.forward
            and each.track_running_stats
            and each.momentum is not None
        ]
        self._buffers = [getattr(layer, name) for layer in self._layers for name in _NAMES]
        self._values = self._joined(self._buffers) if self._layers else None

    @contextmanager
    def round(self, *, counts: bool) -> Iterator[None]:
        if self._values is None:
            yield
            return
        terms = [torch.zeros_like(each) for each in self._buffers]
        kept = [1.0] * len(self._layers)

        def swap_in(number: int, layer: Any, *_: object) -> None:
            if layer.training:
                layer._buffers.update(zip(_NAMES, terms[3 * number :], strict=False))
                kept[number] *= 1 - layer.momentum if counts else 1

        def swap_out(number: int, layer: Any, *_: object) -> None:
            layer._buffers.update(zip(_NAMES, self._buffers[3 * number :], strict=False))

        with ExitStack() as hooks:
            for number, layer in enumerate(self._layers):
                hooks.enter_context(layer.register_forward_pre_hook(partial(swap_in, number)))
                out = partial(swap_out, number)
                hooks.enter_context(layer.register_forward_hook(out, always_call=True))
            yield
        factors = torch.tensor([f for each in kept for f in (each, each, 1)], dtype=torch.float64)
        factors = factors.repeat_interleave(torch.tensor([each.numel() for each in terms]))
        added = self._joined(terms) if counts else torch.zeros_like(self._values)
        own = torch.cat([factors.to(added.device, non_blocking=True), added])
        of_ranks = self._exchange.gather(own, own.new_empty(len(own) * self._exchange.size))()
        for factor, term in of_ranks.view(self._exchange.size, 2, -1):
            self._values.mul_(factor).add_(term)

    def end_step(self) -> None:
        if self._values is not None:
            parts = torch.split(self._values, [each.numel() for each in self._buffers])
            for buffer, values in zip(self._buffers, parts, strict=True):
                buffer.copy_(values.view(buffer.shape))

    @staticmethod
    def _joined(tensors: list[torch.Tensor]) -> torch.Tensor:
        return torch.cat([each.to(tensors[0].device, torch.float64).view(-1) for each in tensors])
