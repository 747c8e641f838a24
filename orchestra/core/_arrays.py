"""NumPy arrays and torch tensors as raw bytes, and checksums of whatever holds them."""

from collections.abc import Mapping
from typing import Any

import attrs
import numpy as np
import xxhash

from orchestra.core._plain import JSON_SCALARS, is_tensor

_MAX_FINGERPRINT_DEPTH = 8


def raw_bytes(array: Any) -> memoryview:
    """Return the elements of an array or a tensor, in C order."""
    if is_tensor(array):
        import torch

        dense = array.detach().cpu().to_dense().resolve_conj().contiguous()
        array = dense.view(-1).as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy()
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def from_raw_bytes(data: bytes, dtype: str, shape: list[int]) -> Any:
    """Undo `raw_bytes`. A *dtype* such as `torch.float32` gives a tensor."""
    flat = np.frombuffer(data, np.uint8).copy()
    if not dtype.startswith("torch."):
        return flat.view(np.dtype(dtype)).reshape(shape)
    import torch

    element = getattr(torch, dtype.removeprefix("torch."))
    if not data:
        return torch.empty(shape, dtype=element)
    return torch.from_numpy(flat).view(element).reshape(shape)


def is_unmaterialized(value: Any) -> bool:
    """Tell a parameter of a lazy torch module that has seen no input, and so has no shape yet."""
    return type(value).__name__ in ("UninitializedParameter", "UninitializedBuffer")


def dtype_name(array: Any) -> str:
    return str(array.dtype) if is_tensor(array) else str(array.dtype.str)


def fingerprint(value: Any) -> str:
    """Return a checksum that is the same for equal data in any process.

    An object that shows none of its contents counts by its type alone.
    """
    digest = xxhash.xxh3_64()
    _feed(digest, value, _MAX_FINGERPRINT_DEPTH)
    return digest.hexdigest()


def _feed(digest: xxhash.xxh3_64, value: Any, depth: int) -> None:
    if type(value) in JSON_SCALARS:
        digest.update(f"{value!a};".encode())
    elif isinstance(value, bytes | bytearray):
        digest.update(value)
    elif isinstance(value, np.ndarray) and value.dtype.hasobject:
        _feed(digest, value.tolist(), depth)
    elif isinstance(value, np.ndarray | np.generic) or (
        is_tensor(value) and not is_unmaterialized(value)
    ):
        digest.update(f"{dtype_name(value)}{tuple(value.shape)}".encode())
        digest.update(raw_bytes(value))
    else:
        digest.update(type(value).__name__.encode())
        for part in _parts(value) if depth else ():
            _feed(digest, part, depth - 1)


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
