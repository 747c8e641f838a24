"""Internal: the maths for NumPy, torch and JAX models. Only `pytorch` loads torch."""

from orchestra.backends._idle import Idle
from orchestra.backends._jax.model import JaxModel
from orchestra.backends._numpy import NumpyModel, Params
from orchestra.backends._numpy_optimizers import SGD, AdamW
from orchestra.backends._protocol import (
    IGNORED_LABEL,
    LABELS,
    Array,
    Backend,
    BatchResult,
    Customization,
    Ranks,
    optimizer_settings,
    uncompiled_name,
)
from orchestra.backends._schedule import PlateauSchedule, RateSchedule
from orchestra.backends._select import (
    apply_determinism,
    backend_for,
    register_backend,
    trainer_backend_for,
)

__all__ = [
    "IGNORED_LABEL",
    "LABELS",
    "SGD",
    "AdamW",
    "Array",
    "Backend",
    "BatchResult",
    "Customization",
    "Idle",
    "JaxModel",
    "NumpyModel",
    "Params",
    "PlateauSchedule",
    "Ranks",
    "RateSchedule",
    "apply_determinism",
    "backend_for",
    "optimizer_settings",
    "pytorch",
    "register_backend",
    "trainer_backend_for",
    "uncompiled_name",
]
