"""Turns what users log or publish into plain JSON data."""

import sys
from collections.abc import Mapping
from typing import Any

from orchestra.errors import UnstorableError

JSON_SCALARS = frozenset({type(None), bool, int, float, str})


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


def to_plain(value: Any, where: str) -> Any:
    """Return a copy of *value* made of None, bools, numbers, strings, lists and dicts.

    *where* names the value in the error for anything else.
    """
    if type(value) in JSON_SCALARS:
        return value
    if isinstance(value, Mapping):
        return {_key(key, where): to_plain(v, f"{where}[{key!r}]") for key, v in value.items()}
    if isinstance(value, list | tuple):
        return [to_plain(item, f"{where}[{index}]") for index, item in enumerate(value)]
    np = sys.modules.get("numpy")  # not imported, since reading a run does not need it
    if np and isinstance(value, np.floating):
        return float(value)
    if (np and isinstance(value, np.ndarray | np.generic)) or is_tensor(value):
        return to_plain(value.tolist(), where)
    if is_jax_array(value) and not is_jax_key(value):
        return to_plain(value.tolist(), where)
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, int | float):
        return int(value) if isinstance(value, int) else float(value)
    raise UnstorableError(
        f"Cannot record {where}: it is a {type(value).__name__}. Use numbers, strings, None, "
        "tensors, NumPy or JAX values, or lists and dicts of those."
    )


def _key(key: object, where: str) -> str:
    if not isinstance(key, str):
        raise UnstorableError(
            f"Cannot record {where}: its key {key!r} is not a string. Convert it with str()."
        )
    return str.__str__(key)
