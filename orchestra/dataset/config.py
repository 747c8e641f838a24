"""Settings of the dataset engine, for the whole process."""

import secrets
from typing import Any

from orchestra.core import _checks

__all__ = [
    "get_max_bad_share",
    "get_read_ahead_bytes",
    "get_seed",
    "get_worker_timeout",
    "set_max_bad_share",
    "set_read_ahead_bytes",
    "set_seed",
    "set_worker_timeout",
]

_UNSET_SEED = 5489
_seed: int | None = None
_settings: dict[str, Any] = {
    "max_bad_share": 0.4,
    "read_ahead_bytes": 256 << 20,
    "worker_timeout": 300,
}


def set_seed(seed: int) -> None:
    """Fix the shuffles and random draws of every iterator that is created from now on."""
    global _seed  # noqa: PLW0603
    _seed = _checks.whole("seed", seed, 0, _checks.MAX_SEED)


def get_seed() -> int:
    """Return the seed. Until one is set this is 5489, but iterators then draw their own."""
    return _UNSET_SEED if _seed is None else _seed


def set_max_bad_share(share: float) -> None:
    """Set the share of a pass's rows that a stage with `on_error="skip"` may skip."""
    _settings["max_bad_share"] = _checks.number("max_bad_share", share, 0, 1)


def get_max_bad_share() -> float:
    return float(_settings["max_bad_share"])


def set_read_ahead_bytes(size: int) -> None:
    """Set how much memory the rows that one stage has read ahead may take."""
    _settings["read_ahead_bytes"] = _checks.whole("read_ahead_bytes", size, 1)


def get_read_ahead_bytes() -> int:
    return int(_settings["read_ahead_bytes"])


def set_worker_timeout(seconds: float) -> None:
    """Set how long a worker may spend on one row before the pipeline fails."""
    _settings["worker_timeout"] = _checks.number("worker_timeout", seconds, 0.5, 2**31 - 1)


def get_worker_timeout() -> float:
    return float(_settings["worker_timeout"])


def _iterator_seed(fallback: int | None = None) -> int:
    if _seed is not None:
        return _seed
    return secrets.randbits(32) if fallback is None else fallback
