"""The global generators of Python, NumPy and torch: the model's stream of random numbers."""

import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from orchestra.support import when_imported


def seed_all(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    when_imported("torch", lambda torch: torch.manual_seed(seed))


def reseed(seed: int) -> None:
    """As `seed_all`, for a tenth of its time, but only those generators that are in use."""
    random.seed(seed)
    np.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed)
        if torch.cuda.is_initialized():
            torch.cuda.manual_seed_all(seed)


def capture() -> dict[str, Any]:
    version, words, gaussian = random.getstate()
    state: dict[str, Any] = {
        "python": [version, np.array(words, np.uint32), gaussian],
        "numpy": np.random.get_state(legacy=False),
    }
    # Kept as arrays, so that a NumPy run can be resumed where torch is not installed.
    if torch := sys.modules.get("torch"):
        state["torch"] = torch.get_rng_state().numpy()
        if torch.cuda.is_initialized():
            state["cuda"] = [each.numpy() for each in torch.cuda.get_rng_state_all()]
    return state


def restore(state: dict[str, Any]) -> None:
    version, words, gaussian = state["python"]
    random.setstate((version, tuple(words.tolist()), gaussian))
    np.random.set_state(state["numpy"])
    if "torch" in state:
        when_imported("torch", lambda torch: _restore_torch(torch, state))


@contextmanager
def separate_stream(seed: int) -> Iterator[None]:
    """Run the block on freshly seeded generators, and leave the outer stream where it was."""
    outer = capture()
    try:
        reseed(seed)
        yield
    finally:
        restore(outer)


def _restore_torch(torch: Any, state: dict[str, Any]) -> None:
    torch.set_rng_state(torch.tensor(state["torch"]))
    if "cuda" in state:
        for device, saved in enumerate(state["cuda"][: torch.cuda.device_count()]):
            torch.cuda.set_rng_state(torch.tensor(saved), device)
