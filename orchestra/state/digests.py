"""Digests of live data. Taking one never changes the data, and never waits for a batch's device."""

import functools
import marshal
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from orchestra.codec import is_sharded, is_tensor
from orchestra.codec.arrays import fingerprint, memory_order, raw_bytes

_BITS = (1 << 48) - 1  # any JSON reader keeps that many
_HALF = 1 << 24
_STABLE = 2  # later versions of marshal's format depend on which objects are shared
_LISTED_BYTES = 1024
_WHOLE_BYTES = 1 << 18
_SAMPLED_BLOCKS, _BLOCK_BYTES = 1 << 11, 1 << 7


def of_batch(batch: Any) -> int:
    """Large arrays are sampled. Those on a device count by their shapes.

    Objects and texts count by their types, since a text is often an id or this machine's path.
    """
    return _reader_of(batch.__class__)(batch) & _BITS


def chained(digest: int, batch: Any) -> int:
    """Return the digest of some batches and then this one."""
    return (31 * digest + _reader_of(batch.__class__)(batch)) & _BITS


def chained_among(
    digest: int, own: Mapping[int, Any], count: int, sums: Callable[[list[float]], list[float]]
) -> int:
    """As `chained` over *count* batches, of which this rank has its *own*, by their numbers."""
    terms = (of_batch(b) * pow(31, count - 1 - number, _BITS + 1) for number, b in own.items())
    high, low = sums(list(divmod(sum(terms) & _BITS, _HALF)))  # as floats, halves add exactly
    return (digest * pow(31, count, _BITS + 1) + int(high) * _HALF + int(low)) & _BITS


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


@functools.lru_cache(maxsize=256)
def _reader_of(kind: type) -> Callable[[Any], int]:
    """This runs for each column of each batch, so a type is looked at only once."""
    tensor = getattr(sys.modules.get("torch"), "Tensor", ())
    readers: list[tuple[Any, Callable[[Any], int]]] = [
        (tensor, _of_tensor),
        (np.ndarray, _of_array),
        (Mapping, _of_columns),
        (list | tuple, _of_items),
        (str, lambda _: 0),
        (int | float | bytes | np.generic, lambda value: _sampled(repr(value).encode())),
    ]
    others = xxh3_64_intdigest(kind.__name__.encode())
    return next((read for base, read in readers if issubclass(kind, base)), lambda _: others)


def _of_columns(columns: Mapping[Any, Any]) -> int:
    total = 0  # a sum, since a dict that is built from a set has another order in each process
    for column in columns.values():
        total += _reader_of(column.__class__)(column)
    return total


def _of_items(items: Any) -> int:
    if set(map(type, items)) <= {int, float}:
        return _sampled(marshal.dumps(list(items), _STABLE))
    return functools.reduce(chained, items, 0)


def _of_array(array: Any) -> int:
    if array.dtype.kind in "OUT":  # its rows may be arrays of several lengths
        return of_batch(array.tolist())
    return _sampled(array.tobytes() if array.nbytes <= _WHOLE_BYTES else raw_bytes(array))


def _of_tensor(tensor: Any) -> int:
    try:
        if not tensor.is_cpu:
            return _of_items(tensor.shape)
        if tensor.nbytes <= _LISTED_BYTES:  # then a list is quicker than a view
            return xxh3_64_intdigest(marshal.dumps(tensor.tolist(), _STABLE))
        return _sampled(raw_bytes(tensor))
    except RuntimeError:  # it is sparse or nested
        return 0


def _sampled(data: bytes | memoryview) -> int:
    if len(data) > _WHOLE_BYTES:
        count = len(data) // _BLOCK_BYTES
        blocks = np.frombuffer(data, np.uint8, count * _BLOCK_BYTES).reshape(count, -1)
        data = blocks[:: count // _SAMPLED_BLOCKS | 1].tobytes()
    return xxh3_64_intdigest(data)
