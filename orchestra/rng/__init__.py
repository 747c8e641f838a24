"""Internal: the global generators, and keys for the draws at each place in a run."""

from orchestra.rng._registers import (
    GLOBAL_TWISTER,
    Pcg,
    Twister,
    TwisterState,
    public_state,
    twister_state,
)

__all__ = [
    "GLOBAL_TWISTER",
    "Pcg",
    "Twister",
    "TwisterState",
    "generators",
    "global_rng",
    "public_state",
    "rng_keys",
    "twister_state",
]
