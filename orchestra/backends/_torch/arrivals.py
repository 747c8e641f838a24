"""Lets buckets of gradients leave during the backward pass, in one order on every rank."""

import weakref
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch.autograd.graph import get_gradient_edge


class Buckets(ABC):
    """*members* has the parameters of each bucket, by their numbers.

    The first pass is only watched. It shows whether each gradient arrives whole, and whether some
    never do, so that later passes need to be searched for those.
    """

    def __init__(self, parameters: Sequence[Any], members: list[list[int]]) -> None:
        self._parameters, self._members = parameters, members
        self._strides = [torch.empty_like(each, device="meta").stride() for each in parameters]
        # A parameter's node, and so its hook, lasts only as long as something holds it.
        self._nodes = [get_gradient_edge(each).node for each in parameters]
        for index, node in enumerate(self._nodes):
            node.register_hook(partial(_arrive, weakref.ref(self), index))
        self._is_first, self._overlaps, self._searches = True, False, False
        self._arrived: Counter[int] | None = None
        self._absent: set[int] = set()
        self._sent = 0

    def expect(self, loss: torch.Tensor) -> None:
        """Its backward pass is the last before `send_rest`."""
        self._arrived, self._absent = Counter(), set()
        if self._is_first or self._searches:
            reached = _nodes_under(loss)
            self._absent = {
                index
                for index, node in enumerate(self._nodes)
                # A parameter that was cast or moved has another node, and is waited for to the end.
                if node not in reached and self._node_of(index) in (node, None)
            }

    def send_rest(self) -> None:
        if self._is_first and (arrived := self._arrived):
            self._is_first, self._overlaps = False, max(arrived.values()) == 1
            # Reentrant checkpointing hides parameters from the search.
            self._searches = bool(self._absent) and self._absent.isdisjoint(arrived)
        for number in range(self._sent, len(self._members)):
            self._send(number)
        self.forget()

    def forget(self) -> None:
        self._arrived, self._sent = None, 0

    @abstractmethod
    def _send(self, number: int) -> None: ...

    def _arrive(self, index: int) -> None:
        if (arrived := self._arrived) is None:
            return
        if self._overlaps and (index in arrived or index in self._absent):
            raise late_gradient()
        arrived[index] += 1
        while self._overlaps and self._sent < len(self._members) and self._is_ready(arrived):
            self._sent += 1
            self._send(self._sent - 1)

    def _node_of(self, index: int) -> Any:
        parameter = self._parameters[index]
        return get_gradient_edge(parameter).node if parameter.requires_grad else None

    def _is_ready(self, arrived: Counter[int]) -> bool:
        return all(each in arrived or each in self._absent for each in self._members[self._sent])

    def _laid_out(self, flat: torch.Tensor, index: int) -> torch.Tensor:
        """Return a view of *flat* with the shape and the strides of that parameter's gradient."""
        return flat.as_strided(self._parameters[index].shape, self._strides[index])


def _arrive(buckets: "weakref.ref[Buckets]", index: int, *_: object) -> None:
    if living := buckets():
        living._arrive(index)


def _nodes_under(loss: torch.Tensor) -> set[Any]:
    seen: set[Any] = {None}
    nodes: list[Any] = [loss.grad_fn]
    while nodes:
        if (node := nodes.pop()) not in seen:
            seen.add(node)
            nodes += [each for each, _ in node.next_functions]
    return seen


def late_gradient() -> ValueError:
    return ValueError(
        "A parameter got a gradient after its bucket had left for the other ranks. Add up a "
        "batch's losses and call backward() once, and checkpoint activations with "
        "use_reentrant=False."
    )
