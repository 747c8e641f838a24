"""Arrays and tensors as raw bytes, and checksums of whatever holds them."""

import functools
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

import attrs
import numpy as np
import xxhash

from orchestra.codec import unusual_tensors
from orchestra.codec._plain import JSON_SCALARS, is_jax_array, is_jax_key, is_sharded, is_tensor
from orchestra.support import require

_MAX_FINGERPRINT_DEPTH = 8
_USER_DEFINED = 2
_SMALL_BYTES = 1 << 16
_MOST_DENSE = 1 << 20
_TEXT = frozenset({str})


def raw_bytes(array: Any) -> memoryview:
    """Return the elements of an array or a tensor, in C order; of a sharded one, this rank's."""
    if _is_plain_tensor(array):
        array = np.from_dlpack(array.detach() if array.requires_grad else array)
    elif is_tensor(array):
        import torch

        array = array.to_local() if is_sharded(array) else array
        array = array.int_repr() if array.is_quantized else array.detach()
        dense = array.cpu().to_dense().resolve_conj().resolve_neg().contiguous()
        flat = dense.view(-1).as_strided((dense.numel(),), (1,)).view(torch.uint8)
        array = np.from_dlpack(flat)  # numpy() would forbid resizing the tensor from then on
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def _is_plain_tensor(value: Any) -> bool:
    """Tell a tensor that NumPy can view as it is, which saves a dozen calls into torch."""
    torch = sys.modules.get("torch")
    return (
        torch is not None
        and type(value) in (torch.Tensor, torch.nn.Parameter)
        and value.dtype in (torch.float32, torch.int64, torch.uint8, torch.float16)
        and value.is_cpu
        and value.layout is torch.strided
        and not (value.is_nested or value.is_neg())
        and value.is_contiguous()
    )


def dense_bytes(value: Any) -> int:
    """Return the size of an array or a tensor, or else 0. A sparse one has no `nbytes`."""
    size: int = (
        value.numel() * value.element_size() if is_tensor(value) else getattr(value, "nbytes", 0)
    )
    return size


def from_raw_bytes(data: bytes, dtype: str, shape: list[int]) -> Any:
    """Undo `raw_bytes`. A *dtype* such as `torch.float32` gives a tensor."""
    flat = np.frombuffer(data, np.uint8).copy()
    if not dtype.startswith("torch."):
        return flat.view(numpy_dtype(dtype)).reshape(shape)
    import torch

    element = getattr(torch, dtype.removeprefix("torch."))
    if not data:
        return torch.empty(shape, dtype=element)
    return torch.from_numpy(flat).view(element).reshape(shape)


def memory_order(array: Any) -> list[int] | None:
    """Return the axes from the outermost in memory, as for `channels_last`; None for C order."""
    if not is_tensor(array):
        return list(reversed(range(array.ndim))) if np.isfortran(array) else None
    if is_sharded(array) or unusual_tensors.is_sparse(array) or array.is_contiguous():
        return None
    order = list(sys.modules["torch"].empty_like(array, device="meta").dim_order())
    return None if order == sorted(order) else order


def in_memory_order(array: Any, order: list[int]) -> Any:
    """Undo `memory_order`."""
    if not is_tensor(array):
        return np.asfortranarray(array)
    return array.permute(order).contiguous().permute(np.argsort(order).tolist())


def fits_safetensors(array: Any) -> bool:
    if is_tensor(array):
        return is_unmaterialized(array) or unusual_tensors.is_ordinary(array)
    return bool(array.dtype.kind in "biuf" and array.itemsize <= 8)


def is_unmaterialized(value: Any) -> bool:
    """Tell a parameter of a lazy torch module that has seen no input, and so has no shape yet."""
    return type(value).__name__ in ("UninitializedParameter", "UninitializedBuffer")


def dtype_name(array: Any) -> str:
    return str(array.dtype if is_tensor(array) or has_added_dtype(array) else array.dtype.str)


def has_added_dtype(array: Any) -> bool:
    """Tell a NumPy array of a dtype that JAX brings along, such as bfloat16."""
    return bool(
        array.dtype.isbuiltin == _USER_DEFINED and array.dtype.type.__module__ == "ml_dtypes"
    )


def numpy_dtype(name: str) -> np.dtype[Any]:
    """Undo `dtype_name`."""
    if name.isidentifier():
        require("ml_dtypes", extra="jax", needed_by=f"An array of {name}")
    return np.dtype(name)


def jax_to_numpy(array: Any) -> tuple[Any, dict[str, Any]]:
    """Return the elements of a JAX array, and as plain data what those do not show."""
    if is_jax_key(array):
        random = sys.modules["jax"].random
        return np.asarray(random.key_data(array)), {"key_impl": str(random.key_impl(array))}
    return np.asarray(array), {"weak": True} if array.weak_type else {}


