"""Settings of the dataset engine, for the whole process."""

import secrets

from orchestra.core import _checks

__all__ = ["get_seed", "set_seed"]

_UNSET_SEED = 5489
_seed: int | None = None


def set_seed(seed: int) -> None:
    """Fix the shuffles and random draws of every iterator that is created from now on."""
    global _seed  # noqa: PLW0603
    _seed = _checks.whole("seed", seed, 0, _checks.MAX_SEED)


def get_seed() -> int:
    """Return the seed. Until one is set this is 5489, but iterators then draw their own."""
    return _UNSET_SEED if _seed is None else _seed


def _iterator_seed(fallback: int | None = None) -> int:
    if _seed is not None:
        return _seed
    return secrets.randbits(32) if fallback is None else fallback
