"""Event fields that compare as histories do: timings are left out, and NaN equals NaN."""

import math
from typing import Any

_TIMING_SUFFIXES = (
    "_runtime",
    "_samples_per_second",
    "_steps_per_second",
    "_model_preparation_time",
)

timing_keys: set[str] = set()
"""Those that have been declared in this process."""


def mark_as_timing(*keys: str) -> None:
    """Leave these keys of logs and metrics out when histories are compared, as `train_runtime` is.

    Call it before training, so that the journal has them for `orchestra diff` and the drill.

    Examples:
        >>> import orchestra
        >>> orchestra.mark_as_timing("step_time", "tokens_per_second")
    """
    if not all(isinstance(key, str) for key in keys):
        raise TypeError(f"mark_as_timing needs the names of logged values, but got {keys!r:.80}.")
    timing_keys.update(keys)


def is_timing(key: str) -> bool:
    return key.endswith(_TIMING_SUFFIXES) or key in timing_keys


def comparable(value: Any) -> Any:
    """Return a hashable stand-in for the plain *value*, for `attrs.field(eq=...)`."""
    if isinstance(value, dict):
        return frozenset(
            (key, comparable(item)) for key, item in value.items() if not is_timing(key)
        )
    if isinstance(value, list):
        return tuple(map(comparable, value))
    if isinstance(value, float) and math.isnan(value):
        return (float, "nan")
    return value
