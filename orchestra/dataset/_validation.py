"""Checks of the arguments that sources and operations share."""

from typing import Any

from orchestra.core import _checks


def names(argument: str, value: Any) -> tuple[str, ...] | None:
    """Return one column name, or a list of them, as a tuple."""
    if value is None:
        return None
    given = (value,) if isinstance(value, str) else value
    if not isinstance(given, list | tuple) or not all(isinstance(name, str) for name in given):
        raise TypeError(f"{argument} must be a column's name or a list of them, but got {value!r}.")
    if not given or not all(given) or len(set(given)) < len(given):
        raise ValueError(f"{argument} must have distinct, non-empty names, but got {value!r}.")
    return tuple(given)


def workers(value: Any) -> None:
    if value is not None and value != "auto":
        _checks.whole("num_parallel_workers", value, 1)


def sample_limit(value: Any) -> int | None:
    return None if value is None else _checks.whole("num_samples", value, 1)


def shuffled(value: Any, *, default: bool) -> bool:
    return default if value is None else _checks.flag("shuffle", value)


def count_or_endless(argument: str, value: Any) -> int:
    count = _checks.whole(argument, value)
    if count < 1 and count != -1:
        raise ValueError(f"{argument} must be positive, or -1 for no limit, but got {count}.")
    return count
