"""Averages the ranks' gradients, with the buckets and the roundings of torch's DDP.

DDP keeps its buckets from step to step only while it looks for unused parameters, which costs it a
collective. Here the loss and the marks of use travel in the last bucket.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from orchestra.backends._torch.arrivals import Buckets
from orchestra.distributed import ProcessGroup

_FIRST_BYTES, _BYTES = 1 << 20, 25 << 20
_LOSS = -1
"""It is laid out as a float32 parameter before the others. No gradient arrives for it."""


class AveragedBuckets(Buckets):
    """A ring's sums round by the length of a bucket, so a run of format 1 has its *marks_apart*."""

    def __init__(
        self, parameters: Sequence[Any], device: Any, group: ProcessGroup, *, marks_apart: bool
    ) -> None:
        self._group, loss = group, torch.zeros(1, dtype=torch.float32, device=device)
        super().__init__(parameters, _members_of({_LOSS: loss, **dict(enumerate(parameters))}))
        self._flats: list[torch.Tensor] = []
        self._views: dict[int, torch.Tensor] = {}
        for members in self._members:
            like = [loss if each == _LOSS else parameters[each] for each in members]
            lengths = [each.numel() for each in like]
            marks = len(parameters) * (_LOSS in members and not marks_apart)
            self._flats.append(like[0].new_zeros(sum(lengths) + marks))
            *parts, rest = torch.split(self._flats[-1], [*lengths, marks])
            for index, part in zip(members, parts, strict=True):
                self._views[index] = part if index == _LOSS else self._laid_out(part, index)
        self._marks = loss.new_zeros(len(parameters)) if marks_apart else rest
        self._marks_apart, self._under_way = marks_apart, list[Any]()
        self.loss = self._views[_LOSS]
        """This rank's, until `finish` makes it the mean."""

    @torch.no_grad()
    def finish(self) -> None:
        """Give each parameter that any rank has used the mean of the gradients."""
        is_used = [each.grad is not None for each in self._parameters]
        if is_whole := all(is_used):
            self._marks.fill_(1)
        else:
            self._marks.copy_(torch.tensor(is_used))
        with self._group.talking():
            self.send_rest()
            if self._marks_apart:
                dist.all_reduce(self._marks)
            while self._under_way:
                self._under_way.pop(0).wait()
        # Only a rank that lacks a gradient has to wait for the device.
        for index, is_marked in enumerate(is_used if is_whole else self._marks.tolist()):
            parameter = self._parameters[index]
            if is_marked:
                if parameter.grad is None:
                    parameter.grad = torch.empty_like(parameter)
                parameter.grad.copy_(self._views[index])

    @torch.no_grad()
    def _send(self, number: int) -> None:
        share = 1 / self._group.size
        for index in self._members[number]:
            gradient = self.loss if index == _LOSS else self._parameters[index].grad
            if gradient is None:
                self._views[index].zero_()
            else:
                torch.mul(gradient, share, out=self._views[index])
        self._under_way.append(dist.all_reduce(self._flats[number], async_op=True))


def _members_of(tensors: dict[int, torch.Tensor]) -> list[list[int]]:
    """Gradients arrive from the last parameter to the first, so the last bucket is a small one."""
    buckets: list[list[int]] = []
    filling: dict[Any, list[int]] = {}
    room: dict[Any, int] = {}
    for index, tensor in tensors.items():
        if (kind := (tensor.dtype, tensor.device)) not in filling or room[kind] <= 0:
            room[kind] = _BYTES if kind in filling else _FIRST_BYTES
            filling[kind] = []
            buckets.append(filling[kind])
        filling[kind].append(index)
        room[kind] -= tensor.nbytes
    return buckets[::-1]
