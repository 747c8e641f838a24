"""Pickles lambdas, closures and a notebook's functions, for workers that are not forked."""

import io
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
        return super().reducer_override(value)


def _owner(method: Any) -> Any:
    return method.__self__


def _global_generator(index: int) -> Any:
    return _GLOBAL_GENERATORS[index]


_GLOBAL_GENERATORS = (_owner(random.random), _owner(np.random.normal))
