"""Turns what users log or publish into plain JSON data."""

import math
import sys
from collections.abc import Mapping
from typing import Any

from orchestra.errors import UnstorableError

JSON_SCALARS = frozenset({type(None), bool, int, float, str})
_ALWAYS_SMALL = JSON_SCALARS - {int, str}

# Every checkpoint has each logged value twice, and every reader of the journal decodes it.
_LARGEST = 16_000_000
_ITEM_BYTES = 8
_DEEPEST, _DEEPEST_STORED = 100, 200
_LONGEST_INT_BITS = 14_000  # Python reads and writes up to 4,300 digits
_TOO_LARGE = (
    f"it is over the limit of {_LARGEST // 10**6} MB, at {_ITEM_BYTES} bytes for a number and 1 "
    "for a character. Record a summary, or write it to a file and record the file's name."
)
_TOO_DEEP = f"it nests deeper than the limit of {_DEEPEST} levels. Flatten it."
_TOO_LONG = f"it is an integer of over {_LONGEST_INT_BITS:,} bits. Record its hex()."


def is_tensor(value: object) -> bool:
    """Tell a torch tensor, without importing torch."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_sharded(value: Any) -> bool:
    """Tell a tensor of which this rank has only a part."""
    return isinstance(value, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def is_jax_array(value: object) -> bool:
    """Tell a JAX array, without importing JAX."""
    jax = sys.modules.get("jax")
    return jax is not None and isinstance(value, jax.Array)


def is_jax_key(value: Any) -> bool:
    """Tell what `jax.random.key` returns, which NumPy has no dtype for."""
    return is_jax_array(value) and not isinstance(value.dtype, sys.modules["numpy"].dtype)


def is_flat(value: Any) -> bool:
    """Tell a dict of scalars, as nearly every log is. It can be copied without a walk."""
    return isinstance(value, dict) and JSON_SCALARS.issuperset(map(type, value.values()))


def to_plain(value: Any, where: str, *, is_new: bool = True) -> Any:
    """Return a copy of *value* made of None, bools, numbers, strings, lists and dicts.

    *where* names the value in the error for anything else. One that *is_new*, rather than recorded
    already, has to keep to the limits; if it is a dict, each of its values has to.
    """
    if type(value) in _ALWAYS_SMALL:
        return value
    try:
        if not is_new:
            return _copied(value, _DEEPEST_STORED, [math.inf])
        if type(value) is dict or isinstance(value, Mapping):
            return _copied_items(value, _DEEPEST, None)
        return _copied(value, _DEEPEST, [_LARGEST])
    except _Refusal as refusal:
        raise UnstorableError(refusal.message(where, value)) from None


class _Refusal(Exception):
    """It gathers the way to the value as it rises, so that a good value costs no names."""

    def __init__(self, reason: str) -> None:
        self.reason = reason
        self.way: list[tuple[Any, Any]] = []
        """Each key with its value, from the outermost on."""

    def message(self, where: str, value: Any) -> str:
        way, reason = self.way, self.reason
        if reason in (_TOO_DEEP, _TOO_LARGE):
            held = [id(value), *(id(item) for _, item in way)]
            if again := next((n for n, each in enumerate(held) if each in held[:n]), None):
                way, reason = way[:again], "it holds itself. Record a copy without that reference."
            else:
                way = way[: isinstance(value, Mapping)]
        return f"Cannot record {where}{''.join(f'[{key!r:.80}]' for key, _ in way)}: {reason}"


def _copied(value: Any, levels: int, room: list[float]) -> Any:
    """*room* has the bytes that are left."""
    kind = type(value)
    room[0] -= _ITEM_BYTES + len(value) if kind is str else _ITEM_BYTES
    if room[0] < 0 or (kind is int and value.bit_length() > _LONGEST_INT_BITS):
        raise _Refusal(_TOO_LARGE if room[0] < 0 else _TOO_LONG)
    if kind in JSON_SCALARS:
        return value
    is_list = isinstance(value, list | tuple)
    if not (is_list or isinstance(value, dict | Mapping)):
        room[0] += _ITEM_BYTES
        return _copied(_converted(value, room[0]), levels, room)
    if not levels:
        raise _Refusal(_TOO_DEEP)
    if not is_list:
        return _copied_items(value, levels - 1, room)
    copy: list[Any] = []
    try:
        for item in value:
            copy.append(_copied(item, levels - 1, room))
    except _Refusal as refusal:
        refusal.way.insert(0, (len(copy), item))
        raise
    return copy


def _copied_items(items: Mapping[Any, Any], levels: int, room: list[float] | None) -> Any:
    """Without a *room* in common, each item has the whole limit."""
    copy = {}
    for key, item in items.items():
        if not isinstance(key, str):
            raise _Refusal(f"its key {key!r:.80} is not a string. Convert it with str().")
        left = room or [_LARGEST]
        left[0] -= len(key)
        try:
            copy[key if type(key) is str else str.__str__(key)] = _copied(item, levels, left)
        except _Refusal as refusal:
            refusal.way.insert(0, (key, item))
            raise
    return copy


def _converted(value: Any, room: float) -> Any:
    """Return a number, a string or an array as Python's own types have it."""
    np = sys.modules.get("numpy")  # not imported, since reading a run does not need it
    if np and isinstance(value, np.floating):
        return float(value)
    is_array = (np and isinstance(value, np.ndarray | np.generic)) or is_tensor(value)
    if is_array or (is_jax_array(value) and not is_jax_key(value)):
        if math.prod(value.shape) * _ITEM_BYTES > room:  # before its list fills the memory
            raise _Refusal(_TOO_LARGE)
        if type(listed := value.tolist()) is not type(value):
            return listed
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, int | float):
        return int(value) if isinstance(value, int) else float(value)
    raise _Refusal(
        f"it is a {type(value).__name__}. Use numbers, strings, None, tensors, NumPy or JAX "
        "values, or lists and dicts of those."
    )
