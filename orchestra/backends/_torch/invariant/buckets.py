"""Adds up replicated gradients in the order of their batches, a bucket at a time.

In each round every rank has one batch. Each owns a slice of each bucket, gets that slice from all
ranks, and adds the pieces one after another. After a step's last round, the slices are gathered.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from orchestra.backends._torch.arrivals import Buckets
from orchestra.backends._torch.invariant.exchange import Exchange

_BYTES_ON_CPU, _BYTES = 1 << 22, 1 << 25
"""Of a bucket. The sums do not depend on them."""
_LEAST_SLICE_BYTES = 1 << 19  # each slice is a message and an addition


class _Piece(NamedTuple):
    """Some of a parameter's elements, in the order of their memory."""

    parameter: int
    in_parameter: slice
    in_bucket: slice


class _Bucket(NamedTuple):
    pieces: list[_Piece]
    total: torch.Tensor
    """Of this rank's slice."""


class OrderedBuckets(Buckets):
    """Beside the gradients it needs this rank's slice of them, three buckets and one gradient."""

    def __init__(self, parameters: Sequence[Any], exchange: Exchange) -> None:
        self._exchange, self._buckets = exchange, list(_buckets_of(parameters, exchange.size))
        members = [[piece.parameter for piece in reversed(each.pieces)] for each in self._buckets]
        super().__init__(parameters, members)
        largest = max((each.total.nbytes for each in self._buckets), default=0) * exchange.size
        self._buffers = {
            device: torch.zeros(3, largest + -largest % 16, dtype=torch.uint8, device=device)
            for device in {each.device for each in parameters}
        }
        self._filling: dict[int, torch.Tensor] = {}
        self.used: set[int] = set()
        """The parameters that this rank has given a gradient in this step."""

    def begin_step(self) -> None:
        self.forget()
        self.used.clear()
        for bucket in self._buckets:
            bucket.total.zero_()

    @contextmanager
    def round(self, *, counts: bool, is_last: bool) -> Iterator[None]:
        """Add the gradients that the block makes, if it *counts*."""
        self._is_last, self._under_way = is_last, list[Iterator[bool]]()
        self._drop_gradients()
        yield
        if not counts:
            self._drop_gradients()
        self.send_rest()
        while self._under_way:
            self._advance()

    def _drop_gradients(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None

    def _send(self, number: int) -> None:
        self._under_way.append(self._journey(self._buckets[number]))
        self._advance()

    def _advance(self) -> None:
        """The oldest goes first, and so frees the buffer that the next one needs."""
        self._under_way = [each for each in self._under_way if next(each, False)]

    def _journey(self, bucket: _Bucket) -> Iterator[bool]:
        """It pauses wherever it would wait for the other ranks."""
        total, exchange = bucket.total, self._exchange
        sent, received, gathered = (
            each[: total.nbytes * exchange.size].view(total.dtype)
            for each in self._buffers[total.device]
        )
        for piece in bucket.pieces:
            self._move(piece, sent[piece.in_bucket])
        add = exchange.add_in_order(total, sent, received)
        yield True
        add()
        if not self._is_last:
            return
        wait = exchange.gather(total, gathered)
        yield True
        totals = wait()
        for index, in_parameter, in_bucket in bucket.pieces:
            parameter = self._parameters[index]
            # The batch's own gradient may share its memory, even with one that is still on its way.
            if not in_parameter.start:
                self._filling[index] = parameter.new_empty(parameter.numel())
            self._filling[index][in_parameter].copy_(totals[in_bucket])
            if in_parameter.stop == parameter.numel():
                parameter.grad = self._laid_out(self._filling.pop(index), index)

    def _move(self, piece: _Piece, into: torch.Tensor) -> None:
        if (gradient := self._flat_gradient(piece.parameter)) is None:
            into.zero_()
            return
        into.copy_(gradient[piece.in_parameter])
        self.used.add(piece.parameter)
        if piece.in_parameter.stop == gradient.numel():  # the next gradient can have its memory
            self._parameters[piece.parameter].grad = None

    def _flat_gradient(self, index: int) -> torch.Tensor | None:
        parameter = self._parameters[index]
        if (gradient := parameter.grad) is None:
            return None
        if gradient.layout != torch.strided:
            raise ValueError("rank_invariant cannot add sparse gradients. Use sparse=False.")
        if gradient.stride() != self._strides[index]:
            gradient = parameter.grad = torch.empty_like(parameter).copy_(gradient)
        return torch.as_strided(gradient.detach(), [gradient.numel()], [1])


def _buckets_of(parameters: Sequence[torch.Tensor], ranks: int) -> Iterator[_Bucket]:
    """The last parameters come first, as their gradients do. A large one spans several buckets."""
    filling: dict[tuple[torch.dtype, torch.device], list[_Piece]] = {}

    def closed(dtype: torch.dtype, device: torch.device) -> _Bucket:
        pieces = filling.pop((dtype, device))
        length = -(-pieces[-1].in_bucket.stop // ranks)
        return _Bucket(pieces, torch.zeros(length, dtype=dtype, device=device))

    for index, parameter in reversed(list(enumerate(parameters))):
        size = max(_BYTES_ON_CPU if parameter.is_cpu else _BYTES, ranks * _LEAST_SLICE_BYTES)
        room = size // parameter.itemsize
        kind, done = (parameter.dtype, parameter.device), 0
        while done < parameter.numel():
            pieces = filling.setdefault(kind, [])
            start = pieces[-1].in_bucket.stop if pieces else 0
            count = min(parameter.numel() - done, room - start)
            pieces.append(_Piece(index, slice(done, done + count), slice(start, start + count)))
            done += count
            if start + count == room:
                yield closed(*kind)
    yield from [closed(*kind) for kind in list(filling)]
