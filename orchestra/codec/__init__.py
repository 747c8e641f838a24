"""Internal: values as JSON data and raw bytes, without pickle.

`arrays` and `packing` load NumPy, which reading a journal does without.
"""

from orchestra.codec._deferred import Deferred, Number, weighted_sum
from orchestra.codec._plain import (
    JSON_SCALARS,
    is_flat,
    is_jax_array,
    is_jax_key,
    is_sharded,
    is_tensor,
    to_plain,
)

__all__ = [
    "JSON_SCALARS",
    "Deferred",
    "Number",
    "arrays",
    "exact",
    "is_flat",
    "is_jax_array",
    "is_jax_key",
    "is_sharded",
    "is_tensor",
    "packing",
    "strict_json",
    "to_plain",
    "unusual_tensors",
    "weighted_sum",
]
