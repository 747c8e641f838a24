"""Settings of the dataset engine, for the whole process."""

import os
import secrets
from pathlib import Path
from typing import Any

from orchestra.dataset._tuning import tuning_file
from orchestra.support import checks, urls

__all__ = [
    "get_autotune_file",
    "get_autotune_interval",
    "get_callback_timeout",
    "get_enable_autotune",
    "get_max_bad_share",
    "get_read_ahead_bytes",
    "get_seed",
    "get_worker_timeout",
    "set_autotune_file",
    "set_autotune_interval",
    "set_callback_timeout",
    "set_enable_autotune",
    "set_max_bad_share",
    "set_read_ahead_bytes",
    "set_seed",
    "set_worker_timeout",
]

_UNSET_SEED = 5489
_MAX_INT = 2**31 - 1
_seed: int | None = None
_general_seed: int | None = None
"""That of `orchestra.set_seed`. If `_seed` is another, the data was given its own on purpose."""
_settings: dict[str, Any] = {
    "autotune_file": None,
    "autotune_interval": 0,
    "callback_timeout": 60,
    "enable_autotune": False,
    "max_bad_share": 0.4,
    "read_ahead_bytes": 256 << 20,
    "worker_timeout": 300,
}


def set_seed(seed: int) -> None:
    """Fix the shuffles and random draws of every iterator that is created from now on."""
    global _seed  # noqa: PLW0603
    _seed = checks.whole("seed", seed, 0, checks.MAX_SEED)


def get_seed() -> int:
    """Return the seed. Until one is set this is 5489, but iterators then draw their own."""
    return _UNSET_SEED if _seed is None else _seed


def set_max_bad_share(share: float) -> None:
    """Set the share of a pass's rows that a stage with `on_error="skip"` may skip."""
    _settings["max_bad_share"] = checks.number("max_bad_share", share, 0, 1)


def get_max_bad_share() -> float:
    """Return the share of a pass's rows that a stage may skip."""
    return float(_settings["max_bad_share"])


def set_read_ahead_bytes(size: int) -> None:
    """Set how much memory the rows that one stage has read ahead may take."""
    _settings["read_ahead_bytes"] = checks.whole("read_ahead_bytes", size, 1)


def get_read_ahead_bytes() -> int:
    """Return how many bytes the rows that one stage has read ahead may take."""
    return int(_settings["read_ahead_bytes"])


def set_worker_timeout(seconds: float) -> None:
    """Set how long a worker may spend on one row before the pipeline fails."""
    _settings["worker_timeout"] = checks.number("worker_timeout", seconds, 0.5, _MAX_INT)


def get_worker_timeout() -> float:
    """Return how many seconds a worker may spend on one row."""
    return float(_settings["worker_timeout"])


def set_callback_timeout(seconds: int) -> None:
    """Set how long a `WaitedDSCallback` may wait for training before the pipeline fails."""
    _settings["callback_timeout"] = checks.whole("callback_timeout", seconds, 1, _MAX_INT)


def get_callback_timeout() -> int:
    """Return how many seconds a `WaitedDSCallback` may wait for training."""
    return int(_settings["callback_timeout"])


def set_enable_autotune(enable: bool) -> None:
    """Set whether the next pipeline that is created is tuned, if no other one is."""
    _settings["enable_autotune"] = checks.flag("enable_autotune", enable)


def get_enable_autotune() -> bool:
    """Return whether the next pipeline that is created is tuned."""
    return bool(_settings["enable_autotune"])


def set_autotune_interval(steps: int) -> None:
    """Set the delivered rows between two tunings, where 0 means each epoch."""
    _settings["autotune_interval"] = checks.whole("autotune_interval", steps, 0, _MAX_INT)


def get_autotune_interval() -> int:
    """Return the delivered rows between two tunings, where 0 means each epoch."""
    return int(_settings["autotune_interval"])


def set_autotune_file(path: str | os.PathLike[str] | None) -> None:
    """Name a JSON file from which tuned pipelines start, and in which they keep their results."""
    if not isinstance(path, str | os.PathLike | None):
        raise TypeError(f"autotune_file must be a path or None, but got {path!r}.")
    file = None if path is None else Path(urls.local(path, "autotune_file")).expanduser().absolute()
    if file and file.is_dir():
        raise ValueError(f"autotune_file must name a file, but {file} is a folder.")
    if file:
        tuning_file.read(file)
    _settings["autotune_file"] = file


def get_autotune_file() -> Path | None:
    """Return the file in which tuned pipelines keep their results, or None."""
    file: Path | None = _settings["autotune_file"]
    return file


def _iterator_seed(fallback: int | None = None) -> int:
    if _seed is not None:
        return _seed
    return secrets.randbits(32) if fallback is None else fallback
