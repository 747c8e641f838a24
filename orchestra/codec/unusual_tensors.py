"""Tensors of the layouts and dtypes that safetensors lacks, as a few ordinary ones."""

import functools
import sys
from typing import Any

from orchestra.codec._plain import is_sharded

_ORDINARY_DTYPES = {
    *("bool", "float16", "bfloat16", "float32", "float64", "complex64"),
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"),
}
_QUANTIZED_DTYPES = ("qint8", "quint8", "qint32")
_BY_ROWS, _BY_COLUMNS = ("crow_indices", "col_indices"), ("ccol_indices", "row_indices")
_INDICES = {
    "sparse_csr": _BY_ROWS,
    "sparse_bsr": _BY_ROWS,
    "sparse_csc": _BY_COLUMNS,
    "sparse_bsc": _BY_COLUMNS,
}


@functools.cache
def name_of(dtype_or_layout: object) -> str:
    return str(dtype_or_layout).removeprefix("torch.")


def is_sparse(tensor: Any) -> bool:
    """torch's own `is_sparse` knows only one of the five layouts."""
    return name_of(tensor.layout).startswith("sparse")


def is_composite(tensor: Any) -> bool:
    """Tell one that has indices or scales beside its elements."""
    return bool(is_sparse(tensor) or tensor.is_quantized)


def is_ordinary(tensor: Any) -> bool:
    """Tell whether safetensors holds it as it is."""
    is_dense = name_of(tensor.layout) == "strided"
    return is_dense and name_of(tensor.dtype) in _ORDINARY_DTYPES and not obstacle(tensor)


def obstacle(tensor: Any) -> str | None:
    """Say why it cannot be stored at all, and what to do."""
    dtype = name_of(tensor.dtype)
    if tensor.is_meta:
        return "it is on the meta device, and so has no values. Put it on a real device"
    if tensor.is_nested:
        return "it is a nested tensor. Keep its unbind(), or its values and offsets"
    if tensor.is_mkldnn:
        return "it has the mkldnn layout. Keep its to_dense()"
    if tensor.is_quantized and dtype not in _QUANTIZED_DTYPES:
        return f"it is quantized to {dtype}. Keep its int_repr(), scales and zero points"
    if is_sharded(tensor):
        is_fine = dtype in _ORDINARY_DTYPES
        return None if is_fine else f"it is a sharded tensor of {dtype}. Use another dtype"
    if _wraps_others(tensor):
        kind = type(tensor).__name__
        return f"it is a {kind}, which has no elements of its own. Keep the plain tensors in it"
    return None


def taken_apart(tensor: Any) -> dict[str, Any]:
    """Return plain data, and tensors that are nearer to ordinary. Most are views of *tensor*."""
    torch, tensor = sys.modules["torch"], tensor.detach()
    whole: dict[str, Any] = {"layout": name_of(tensor.layout), "dtype": name_of(tensor.dtype)}
    if is_sparse(tensor):
        whole["shape"] = list(tensor.shape)
    if tensor.is_sparse:  # as it lies, since sums depend on the order
        indices, values = [tensor._indices()], tensor._values()
        return {**whole, "indices": indices, "values": values, "coalesced": tensor.is_coalesced()}
    if names := _INDICES.get(whole["layout"]):
        return {
            **whole,
            "indices": [getattr(tensor, n)() for n in names],
            "values": tensor.values(),
        }
    if tensor.is_quantized:
        return {**whole, "values": tensor.int_repr(), "scaling": _scaling_of(tensor)}
    if tensor.is_complex():
        return {**whole, "values": torch.view_as_real(tensor.resolve_conj())}
    return {**whole, "values": tensor.view(getattr(torch, f"uint{8 * tensor.element_size()}"))}


def put_together(pieces: dict[str, Any]) -> Any:
    """Undo `taken_apart`."""
    import torch

    values, dtype = pieces["values"], dtype_named(pieces["dtype"])
    if pieces["layout"] == "sparse_coo":
        indices, shape, coalesced = pieces["indices"][0], pieces["shape"], pieces["coalesced"]
        return torch.sparse_coo_tensor(
            indices, values, shape, is_coalesced=coalesced, check_invariants=True
        )
    if pieces["layout"] in _INDICES:
        (compressed, plain), layout = pieces["indices"], getattr(torch, pieces["layout"])
        return torch.sparse_compressed_tensor(
            compressed, plain, values, pieces["shape"], layout=layout, check_invariants=True
        )
    if scaling := pieces.get("scaling"):
        # No public function takes the integers as they are.
        if len(scaling) == 2:
            return torch._make_per_tensor_quantized_tensor(values, *scaling)
        return torch._make_per_channel_quantized_tensor(values, *scaling)
    return torch.view_as_complex(values) if dtype.is_complex else values.view(dtype)


def is_dtype(value: object) -> bool:
    """A quantized module has one in its `state_dict`."""
    return isinstance(value, getattr(sys.modules.get("torch"), "dtype", ()))


def dtype_named(name: str) -> Any:
    import torch

    if not is_dtype(dtype := vars(torch).get(name)):
        raise ValueError(f"torch has no dtype {name!r}")
    return dtype


def _scaling_of(tensor: Any) -> list[Any]:
    if "per_tensor" in str(tensor.qscheme()):
        return [tensor.q_scale(), tensor.q_zero_point()]
    scales, zero_points = tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()
    return [scales, zero_points, tensor.q_per_channel_axis()]


def _wraps_others(tensor: Any) -> bool:
    if type(tensor).__torch_dispatch__ is sys.modules["torch"].Tensor.__torch_dispatch__:
        return False
    try:
        return bool(tensor.numel() and not tensor.untyped_storage().data_ptr())
    except RuntimeError:
        return True
