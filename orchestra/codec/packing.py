"""Stores state as JSON data and gets it back with the same types, without pickle.

Plain data stays as it is. Anything else becomes a dict whose one key is a tag, such as
`{"$tuple": [1, 2]}`.
"""

import base64
import math
import sys
from collections import Counter, OrderedDict, deque
from collections.abc import Iterable, Mapping, Sequence
from enum import Enum
from pathlib import Path
from typing import Any

import numpy as np

from orchestra.codec import unusual_tensors
from orchestra.codec._named_tuples import described, is_named_tuple, named_tuple
from orchestra.codec._plain import JSON_SCALARS, is_jax_array, is_sharded, is_tensor, to_plain
from orchestra.codec._tables import pack_table, unpack_table
from orchestra.codec.arrays import (
    dtype_name,
    fingerprint,
    fits_safetensors,
    from_raw_bytes,
    has_added_dtype,
    in_memory_order,
    jax_from_numpy,
    jax_to_numpy,
    memory_order,
    numpy_dtype,
    raw_bytes,
)
from orchestra.errors import ResumeError, UnstorableError


class Packer:
    """Packs values, and sets arrays of more than *inline_bytes* aside in `arrays`.

    With *checksums*, the packed form still tells two such arrays apart. A list or a deque of at
    least *tables_from* items is packed as a few arrays.
    """

    def __init__(
        self,
        inline_bytes: float = math.inf,
        *,
        checksums: bool = False,
        tables_from: float = math.inf,
    ) -> None:
        self.arrays: dict[str, Any] = {}
        self.needs_format_2 = False
        """Whether it has packed a table, or anything else that format 1 lacks."""
        self._inline_bytes = inline_bytes
        self._checksums = checksums
        self._tables_from = tables_from

    def pack(self, value: Any, where: str) -> Any:
        """Return *value* as JSON data. *where* names it in the error if that is impossible."""
        kind = type(value)
        if kind in JSON_SCALARS:
            return value
        if kind is list:
            return self.items(value, where)
        if kind is dict and all(type(key) is str and key[:1] != "$" for key in value):
            return {key: self.pack(item, f"{where}[{key!r}]") for key, item in value.items()}
        if kind in _MAPPING_TAGS:
            pairs = [
                [self.pack(k, where), self.pack(v, f"{where}[{k!r}]")] for k, v in value.items()
            ]
            return {_MAPPING_TAGS[kind]: pairs}
        if kind is tuple:
            return {"$tuple": self._each(value, where)}
        if is_named_tuple(value):
            return {"$named": [described(kind), self._each(value, where)]}
        if kind is deque:
            return {"$deque": [self.items(value, where), value.maxlen]}
        if kind is bytes:
            return {"$bytes": base64.b64encode(value).decode()}
        if isinstance(value, Path):
            return {"$path": str(value)}
        if isinstance(value, Enum) and isinstance(value, str | int):
            return to_plain(value, where)
        if isinstance(value, np.ndarray | np.generic) or is_tensor(value):
            return self.array(value, where)
        if is_jax_array(value):
            elements, traits = jax_to_numpy(value)
            return {"$jax": [self.array(elements, where), traits]}
        if unusual_tensors.is_dtype(value):
            self.needs_format_2 = True
            return {"$dtype": unusual_tensors.name_of(value)}
        raise self.refusal(value, where)

    def items(self, values: Sequence[Any], where: str, keys: Iterable[Any] | None = None) -> Any:
        """Return what unpacks as a list of the *values*, which errors name by their *keys*."""
        if len(values) < self._tables_from or not self.is_bulk(values):
            return self._each(values, where, keys)
        self.needs_format_2 = True
        return {"$table": pack_table(list(values), lambda each: self._of_table(each, where))}

    def is_bulk(self, values: Sequence[Any]) -> bool:
        return True

    def refusal(self, value: Any, where: str) -> UnstorableError:
        return unstorable(where, f"it is a {type(value).__name__}")

    def key_for(self, where: str) -> str:
        return str(len(self.arrays))

    def _each(self, values: Iterable[Any], where: str, keys: Iterable[Any] | None = None) -> Any:
        keyed = enumerate(values) if keys is None else zip(keys, values, strict=True)
        return [self.pack(item, f"{where}[{key!r}]") for key, item in keyed]

    def _of_table(self, value: Any, where: str) -> Any:
        if isinstance(value, list):
            return [self.pack(each, f"an item in {where}") for each in value]
        return self.array(value, where)

    def _unusual(self, tensor: Any, where: str) -> Any:
        if obstacle := unusual_tensors.obstacle(tensor):
            raise UnstorableError(f"Cannot store {where}: {obstacle}.")
        self.needs_format_2 = True
        return {"$tensor": self.pack(unusual_tensors.taken_apart(tensor), where)}

    def array(self, array: Any, where: str) -> Any:
        tensor = is_tensor(array)
        if tensor and not unusual_tensors.is_ordinary(array):
            return self._unusual(array, where)
        if self._checksums and is_sharded(array):
            raise UnstorableError(
                f"Cannot store {where}: it is sharded over the ranks. Export its to_local(), or "
                "its full_tensor()."
            )
        is_added = not tensor and has_added_dtype(array)
        if not (tensor or is_added or array.dtype.kind in "biufcSUMm"):
            raise unstorable(where, f"it is an array of dtype {array.dtype}")
        if isinstance(array, np.generic):
            return {"$scalar": self.array(np.asarray(array), where)}
        entry: dict[str, Any] = {"dtype": dtype_name(array), "shape": list(array.shape)}
        if tensor and array.device.type != "cpu":
            entry["device"] = array.device.type
            # The current GPU is not named, since each rank that reads this has another.
            if array.is_cuda and array.device.index != sys.modules["torch"].cuda.current_device():
                entry["gpu"] = array.device.index
        if order := memory_order(array):
            entry["order"] = order
        if is_added:
            array = array.view(f"u{array.itemsize}")  # safetensors reads few of those dtypes
        is_small = array.nbytes <= self._inline_bytes and not is_sharded(array)
        if is_small or not (tensor or fits_safetensors(array)):
            return {"$array": {**entry, "data": base64.b64encode(raw_bytes(array)).decode()}}
        key = self.key_for(where)
        self.arrays[key] = array
        if self._checksums:
            entry["checksum"] = fingerprint(array)
        return {"$array": {**entry, "key": key}}


