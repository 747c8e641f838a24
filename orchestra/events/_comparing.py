"""Event fields that compare as histories do: timings are left out, and NaN equals NaN."""

import math
from typing import Any

TIMING_SUFFIXES = ("_runtime", "_samples_per_second", "_steps_per_second")


def comparable(value: Any) -> Any:
    """Return a hashable stand-in for the plain *value*, for `attrs.field(eq=...)`."""
    if isinstance(value, dict):
        return frozenset(
            (key, comparable(item))
            for key, item in value.items()
            if not key.endswith(TIMING_SUFFIXES)
        )
    if isinstance(value, list):
        return tuple(map(comparable, value))
    if isinstance(value, float) and math.isnan(value):
        return (float, "nan")
    return value
