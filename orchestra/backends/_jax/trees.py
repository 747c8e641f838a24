"""Pytrees of arrays: the names of their leaves, and which of those are trained."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from orchestra.codec import is_jax_key

_NAME_OF_A_LONE_ARRAY = "params"


def named(tree: Any) -> dict[str, Any]:
    """Return the leaves in their order, by dotted key path."""
    paths, _ = jax.tree_util.tree_flatten_with_path(tree)
    names = [
        jax.tree_util.keystr(path, simple=True, separator=".") or _NAME_OF_A_LONE_ARRAY
        for path, _ in paths
    ]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(
            f"Two leaves have the key path {repeated[0]!r}, so a checkpoint could not tell them "
            "apart. Rename the key that has a dot in it."
        )
    return {name: leaf for name, (_, leaf) in zip(names, paths, strict=True)}


def refilled(tree: Any, saved: Mapping[str, Any]) -> Any:
    """Return a tree like *tree* of the *saved* leaves, on the devices that its own are tied to."""
    leaves = [
        jax.device_put(saved[name], leaf.sharding if getattr(leaf, "committed", False) else None)
        for name, leaf in named(tree).items()
    ]
    return jax.tree.unflatten(jax.tree.structure(tree), leaves)


def as_parameters(tree: Any) -> Any:
    """Return the tree with a JAX array for each leaf.

    None is weakly typed. A first update would end that, and with it change the arithmetic.
    """
    leaves = [_as_parameter(name, leaf) for name, leaf in named(tree).items()]
    if not leaves:
        raise ValueError(f"params must be a pytree with at least one array, but is {tree!r:.80}.")
    return jax.tree.unflatten(jax.tree.structure(tree), leaves)


def is_numeric(value: Any) -> bool:
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biufc" or jnp.issubdtype(value.dtype, jnp.number)
    return isinstance(value, jax.Array | int | float | complex)


def trained_part(params: Any) -> Any:
    """Return the tree with None for each leaf that has no gradient, such as an integer."""
    return jax.tree.map(
        lambda leaf: leaf if jnp.issubdtype(leaf.dtype, jnp.inexact) else None, params
    )


def with_trained_part(params: Any, part: Any) -> Any:
    return jax.tree.map(lambda old, new: old if new is None else new, params, part)


def to_stored(leaf: Any) -> Any:
    """Return a leaf as a NumPy array, if safetensors can give that back."""
    is_usual = not is_jax_key(leaf) and (leaf.dtype.isbuiltin == 1 or leaf.dtype == jnp.bfloat16)
    return np.asarray(leaf) if is_usual else leaf


def _as_parameter(name: str, leaf: Any) -> Any:
    if not is_numeric(leaf):
        raise TypeError(
            f"params must be a pytree of arrays and numbers, but its leaf {name!r} is a "
            f"{type(leaf).__name__}: {leaf!r:.60}. Take it out, and let loss_fn close over it."
        )
    if not isinstance(leaf, jax.Array):
        return jnp.asarray(np.array(leaf))  # JAX may share a NumPy array's memory
    return jnp.asarray(leaf, leaf.dtype) if getattr(leaf, "weak_type", False) else leaf
