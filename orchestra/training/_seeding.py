"""`set_seed`."""

from orchestra.dataset import config
from orchestra.rng import global_rng


def set_seed(seed: int) -> None:
    """Seed Python, NumPy, torch and `orchestra.dataset`. Call it before building the model.

    It does not load torch: one that is imported later is seeded then.
    """
    config.set_seed(seed)
    global_rng.seed_all(config.get_seed())
