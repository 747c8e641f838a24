"""Pickles a tensor with its own elements. torch would take along the whole storage of a view."""

import io
import pickle
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

_MOST_SPAN_AN_ELEMENT = 2


def pickled(value: Any, buffer_callback: Callable[[pickle.PickleBuffer], bool]) -> bytes:
    kind = _Pickler if "torch" in sys.modules else pickle.Pickler
    with io.BytesIO() as file:
        kind(file, protocol=5, buffer_callback=buffer_callback).dump(value)
        return file.getvalue()


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        base = sys.modules["torch"].Tensor
        # One with a way of its own, such as a Parameter, comes back here with its data.
        if not isinstance(value, base) or type(value).__reduce_ex__ is not base.__reduce_ex__:
            return NotImplemented
        is_wrapper = type(value).__torch_dispatch__ is not base.__torch_dispatch__
        if is_wrapper or value.is_nested or value.layout != sys.modules["torch"].strided:
            return NotImplemented
        if value.is_quantized or not value.is_cpu:
            return _compact_copy(value).__reduce_ex__(5)
        return _reduced(value)


def _compact_copy(tensor: Any) -> Any:
    if tensor.untyped_storage().nbytes() <= tensor.nbytes:
        return tensor
    copy = tensor.detach().clone().as_subclass(type(tensor))
    vars(copy).update(vars(tensor))
    return copy.requires_grad_() if tensor.requires_grad else copy


def _reduced(tensor: Any) -> tuple[Any, ...]:
    import torch

    plain = torch.Tensor.as_subclass(tensor, torch.Tensor).detach().resolve_conj().resolve_neg()
    shape, strides = tuple(plain.shape), plain.stride()
    span = _span(shape, strides)
    is_sparing = span <= _MOST_SPAN_AN_ELEMENT * plain.numel()
    elements = plain if is_sparing else plain.contiguous()
    flat = elements.as_strided([span if is_sparing else plain.numel()], [1])
    # numpy() would forbid resizing the user's tensor.
    data = np.from_dlpack(flat.view(torch.uint8)).copy()
    layout = shape, strides if is_sparing else _narrowed(shape, strides), is_sparing
    arguments = (type(tensor), plain.dtype, data, *layout, tensor.requires_grad)
    return _rebuilt, arguments, tensor.__getstate__(), None, None, _set_state


def _span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """Return how many elements of the storage lie from the tensor's first to its last."""
    steps = zip(shape, strides, strict=True)
    return 0 if 0 in shape else 1 + sum((length - 1) * stride for length, stride in steps)


def _narrowed(shape: Sequence[int], strides: Sequence[int]) -> list[int]:
    """Shrink each gap to one element. Without gaps, torch would round its sums differently."""
    narrow, old, new, length, span = list(strides), 1, 1, 1, 1
    for axis in sorted(range(len(shape)), key=strides.__getitem__):
        if shape[axis] > 1 and (stride := strides[axis]):
            has_gap = stride % old or stride > old * length
            narrow[axis] = max(new * length, span) + 1 if has_gap else stride // old * new
            old, new, length = stride, narrow[axis], shape[axis]
            span += (length - 1) * new
        elif strides[axis]:
            narrow[axis] = min(strides[axis], new * length)  # it keeps its rank among the axes
    return narrow


def _rebuilt(
    kind: Any,
    dtype: Any,
    data: Any,
    shape: tuple[int, ...],
    strides: Sequence[int],
    has_gaps_in_data: bool,
    requires_grad: bool,
) -> Any:
    import torch

    flat = torch.empty(len(data) // dtype.itemsize, dtype=dtype, device="cpu")
    flat.view(torch.uint8).copy_(torch.from_numpy(data))
    if has_gaps_in_data:
        tensor = flat.as_strided(shape, strides).detach()
    else:
        tensor = flat.new_zeros(_span(shape, strides)).as_strided(shape, strides).detach()
        once = tuple(slice(None if stride else 1) for stride in strides)  # of an expanded axis
        tensor[once] = flat.view(shape)[once]
    return tensor.as_subclass(kind).requires_grad_(requires_grad)


def _set_state(tensor: Any, state: Any) -> None:
    if type(tensor).__setstate__ is not sys.modules["torch"].Tensor.__setstate__:
        tensor.__setstate__(state)
        return
    for attributes in state if isinstance(state, tuple) else [state]:  # its dict, and its slots
        for name, value in (attributes or {}).items():
            setattr(tensor, name, value)