def jax_from_numpy(elements: Any, *, key_impl: str | None = None, weak: bool = False) -> Any:
    """Undo `jax_to_numpy`."""
    jax = require("jax", extra="jax", needed_by="State that holds JAX arrays")
    array = jax.numpy.asarray(elements.copy())
    if key_impl:
        return jax.random.wrap_key_data(array, impl=key_impl)
    if weak:
        # Only a Python number makes a weakly typed array, but writing to one keeps it so.
        blank = jax.numpy.full(array.shape, elements.dtype.type(0).item())
        return blank.at[...].set(array) if blank.dtype == array.dtype else array
    return array


def fingerprint(value: Any) -> str:
    """Return a checksum that is the same for equal data in any process.

    An object that shows none of its contents counts by its type alone.
    """
    digest = xxhash.xxh3_64()
    _feed(digest, value, _MAX_FINGERPRINT_DEPTH)
    return digest.hexdigest()


class _Gathered(NamedTuple):
    shards: Any


def as_whole(tensors: Mapping[str, Any]) -> dict[str, Any]:
    """Have `fingerprint` gather the sharded ones, one at a time. Every rank has to take it."""
    return {name: _Gathered(v) if is_sharded(v) else v for name, v in tensors.items()}


def _feed(digest: xxhash.xxh3_64, value: Any, depth: int) -> None:
    # The first are shortcuts for a stream's rows, one of which is fed for each batch.
    if type(value) is np.ndarray and value.nbytes < _SMALL_BYTES and not value.dtype.hasobject:
        digest.update(_heading(value.dtype, value.shape) + value.tobytes())
    elif type(value) is tuple and depth:
        digest.update(b"tuple")
        for part in value:
            _feed(digest, part, depth - 1)
    elif type(value) in JSON_SCALARS:
        digest.update(f"{value!a};".encode())
    elif type(value) is _Gathered:
        _feed(digest, value.shards.detach().full_tensor(), depth)
    elif type(value) is dict and depth and _TEXT.issuperset(map(type, value)):
        digest.update(b"dict")
        for name in sorted(value):
            digest.update(f"{name!a};".encode())
            _feed(digest, value[name], depth - 1)
    elif _is_plain_tensor(value):
        digest.update(_tensor_heading(value.dtype, value.shape))
        digest.update(np.from_dlpack(value.detach() if value.requires_grad else value).data)
    elif isinstance(value, bytes | bytearray):
        digest.update(value)
    elif is_jax_array(value):
        _feed(digest, jax_to_numpy(value)[0], depth)
    elif isinstance(value, np.ndarray) and value.dtype.hasobject:
        _feed(digest, value.tolist(), depth)
    elif isinstance(value, np.ndarray | np.generic) or (
        is_tensor(value) and not (is_unmaterialized(value) or value.is_meta or value.is_nested)
    ):
        digest.update(f"{dtype_name(value)}{tuple(value.shape)}".encode())
        if is_tensor(value) and _counts_by_pieces(value):
            _feed(digest, unusual_tensors.taken_apart(value), _MAX_FINGERPRINT_DEPTH)
        else:
            digest.update(raw_bytes(value))
    else:
        digest.update(type(value).__name__.encode())
        for part in _parts(value) if depth else ():
            _feed(digest, part, depth - 1)


def _counts_by_pieces(tensor: Any) -> bool:
    """A graph's matrix may not fit in memory once it is dense. Format 1 has small ones' digests."""
    is_vast = tensor.numel() > _MOST_DENSE and unusual_tensors.is_sparse(tensor)
    return bool(is_vast or tensor.is_quantized)


@functools.lru_cache(maxsize=256)
def _heading(dtype: np.dtype[Any], shape: tuple[int, ...]) -> bytes:
    return f"{dtype_name(np.empty(0, dtype))}{shape}".encode()


@functools.lru_cache(maxsize=256)
def _tensor_heading(dtype: Any, shape: tuple[int, ...]) -> bytes:
    return f"{dtype}{tuple(shape)}".encode()


def _parts(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return value
    if isinstance(value, Mapping):
        # Sorted, because a dict built from a set of names has another order in each process.
        names = sorted(key for key in value if isinstance(key, str))
        unnamed = [item for key, item in value.items() if not isinstance(key, str)]
        return [*(part for name in names for part in (name, value[name])), *unnamed]
    if attrs.has(type(value)):
        return attrs.astuple(value, recurse=False)
    return [getattr(value, name, None) for name in getattr(value, "__dataclass_fields__", ())]
