"""What a search keeps of a value, to tell later whether it has changed.

A summary is compared only within its process. Taking one never fails, whatever the value.
"""

import io
import itertools
import marshal
import operator
import sys
from collections import deque
from collections.abc import Hashable, Iterator
from contextlib import suppress
from enum import Enum
from pathlib import PurePath
from types import GeneratorType
from typing import Any, Literal, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from orchestra.codec import JSON_SCALARS, is_jax_array, is_sharded, is_tensor
from orchestra.codec.arrays import fingerprint
from orchestra.rng import generators
from orchestra.state import _slots
from orchestra.state._kinds import kind_of

CONTAINERS = (dict, list, tuple, deque, set, frozenset)
_DEEPEST = 12


class Summary(NamedTuple):
    kind: Literal["data", "link", "plumbing", "object", "absent"]
    """A link is to a known object. Plumbing is what each process sets up, such as a file."""
    digest: Hashable = None


NOTHING = Summary("absent")
ANY_DATA = Summary("data", "any")
"""It equals no value's summary."""


class _NoDataError(Exception):
    pass


def summary_of(value: Any) -> Summary:
    with suppress(Exception):  # such as a tracer that JAX has left behind
        if generators.is_generator(value):
            return Summary("data", fingerprint(generators.state_of(value)))
        return Summary("data", fingerprint(value) if is_array(value) else _digest(value, ()))
    with suppress(Exception):
        return Summary("plumbing" if _is_plumbing(value) else "object", _glimpse(value))
    return Summary("object", type(value).__qualname__)


def is_data(value: Any) -> bool:
    """Tell that without reading any array."""
    with suppress(Exception):
        return is_array(value) or generators.is_generator(value) or bool(_digest(value, (), False))
    return False


def is_array(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return not isinstance(value, np.memmap)
    return (is_tensor(value) and not is_sharded(value)) or is_jax_array(value)


def is_parameter(value: Any) -> bool:
    return is_tensor(value) and isinstance(value, sys.modules["torch"].nn.Parameter)


def is_leaf(value: Any) -> bool:
    is_whole = is_tensor(value) or isinstance(value, Enum | np.ndarray)
    return is_whole or generators.is_generator(value)


def memory_of(value: Any) -> int | None:
    """Return a number that the views of one tensor have in common."""
    with suppress(RuntimeError, ValueError):  # it is sparse, lazy or the like
        return (is_tensor(value) and value.untyped_storage().data_ptr()) or None
    return None


def identities(value: Any, depth: int) -> Iterator[Hashable]:
    """Yield what tells the objects in *value* from their copies."""
    if is_tensor(value) and is_array(value):
        with suppress(RuntimeError):
            yield value.data_ptr(), tuple(value.shape)
    elif type(value) not in JSON_SCALARS:
        yield id(value)
    if depth and isinstance(value, dict | list | tuple | deque):
        items = list(value.values() if isinstance(value, dict) else value)
        for item in items if len(items) <= _slots.MOST_ITEMS else items[-1:]:
            yield from identities(item, depth - 1)


def _digest(value: Any, above: tuple[int, ...], reads: bool = True) -> Any:
    kind: type = type(value)
    if kind in JSON_SCALARS or issubclass(kind, bytes | PurePath | np.generic):
        return kind, value if isinstance(value, str | bytes) else repr(value)
    if is_array(value) and not (kind_of(value) or is_parameter(value)):
        return kind, fingerprint(value) if reads else None
    is_plain = issubclass(kind, CONTAINERS) and not getattr(value, "__dict__", None)
    if not is_plain or len(above) > _DEEPEST or id(value) in above:
        raise _NoDataError
    items = [*value, *value.values()] if isinstance(value, dict) else list(value)
    if set(map(type, items)).issubset(JSON_SCALARS):
        return kind, xxh3_64_intdigest(marshal.dumps(items, 2))
    # Of a long one, such as a data set, a sample and the newest item have to do.
    if (stride := len(value) // _slots.MOST_ITEMS + 1) > 1:
        items = [*items[::stride], items[-1]]
    inside = (*above, id(value))
    return kind, len(value), hash(tuple(_digest(each, inside, reads) for each in items))


def _is_plumbing(value: Any) -> bool:
    kind: Any = type(value)
    if issubclass(kind, io.IOBase) or hasattr(kind, "write"):
        return True
    if callable(value) and not _slots.is_module(value):
        return _slots.is_of_library(getattr(getattr(value, "func", value), "__module__", None))
    return _slots.is_plumbing(kind) and not issubclass(kind, (Iterator, *CONTAINERS))


def _glimpse(value: Any) -> Hashable:
    """Return what shows of an object that is no data. An iterator shows that it has moved."""
    kind = type(value)
    if isinstance(value, GeneratorType):
        frame = value.gi_frame
        inner = frame.f_locals.items() if frame else ()
        variables = [(k, v if type(v) in JSON_SCALARS else id(v)) for k, v in inner]
        return frame and frame.f_lasti, repr(variables)
    if isinstance(value, Enum | itertools.count) or kind.__name__ == "dtype":
        return repr(value)
    if isinstance(value, Iterator) and not hasattr(kind, "write"):
        left = operator.length_hint(value, -1)
        return left if left >= 0 else object()  # if it hides its place, it may have moved
    if isinstance(value, CONTAINERS):
        return len(value)
    if hasattr(kind, "qsize"):
        return int(value.qsize())
    if callable(value):
        return getattr(value, "__code__", None) or getattr(value, "__name__", kind.__qualname__)
    return kind.__qualname__
