"""Digests of live data. Taking one never changes the data, and never waits for a batch's device."""

import marshal
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from functools import reduce
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from orchestra.codec import is_sharded, is_tensor
from orchestra.codec.arrays import fingerprint, memory_order, raw_bytes

_BITS = (1 << 48) - 1  # any JSON reader keeps that many
_STABLE = 2  # later versions of marshal's format depend on which objects are shared
_LISTED_ELEMENTS = 256
_WHOLE_BYTES = 1 << 18
_SAMPLED_BLOCKS, _BLOCK_BYTES = 1 << 11, 1 << 7


def of_batch(batch: Any) -> int:
    """Large arrays are sampled. Those on a device count by their shapes.

    Objects and texts count by their types, since a text is often an id or this machine's path.
    """
    kind = type(batch)
    if kind is np.ndarray and batch.dtype.kind not in "OUT":
        return _sampled(batch.tobytes() if batch.nbytes <= _WHOLE_BYTES else raw_bytes(batch))
    if kind is not dict and is_tensor(batch):
        return _sampled(_bytes_of(batch))
    if kind is dict or isinstance(batch, Mapping):
        return sum(map(of_batch, batch.values())) & _BITS  # whatever the order of the keys
    if isinstance(batch, list | tuple):
        if all(type(each) in (int, float) for each in batch):
            return _sampled(marshal.dumps(list(batch), _STABLE))
        return reduce(chained, batch, 0)
    if isinstance(batch, np.ndarray):  # its rows may be arrays of several lengths
        return of_batch(batch.tolist())
    is_data = isinstance(batch, int | float | bytes | np.generic) and not isinstance(batch, str)
    return _sampled((repr(batch) if is_data else kind.__name__).encode())


def chained(digest: int, batch: Any) -> int:
    """Return the digest of some batches and then this one."""
    return (31 * digest + of_batch(batch)) & _BITS


def of_weights(weights: dict[str, Any]) -> int:
    return int(fingerprint(weights), 16) & _BITS


def differences(packed: Any, unpack: Callable[[Any], Any], live: Any, path: str) -> Iterator[str]:
    """Say where *live* is not the state that was packed. Only one array is unpacked at a time."""
    pairs = None
    match packed:
        case {"$dict": listed} | {"$ordered": listed}:
            pairs = [(unpack(key), each) for key, each in listed]
        case dict() if not any(key.startswith("$") for key in packed):
            pairs = list(packed.items())
    if pairs is not None and isinstance(live, Mapping):
        for key, each in pairs:
            if key in live:
                yield from differences(each, unpack, live[key], f"{path}[{key!r}]")
            else:
                yield f"{path}[{key!r}] is missing"
    elif isinstance(packed, list) and isinstance(live, list) and len(packed) == len(live):
        for index, each in enumerate(packed):
            yield from differences(each, unpack, live[index], f"{path}[{index}]")
    elif found := difference(traits(unpack(packed)), traits(live)):
        yield f"{path} {found}"


def traits(value: Any) -> dict[str, Any]:
    """Return all of a value that a later step may depend on."""
    if is_sharded(value):  # it may have been saved in other pieces
        return {}
    if not (is_tensor(value) or isinstance(value, np.ndarray)):
        return {"values": fingerprint(list(value) if isinstance(value, deque | tuple) else value)}
    device = value.device.type if is_tensor(value) else "cpu"
    described = {"dtype": value.dtype, "shape": tuple(value.shape), "device": device}
    return {**described, "memory order": memory_order(value), "values": fingerprint(value)}


def difference(saved: dict[str, Any], loaded: dict[str, Any]) -> str | None:
    for name, trait in saved.items():
        if trait != loaded.get(name, trait):
            both = f"has the {name} {loaded[name]}, and was saved with {trait}"
            return "has other values than were saved" if name == "values" else both
    return None


def _bytes_of(tensor: Any) -> bytes | memoryview:
    if tensor.is_cpu and not tensor.is_sparse:
        try:
            is_small = tensor.numel() <= _LISTED_ELEMENTS  # then a list is quicker than a view
            return marshal.dumps(tensor.tolist(), _STABLE) if is_small else raw_bytes(tensor)
        except RuntimeError:  # it is nested or the like
            return b""
    return b"" if tensor.is_nested else repr(tuple(tensor.shape)).encode()


def _sampled(data: bytes | memoryview) -> int:
    if len(data) > _WHOLE_BYTES:
        blocks = np.frombuffer(data, np.uint8, len(data) // _BLOCK_BYTES * _BLOCK_BYTES).reshape(
            -1, _BLOCK_BYTES
        )
        data = blocks[:: len(blocks) // _SAMPLED_BLOCKS | 1].tobytes()
    return xxh3_64_intdigest(data) & _BITS