_MAPPING_TAGS: dict[type, str] = {dict: "$dict", OrderedDict: "$ordered", Counter: "$counter"}
_MAPPING_TYPES = {tag: kind for kind, tag in _MAPPING_TAGS.items()}


def pack(value: Any, where: str) -> Any:
    """Return *value* as JSON data, arrays included."""
    return Packer().pack(value, where)


def unpack(packed: Any, arrays: Mapping[str, Any] | None = None) -> Any:
    """Return a new copy of what was packed. *arrays* are those that the packer set aside."""
    return Unpacker(arrays or {}).unpack(packed)


class Unpacker:
    def __init__(self, arrays: Mapping[str, Any]) -> None:
        self._arrays = arrays

    def unpack(self, packed: Any) -> Any:
        unpack = self.unpack
        if isinstance(packed, list):
            return list(map(unpack, packed))
        if not isinstance(packed, dict):
            return packed
        match list(packed.items()):
            case [("$tuple", items)]:
                return tuple(unpack(items))
            case [("$named", [description, items])]:
                return named_tuple(description)._make(unpack(items))
            case [("$deque", [items, maxlen])]:
                return deque(unpack(items), maxlen)
            case [("$table", table)]:
                return unpack_table(table, unpack)
            case [("$bytes", text)]:
                return base64.b64decode(text)
            case [("$path", text)]:
                return Path(text)
            case [("$scalar", array)]:
                return unpack(array)[()]
            case [("$array", entry)]:
                return _unpack_array(entry, self._arrays)
            case [("$tensor", pieces)]:
                return unusual_tensors.put_together(unpack(pieces))
            case [("$dtype", name)]:
                return unusual_tensors.dtype_named(name)
            case [("$jax", [elements, traits])]:
                return jax_from_numpy(unpack(elements), **traits)
            case [(tag, pairs)] if tag in _MAPPING_TYPES:
                return _MAPPING_TYPES[tag](dict(unpack(pairs)))
        return {key: unpack(item) for key, item in packed.items()}


def _unpack_array(entry: dict[str, Any], arrays: Mapping[str, Any]) -> Any:
    dtype = entry["dtype"]
    if "data" in entry:
        data, shape = base64.b64decode(entry["data"]), entry["shape"]
        if not all(type(length) is int for length in shape) or math.prod(shape) > len(data):
            raise ValueError(f"{len(data)} bytes are no array of shape {shape}")
        array = from_raw_bytes(data, dtype, shape)
    elif entry["key"] in arrays:
        array = arrays[entry["key"]]
        if list(array.shape) != entry["shape"]:
            raise ValueError(f"an array of shape {entry['shape']} is stored with another one")
        if is_tensor(array) and not dtype.startswith("torch."):
            array = array.numpy()
        if dtype.isidentifier():
            array = array.view(numpy_dtype(dtype))
    else:
        raise ResumeError(
            f"This state refers to an array of shape {entry['shape']} that only its checkpoint "
            "folder holds. Restore it with train(resume_from_checkpoint=...)."
        )
    if "order" in entry:
        array = in_memory_order(array, entry["order"])
    if entry.get("device") == "cuda":
        import torch

        if torch.cuda.is_available():
            gpu = entry.get("gpu")
            return array.cuda(gpu if gpu in range(torch.cuda.device_count()) else None)
    return array


def unstorable(where: str, reason: str) -> UnstorableError:
    return UnstorableError(
        f"Cannot store {where}: {reason}, and checkpoints hold no pickle. Use None, numbers, "
        "strings, bytes, paths, arrays and tensors, in lists, tuples, deques and dicts."
    )
