"""Checks of single arguments, with errors that name them."""

import difflib
import math
from collections.abc import Iterable
from numbers import Integral, Real

from orchestra.errors import NewerFormatError

MAX_SEED = 2**32 - 1


def whole(name: str, value: object, minimum: float = -math.inf, maximum: float = math.inf) -> int:
    """Return *value* as an int, if it is one within the bounds."""
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an int, but got {value!r}.")
    _check_bounds(name, int(value), minimum, maximum)
    return int(value)


def number(name: str, value: object, minimum: float = 0, maximum: float = math.inf) -> float:
    """Return *value* as a Python number, if it is one within the bounds."""
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, but got {value!r}.")
    converted = int(value) if isinstance(value, Integral) else float(value)
    _check_bounds(name, converted, minimum, maximum)
    return converted


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, but got {value!r}.")
    return value


def refuse_newer(subject: object, format_name: str, version: int, known: int) -> None:
    if version > known:
        raise NewerFormatError(
            f"{subject} is in {format_name} {version}, and this release reads up to format "
            f"{known}. Upgrade orchestra-train."
        )


def suggestion(name: str, known: Iterable[str]) -> str:
    """Return a sentence, with its leading space, that offers the nearest of *known*."""
    nearest = difflib.get_close_matches(name, list(known), n=1, cutoff=0.5)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def _check_bounds(name: str, value: float, minimum: float, maximum: float) -> None:
    if not minimum <= value <= maximum:
        bounds = f"at least {minimum}" if maximum == math.inf else f"from {minimum} to {maximum}"
        raise ValueError(f"{name} must be {bounds}, but got {value!r}.")
