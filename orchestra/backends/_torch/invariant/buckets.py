"""Adds up replicated gradients in the order of their batches, a bucket at a time.

In each round every rank has one batch. Each owns a slice of each bucket, gets that slice from all
ranks, and adds the pieces one after another. After a step's last round, the slices are gathered.
"""

from collections import Counter, deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch

from orchestra.backends._torch.invariant.exchange import Exchange, late_gradient

_BYTES_ON_CPU, _BYTES = 1 << 22, 1 << 25
"""Of a bucket. The sums do not depend on them."""


class _Piece(NamedTuple):
    """Some of a parameter's elements, in the order of their memory."""

    parameter: int
    in_parameter: slice
    in_bucket: slice


class _Bucket(NamedTuple):
    pieces: list[_Piece]
    total: torch.Tensor
    """Of this rank's slice."""


class OrderedBuckets:
    """Beside the gradients it needs this rank's slice of them, and three buckets."""

    def __init__(self, parameters: Sequence[Any], exchange: Exchange) -> None:
        self._parameters, self._exchange = parameters, exchange
        self._strides = [torch.empty_like(each, device="meta").stride() for each in parameters]
        self._buckets = list(_buckets_of(parameters, exchange.size))
        largest = max((each.total.nbytes for each in self._buckets), default=0) * exchange.size
        self._buffers = {
            device: torch.zeros(3, largest + -largest % 16, dtype=torch.uint8, device=device)
            for device in {each.device for each in parameters}
        }
        self._overlaps = False
        self.used: set[int] = set()
        """The parameters that this rank has given a gradient in this step."""

    def begin_step(self) -> None:
        self.used.clear()
        for bucket in self._buckets:
            bucket.total.zero_()

    @contextmanager
    def round(self, *, counts: bool, is_last: bool, is_one_pass: bool) -> Iterator[None]:
        """Add the gradients that the block makes, if it *counts*.

        Buckets leave during the backward pass, once one has been seen to give each gradient whole.
        """
        self._is_last, self._waiting = is_last, deque(self._buckets)
        self._under_way: deque[Iterator[bool]] = deque()
        self._arrivals: Counter[int] = Counter()
        overlaps = self._overlaps and counts and is_one_pass
        self._drop_gradients()
        with ExitStack() as hooks:
            for index, parameter in enumerate(self._parameters):
                arrive = partial(self._arrive, index, overlaps)
                hooks.enter_context(parameter.register_post_accumulate_grad_hook(arrive))
            yield
        if counts:
            self._overlaps = set(self._arrivals.values()) == {1}
        else:
            self._drop_gradients()
        while self._waiting:
            self._send_next()
        while self._under_way:
            self._advance()
        if not is_last:
            self._drop_gradients()

    def _drop_gradients(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None

    def _arrive(self, index: int, overlaps: bool, _: torch.Tensor) -> None:
        if overlaps and index in self._arrivals:
            raise late_gradient()
        self._arrivals[index] += 1
        while overlaps and self._waiting and self._is_ready(self._waiting[0]):
            self._send_next()

    def _is_ready(self, bucket: _Bucket) -> bool:
        return all(piece.parameter in self._arrivals for piece in reversed(bucket.pieces))

    def _send_next(self) -> None:
        self._under_way.append(self._journey(self._waiting.popleft()))
        self._advance()

    def _advance(self) -> None:
        """The oldest goes first, and so frees the buffer that the next one needs."""
        self._under_way = deque([each for each in self._under_way if next(each, False)])

    def _journey(self, bucket: _Bucket) -> Iterator[bool]:
        """It pauses wherever it would wait for the other ranks."""
        total, exchange = bucket.total, self._exchange
        sent, received, gathered = (
            each[: total.nbytes * exchange.size].view(total.dtype)
            for each in self._buffers[total.device]
        )
        for index, in_parameter, in_bucket in bucket.pieces:
            if (gradient := self._flat_gradient(index)) is None:
                sent[in_bucket].zero_()
            else:
                sent[in_bucket].copy_(gradient[in_parameter])
                if not in_parameter.start:  # later, it may be one that was made for the totals
                    self.used.add(index)
        add = exchange.add_in_order(total, sent, received)
        yield True
        add()
        if not self._is_last:
            return
        wait = exchange.gather(total, gathered)
        yield True
        totals = wait()
        for index, in_parameter, in_bucket in bucket.pieces:
            if (gradient := self._flat_gradient(index)) is None:
                self._parameters[index].grad = torch.zeros_like(self._parameters[index])
                gradient = self._flat_gradient(index)
            assert gradient is not None
            gradient[in_parameter].copy_(totals[in_bucket])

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
        room = (_BYTES_ON_CPU if parameter.is_cpu else _BYTES) // parameter.itemsize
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
