"""Puts saved values into the objects that a callback already has, since others may hold them too.

Averaged weights, for one, are often the `state_dict` of a second model.
"""

from collections import deque
from collections.abc import Iterable
from typing import Any

import numpy as np

from orchestra.codec import is_jax_array, is_tensor
from orchestra.codec.arrays import is_unmaterialized
from orchestra.codec.unusual_tensors import is_composite, is_sparse


class Refiller:
    """Writes to each object once, and never to the *protected* ones.

    Two names for one object, as in `self.best = self.initial`, have usually parted by the save.
    """

    def __init__(self, protected: Iterable[Any]) -> None:
        self._taken = set(map(_identity, protected))

    def refilled(self, current: Any, saved: Any) -> Any:
        """Return *current* with the contents of *saved* if that is possible, and else *saved*."""
        if not _fits(current, saved) or _identity(current) in self._taken:
            return saved
        self._taken.add(_identity(current))
        if isinstance(current, dict):
            items = {key: self.refilled(current.get(key), item) for key, item in saved.items()}
            current.clear()
            current.update(items)
        elif isinstance(current, list | deque):
            old = dict(enumerate(current))
            parts = [self.refilled(old.get(index), item) for index, item in enumerate(saved)]
            current.clear()
            current.extend(parts)
        else:
            (current.detach() if is_tensor(current) else current)[...] = saved
        return current


def _fits(current: Any, saved: Any) -> bool:
    if is_tensor(current) and is_tensor(saved):
        is_plain = not (is_composite(current) or is_composite(saved))
        return is_plain and bool(current.shape == saved.shape and current.dtype == saved.dtype)
    if type(current) is not type(saved) or _is_jax_tree(current):
        return False
    if isinstance(current, np.ndarray):
        same = current.shape == saved.shape and current.dtype == saved.dtype
        return same and current.flags.writeable
    return isinstance(current, dict | list) or (
        isinstance(current, deque) and current.maxlen == saved.maxlen
    )


def _is_jax_tree(value: Any) -> bool:
    """JAX code shares such trees without copying them, since it never writes to one."""
    if not isinstance(value, dict | list | tuple):
        return is_jax_array(value)
    parts = value.values() if isinstance(value, dict) else value
    return any(map(_is_jax_tree, parts))


def _identity(value: Any) -> tuple[str, int]:
    if is_tensor(value) and not (is_unmaterialized(value) or is_sparse(value)):
        return "memory", value.data_ptr()
    if isinstance(value, np.ndarray):
        return "memory", value.__array_interface__["data"][0]
    return "object", id(value)
