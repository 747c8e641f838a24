"""Pickles lambdas, closures and a notebook's functions, for workers that are not forked."""

import io
import os
import random
from typing import Any

import cloudpickle
import numpy as np


def pickled(value: Any) -> bytes:
    with io.BytesIO() as file:
        _Pickler(file).dump(value)
        return file.getvalue()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        # After `from random import gauss`, a function holds the global generator itself. A copy
        # of it would never be seeded, and would give every worker the same draws.
        for index, generator in enumerate(_GLOBAL_GENERATORS):
            if value is generator:
                return _global_generator, (index,)
        if isinstance(value, np.ndarray) and (place := _place_in_file(value)):
            return _mapped_again, (*place, value.shape, value.dtype, value.strides)
        return super().reducer_override(value)


def _place_in_file(array: Any) -> tuple[str, int] | None:
    """Return where a memory-mapped array, or a view of one, starts. A copy would read it whole."""
    root = array
    while isinstance(root.base, np.ndarray):
        root = root.base
    # Under mode "c", changes are in this process's memory alone.
    if not (isinstance(root, np.memmap) and root.filename and root.mode != "c" and array.size):
        return None
    moved = array.__array_interface__["data"][0] - root.__array_interface__["data"][0]
    return (str(root.filename), root.offset + moved) if os.path.exists(root.filename) else None


def _mapped_again(path: str, offset: int, shape: Any, dtype: Any, strides: Any) -> Any:
    return np.ndarray(shape, dtype, np.memmap(path, np.uint8, "r"), offset, strides)


def _owner(method: Any) -> Any:
    return method.__self__


def _global_generator(index: int) -> Any:
    return _GLOBAL_GENERATORS[index]


_GLOBAL_GENERATORS = (_owner(random.random), _owner(np.random.normal))
