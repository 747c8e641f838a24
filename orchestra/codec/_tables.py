"""Keeps a long sequence, such as a replay buffer, as a few arrays instead of item by item.

A table is a dict of one key, which says how its values are laid out. Values of several types are
parted by type, and the items of all tuples, lists or dicts form one table of their own.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import accumulate, chain, pairwise
from math import prod
from operator import attrgetter
from typing import Any

import numpy as np

from orchestra.codec._named_tuples import described, is_named_tuple, named_tuple
from orchestra.codec._plain import is_tensor
from orchestra.codec.unusual_tensors import is_ordinary

# A larger array costs little to store by itself, and much to copy.
_LARGEST_BYTES = 1 << 20

Pack = Callable[[Any], Any]
Unpack = Callable[[Any], Any]


def pack_table(values: Sequence[Any], pack: Pack) -> dict[str, Any]:
    """*pack* takes the table's arrays, and any values that have no bulk form."""
    if not values:
        return {"items": []}
    if mixed := _parted(values, map(type, values), pack):
        return mixed
    kind, first = type(values[0]), values[0]
    if kind in (bool, int, float) or isinstance(first, np.number | np.bool_):
        numbers = np.array(values)
        if kind is int and numbers.dtype.kind == "i":
            return {"numbers": pack(_narrowed(numbers))}
        if kind is not int:
            return {"numbers" if kind in (bool, float) else "scalars": pack(numbers)}
    elif kind in (list, tuple, dict) or is_named_tuple(first):
        items = list(chain.from_iterable(values))
        fields = [pack_table(list(map(len, values)), pack), pack_table(items, pack)]
        if kind is dict:
            entries = list(chain.from_iterable(map(dict.values, values)))
            return {"dicts": [*fields, pack_table(entries, pack)]}
        return {"sequences": [*fields, kind.__name__ if kind in (list, tuple) else described(kind)]}
    elif kind in (str, bytes, type(None)):
        return _shared(values, values, pack) or _texts(values, pack)
    elif kind is np.ndarray or is_tensor(first):
        # One transition's next observation is the next one's own.
        return _shared(values, map(id, values), pack) or _arrays(values, pack)
    return {"items": pack(list(values))}


def unpack_table(table: dict[str, Any], unpack: Unpack) -> list[Any]:
    """Undo `pack_table`."""

    def column(inner: dict[str, Any]) -> list[Any]:
        return unpack_table(inner, unpack)

    match list(table.items()):
        case [("items" | "scalars", items)]:
            return list(unpack(items))
        case [("numbers", numbers)]:
            return list(unpack(numbers).tolist())
        case [("mixed", [codes, tables])]:
            parts = [iter(column(each)).__next__ for each in tables]
            return [parts[code]() for code in column(codes)]
        case [("shared", [codes, distinct])]:
            return list(map(column(distinct).__getitem__, column(codes)))
        case [("sequences", [lengths, items, kind])]:
            make = _SEQUENCES[kind] if isinstance(kind, str) else named_tuple(kind)._make
            return list(map(make, _cut(column(items), column(lengths))))
        case [("dicts", [lengths, keys, entries])]:
            pairs = list(zip(column(keys), column(entries), strict=True))
            return list(map(dict, _cut(pairs, column(lengths))))
        case [("texts" | "bytes" as kind, [lengths, data])]:
            texts = _cut(unpack(data).tobytes(), column(lengths))
            return texts if kind == "bytes" else [t.decode(errors="surrogatepass") for t in texts]
        case [("arrays", [shapes, data])]:
            shapes, flat = column(shapes), unpack(data)
            # Copies, so that each is freed when its buffer drops it.
            copy = type(flat).clone if is_tensor(flat) else np.ndarray.copy
            pieces = _cut(flat, list(map(prod, shapes)))
            return [copy(part.reshape(shape)) for part, shape in zip(pieces, shapes, strict=True)]
    raise ValueError("it has a table of an unknown layout")


_SEQUENCES: dict[str, Any] = {"list": list, "tuple": tuple}


def _numbered(keys: Iterable[Hashable]) -> tuple[list[int], int]:
    """Number the keys by their first appearance. Return the numbers, and how many there are."""
    listed = list(keys)
    numbers = {key: number for number, key in enumerate(dict.fromkeys(listed))}
    return list(map(numbers.__getitem__, listed)), len(numbers)


def _parted(values: Sequence[Any], kinds: Iterable[Hashable], pack: Pack) -> dict[str, Any] | None:
    codes, count = _numbered(kinds)
    if count == 1:
        return None
    parts: list[list[Any]] = [[] for _ in range(count)]
    for code, value in zip(codes, values, strict=True):
        parts[code].append(value)
    return {"mixed": [pack_table(codes, pack), [pack_table(part, pack) for part in parts]]}


def _shared(values: Sequence[Any], keys: Iterable[Hashable], pack: Pack) -> dict[str, Any] | None:
    codes, count = _numbered(keys)
    if count == len(values):
        return None
    distinct = list(dict(zip(codes, values, strict=True)).values())
    return {"shared": [pack_table(codes, pack), pack_table(distinct, pack)]}


def _texts(values: Sequence[Any], pack: Pack) -> dict[str, Any]:
    if values[0] is None:
        return {"items": [None]}
    is_text = isinstance(values[0], str)
    data = [each.encode(errors="surrogatepass") for each in values] if is_text else values
    fields = [pack_table(list(map(len, data)), pack), pack(np.frombuffer(b"".join(data), np.uint8))]
    return {"texts" if is_text else "bytes": fields}


def _arrays(values: Sequence[Any], pack: Pack) -> dict[str, Any]:
    first = values[0]
    kind_of = _kind_of_tensor if is_tensor(first) else _kind_of_array
    if mixed := _parted(values, map(kind_of, values), pack):
        return mixed
    if kind_of(first) is None:
        return {"items": pack(list(values))}
    if is_tensor(first):
        import torch

        flat: Any = torch.cat([each.reshape(-1) for each in values])
    else:
        flat = np.concatenate(values, axis=None, dtype=first.dtype)
    shapes = list(map(tuple, map(attrgetter("shape"), values)))
    return {"arrays": [_shared(shapes, shapes, pack) or pack_table(shapes, pack), pack(flat)]}


def _kind_of_array(array: Any) -> Hashable:
    return (
        array.dtype.str if array.nbytes <= _LARGEST_BYTES and array.dtype.kind in "biuf" else None
    )


def _kind_of_tensor(tensor: Any) -> Hashable:
    is_plain = type(tensor).__name__ == "Tensor" and is_ordinary(tensor)
    return (tensor.dtype, tensor.device) if is_plain and tensor.nbytes <= _LARGEST_BYTES else None


def _narrowed(numbers: Any) -> Any:
    low, high = numbers.min(), numbers.max()
    fitting = (
        t for t in ("i1", "i2", "i4", "i8") if np.iinfo(t).min <= low <= high <= np.iinfo(t).max
    )
    return numbers.astype(next(fitting))


def _cut(items: Any, lengths: list[int]) -> list[Any]:
    ends = list(accumulate(lengths, initial=0))
    if ends[-1] != len(items):
        raise ValueError(f"a table has {len(items)} values instead of {ends[-1]}")
    return [items[start:stop] for start, stop in pairwise(ends)]
