"""Makes a batch fit for a jitted function, which takes nothing but numbers."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import jax
import numpy as np

from orchestra.backends._jax.trees import is_numeric
from orchestra.codec import is_tensor


def with_arrays(batch: Any) -> Any:
    """Return the batch with arrays for its torch tensors, and for columns that list numbers."""
    if isinstance(batch, Mapping):
        return {name: with_arrays(_stacked(column)) for name, column in batch.items()}
    if type(batch) in (list, tuple):
        return type(batch)(map(with_arrays, batch))
    return batch.numpy(force=True) if is_tensor(batch) else batch


def has_numbers(column: Any) -> bool:
    return is_numeric(column) or any(map(is_numeric, jax.tree.leaves(column)))


def traceable(batch: Any) -> Any:
    """Return a copy without what is not numbers: a dict lacks that column, and a tuple has None.

    JAX reads a NumPy array after the call has returned, when its source may be refilling it.
    """
    if not has_numbers(batch):
        raise TypeError(
            f"A jitted function takes arrays, but this batch has none: {batch!r:.80}. Turn text "
            "into numbers in a map or the data_collator, and return a dict or a tuple of arrays."
        )
    if type(batch) is dict:
        batch = {name: c for name, c in batch.items() if c is None or has_numbers(c)}
    elif type(batch) in (list, tuple):
        batch = type(batch)(field if has_numbers(field) else None for field in batch)
    return jax.tree.map(_traceable_leaf, batch)


def _traceable_leaf(leaf: Any) -> Any:
    if not is_numeric(leaf):
        return None
    return leaf.copy() if isinstance(leaf, np.ndarray) else leaf


def _stacked(column: Any) -> Any:
    if type(column) is list and column and isinstance(column[0], list | int | float):
        with suppress(ValueError):  # ragged, and so a pytree
            if is_numeric(array := np.array(column)):
                return array
    return column
