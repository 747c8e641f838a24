"""A norm and a checksum that do not depend on how tensors are split, since they add integers."""

from collections.abc import Sequence
from typing import Any

import torch

from orchestra.backends._torch.invariant.exchange import Exchange
from orchestra.codec import is_sharded

_BITS = 19
"""A tensor's largest element is scaled to below 2 ** 19, so that 2 ** 24 squares fit in 63 bits."""
_CHUNK_ON_CPU, _CHUNK = 1 << 17, 1 << 24
_LOW = 1 << 31
_WORDS = {1: torch.uint8, 2: torch.int16}


def local(tensor: Any) -> torch.Tensor:
    own: torch.Tensor = tensor.to_local() if is_sharded(tensor) else tensor
    return own.detach()


@torch.no_grad()
def norm(gradients: Sequence[torch.Tensor], exchange: Exchange) -> torch.Tensor:
    """Each rank reads its own part of each. A square counts to 2 ** -36 of its tensor's largest."""
    if not gradients:
        return torch.zeros(())
    parts = [_own_part(each, exchange) for each in gradients]
    device = parts[0].device
    bounds = torch.stack([bound.to(device) for each in parts for bound in _bounds(each)]).float()
    # As integers, since the ranks' maximum of floats may drop a NaN.
    sizes = bounds.abs().view(torch.int32).view(-1, 2).amax(1)
    largest = exchange.maximum(sizes).view(torch.float32)
    exponents = torch.frexp(largest.nan_to_num()).exponent.clamp(min=-100)
    scales = ((127 + _BITS - exponents) << 23).view(torch.float32)  # exact powers of two
    sums, owners = [], []
    for index, (part, scale) in enumerate(zip(parts, scales, strict=True)):
        for chunk in torch.split(part, _CHUNK_ON_CPU if part.is_cpu else _CHUNK):
            scaled = chunk.float() * scale.to(part.device)
            sums.append(scaled.mul_(scaled).long().sum().to(device))
            owners.append(index)
    chunks = torch.stack(sums)
    halves = torch.zeros(len(parts), 2, dtype=torch.int64, device=device).index_add_(
        0,
        torch.tensor(owners).to(device, non_blocking=True),
        torch.stack([chunks // _LOW, chunks % _LOW], 1),
    )
    high, low = exchange.exact_sum(halves).unbind(1)
    squares = ((high + low // _LOW).double() * _LOW + low % _LOW) / scales.double().square()
    return squares.where(largest.isfinite(), largest.double()).sum().sqrt().float()


@torch.no_grad()
def checksums(tensors: Sequence[torch.Tensor], exchange: Exchange | None) -> torch.Tensor:
    """Return the sum of each one's bits. With an *exchange*, each rank reads its own part."""
    sums = []
    for tensor in tensors:
        part = _own_part(tensor, exchange) if exchange else _flat(tensor)
        words = part.view(_WORDS.get(part.itemsize, torch.int32))
        sums.append(words.sum(dtype=torch.int32).to(tensors[0].device))
    own = torch.stack(sums).long()
    return (exchange.exact_sum(own) if exchange else own) % (1 << 32)


def _own_part(tensor: torch.Tensor, exchange: Exchange) -> torch.Tensor:
    if is_sharded(tensor):
        return _flat(local(tensor))
    flat = _flat(tensor)
    length = -(-flat.numel() // exchange.size)
    return flat[exchange.rank * length : (exchange.rank + 1) * length]


def _flat(tensor: torch.Tensor) -> torch.Tensor:
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).contiguous().view(-1)


def _bounds(part: torch.Tensor) -> Sequence[torch.Tensor]:
    return tuple(part.aminmax()) if part.numel() else [part.new_zeros(())] * 2
