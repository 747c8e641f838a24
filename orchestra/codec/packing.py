"""Stores state as JSON data and gets it back with the same types, without pickle.

Plain data stays as it is. Anything else becomes a dict whose one key is a tag, such as
`{"$tuple": [1, 2]}`.
"""

import base64
import math
from collections import Counter, OrderedDict, deque
from collections.abc import Mapping
from enum import Enum
from pathlib import Path
from typing import Any

import numpy as np

from orchestra.codec._plain import JSON_SCALARS, is_jax_array, is_sharded, is_tensor, to_plain
from orchestra.codec.arrays import (
    dtype_name,
    fingerprint,
    from_raw_bytes,
    has_added_dtype,
    jax_from_numpy,
    jax_to_numpy,
    numpy_dtype,
    raw_bytes,
)
from orchestra.errors import ResumeError, UnstorableError


class Packer:
    """Packs values, and sets arrays of more than *inline_bytes* aside in `arrays`.

    With *checksums*, the packed form still tells two such arrays apart.
    """

    def __init__(self, inline_bytes: float = float("inf"), *, checksums: bool = False) -> None:
        self.arrays: dict[str, Any] = {}
        self._inline_bytes = inline_bytes
        self._checksums = checksums

    def pack(self, value: Any, where: str) -> Any:
        """Return *value* as JSON data. *where* names it in the error if that is impossible."""
        kind = type(value)
        if kind in JSON_SCALARS:
            return value
        if kind is list:
            return self._items(value, where)
        if kind is dict and all(type(key) is str and key[:1] != "$" for key in value):
            return {key: self.pack(item, f"{where}[{key!r}]") for key, item in value.items()}
        if kind in _MAPPING_TAGS:
            pairs = [
                [self.pack(k, where), self.pack(v, f"{where}[{k!r}]")] for k, v in value.items()
            ]
            return {_MAPPING_TAGS[kind]: pairs}
        if kind is tuple:
            return {"$tuple": self._items(value, where)}
        if kind is deque:
            return {"$deque": [self._items(value, where), value.maxlen]}
        if kind is bytes:
            return {"$bytes": base64.b64encode(value).decode()}
        if isinstance(value, Path):
            return {"$path": str(value)}
        if isinstance(value, Enum) and isinstance(value, str | int):
            return to_plain(value, where)
        if isinstance(value, np.ndarray | np.generic) or is_tensor(value):
            return self._array(value, where)
        if is_jax_array(value):
            elements, traits = jax_to_numpy(value)
            return {"$jax": [self._array(elements, where), traits]}
        raise _unstorable(where, f"it is a {kind.__name__}")

    def _items(self, values: Any, where: str) -> list[Any]:
        return [self.pack(item, f"{where}[{index}]") for index, item in enumerate(values)]

    def _array(self, array: Any, where: str) -> dict[str, Any]:
        tensor = is_tensor(array)
        if tensor and (array.is_sparse or array.is_quantized):
            raise _unstorable(where, "it is a sparse or quantized tensor")
        if self._checksums and is_sharded(array):
            raise UnstorableError(
                f"Cannot store {where}: it is sharded over the ranks. Export its to_local(), or "
                "its full_tensor()."
            )
        is_added = not tensor and has_added_dtype(array)
        if not (tensor or is_added or array.dtype.kind in "biufcSUMm"):
            raise _unstorable(where, f"it is an array of dtype {array.dtype}")
        if isinstance(array, np.generic):
            return {"$scalar": self._array(np.asarray(array), where)}
        described: dict[str, Any] = {"dtype": dtype_name(array), "shape": list(array.shape)}
        if tensor and array.device.type != "cpu":
            described["device"] = array.device.type
        if is_added:
            array = array.view(f"u{array.itemsize}")  # safetensors reads few of those dtypes
        is_small = array.nbytes <= self._inline_bytes and not is_sharded(array)
        if is_small or not (tensor or array.dtype.kind in "biuf"):
            return {"$array": {**described, "data": base64.b64encode(raw_bytes(array)).decode()}}
        key = str(len(self.arrays))
        self.arrays[key] = array
        if self._checksums:
            described["checksum"] = fingerprint(array)
        return {"$array": {**described, "key": key}}


_MAPPING_TAGS: dict[type, str] = {dict: "$dict", OrderedDict: "$ordered", Counter: "$counter"}
_MAPPING_TYPES = {tag: kind for kind, tag in _MAPPING_TAGS.items()}


def pack(value: Any, where: str) -> Any:
    """Return *value* as JSON data, arrays included."""
    return Packer().pack(value, where)


def unpack(packed: Any, arrays: Mapping[str, Any] | None = None) -> Any:
    """Return a new copy of what was packed. *arrays* are those that the packer set aside."""
    if isinstance(packed, list):
        return [unpack(item, arrays) for item in packed]
    if not isinstance(packed, dict):
        return packed
    match list(packed.items()):
        case [("$tuple", items)]:
            return tuple(unpack(items, arrays))
        case [("$deque", [items, maxlen])]:
            return deque(unpack(items, arrays), maxlen)
        case [("$bytes", text)]:
            return base64.b64decode(text)
        case [("$path", text)]:
            return Path(text)
        case [("$scalar", array)]:
            return unpack(array, arrays)[()]
        case [("$array", described)]:
            return _unpack_array(described, arrays or {})
        case [("$jax", [elements, traits])]:
            return jax_from_numpy(unpack(elements, arrays), **traits)
        case [(tag, pairs)] if tag in _MAPPING_TYPES:
            return _MAPPING_TYPES[tag](dict(unpack(pairs, arrays)))
    return {key: unpack(item, arrays) for key, item in packed.items()}


def _unpack_array(described: dict[str, Any], arrays: Mapping[str, Any]) -> Any:
    dtype = described["dtype"]
    if "data" in described:
        data, shape = base64.b64decode(described["data"]), described["shape"]
        if not all(type(length) is int for length in shape) or math.prod(shape) > len(data):
            raise ValueError(f"{len(data)} bytes are no array of shape {shape}")
        array = from_raw_bytes(data, dtype, shape)
    elif described["key"] in arrays:
        array = arrays[described["key"]]
        if list(array.shape) != described["shape"]:
            raise ValueError(f"an array of shape {described['shape']} is stored with another one")
        if is_tensor(array) and not dtype.startswith("torch."):
            array = array.numpy()
        if dtype.isidentifier():
            array = array.view(numpy_dtype(dtype))
    else:
        raise ResumeError(
            f"This state refers to an array of shape {described['shape']} that only its checkpoint "
            "folder holds. Restore it with train(resume_from_checkpoint=...)."
        )
    if described.get("device") == "cuda":
        import torch

        return array.cuda() if torch.cuda.is_available() else array
    return array


def _unstorable(where: str, reason: str) -> UnstorableError:
    return UnstorableError(
        f"Cannot store {where}: {reason}, and checkpoints hold no pickle. Use None, numbers, "
        "strings, bytes, paths, arrays and tensors, in lists, tuples, deques and dicts."
    )
