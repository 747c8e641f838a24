"""Event-sourced model training. Kill a run at any instant, run the same command, and get the
same weights and history, bit for bit.

The public names are those in `__all__` here and in `orchestra.dataset`, `orchestra.errors`,
`orchestra.events`, `orchestra.hapi` and `orchestra.testing`.
"""

import importlib
import os
from typing import TYPE_CHECKING, Any

from orchestra import errors, events
from orchestra._version import __version__
from orchestra.core import _logging  # noqa: F401  so that the logger is set up at once
from orchestra.errors import ResumeError
from orchestra.events import Event, EventBus, event

if TYPE_CHECKING:
    from orchestra import dataset, hapi
    from orchestra import testing as testing
    from orchestra.backends._jax.model import JaxModel
    from orchestra.backends._numpy import NumpyModel
    from orchestra.backends._numpy_optimizers import SGD, AdamW
    from orchestra.backends._protocol import Backend, BatchResult
    from orchestra.backends._select import register_backend
    from orchestra.callbacks._base import TrainerCallback
    from orchestra.callbacks._early_stopping import EarlyStoppingCallback
    from orchestra.callbacks._flow import DEFAULT_CALLBACKS, DefaultFlowCallback
    from orchestra.callbacks._handler import CallbackHandler
    from orchestra.callbacks._loss_guard import LossGuardCallback
    from orchestra.callbacks._progress import PrinterCallback, ProgressCallback
    from orchestra.callbacks._registering import register_callback
    from orchestra.core._arguments import IntervalStrategy, TrainingArguments
    from orchestra.core._control import TrainerControl
    from orchestra.core._exportable import ExportableState
    from orchestra.core._state import TRAINER_STATE_NAME, TrainerState
    from orchestra.dataset._registering import register_source
    from orchestra.runs._run import Run
    from orchestra.training._attempt import TrainOutput
    from orchestra.training._evaluation import EvalPrediction, PredictionOutput
    from orchestra.training._seeding import set_seed
    from orchestra.training._trainer import Trainer

__all__ = [
    "DEFAULT_CALLBACKS",
    "SGD",
    "TRAINER_STATE_NAME",
    "AdamW",
    "Backend",
    "BatchResult",
    "CallbackHandler",
    "DefaultFlowCallback",
    "EarlyStoppingCallback",
    "EvalPrediction",
    "Event",
    "EventBus",
    "ExportableState",
    "IntervalStrategy",
    "JaxModel",
    "LossGuardCallback",
    "NumpyModel",
    "PredictionOutput",
    "PrinterCallback",
    "ProgressCallback",
    "ResumeError",
    "Run",
    "TrainOutput",
    "Trainer",
    "TrainerCallback",
    "TrainerControl",
    "TrainerState",
    "TrainingArguments",
    "__version__",
    "dataset",
    "errors",
    "event",
    "events",
    "hapi",
    "register_backend",
    "register_callback",
    "register_source",
    "set_seed",
]

# These load on first use, so that a command which only reads a run starts quickly.
_SUBPACKAGES = ("dataset", "hapi", "testing")
_NAMES_BY_MODULE = {
    "backends._jax.model": ("JaxModel",),
    "backends._numpy": ("NumpyModel",),
    "backends._numpy_optimizers": ("SGD", "AdamW"),
    "backends._protocol": ("Backend", "BatchResult"),
    "backends._select": ("register_backend",),
    "callbacks._base": ("TrainerCallback",),
    "callbacks._early_stopping": ("EarlyStoppingCallback",),
    "callbacks._flow": ("DEFAULT_CALLBACKS", "DefaultFlowCallback"),
    "callbacks._handler": ("CallbackHandler",),
    "callbacks._loss_guard": ("LossGuardCallback",),
    "callbacks._progress": ("PrinterCallback", "ProgressCallback"),
    "callbacks._registering": ("register_callback",),
    "core._arguments": ("IntervalStrategy", "TrainingArguments"),
    "core._control": ("TrainerControl",),
    "core._exportable": ("ExportableState",),
    "core._state": ("TRAINER_STATE_NAME", "TrainerState"),
    "dataset._registering": ("register_source",),
    "runs._run": ("Run",),
    "training._attempt": ("TrainOutput",),
    "training._evaluation": ("EvalPrediction", "PredictionOutput"),
    "training._seeding": ("set_seed",),
    "training._trainer": ("Trainer",),
}

if not TYPE_CHECKING:  # or type checkers would accept any name

    def __getattr__(name: str) -> Any:
        if name in _SUBPACKAGES:
            return importlib.import_module(f"orchestra.{name}")
        for module, names in _NAMES_BY_MODULE.items():
            if name in names:
                globals()[name] = getattr(importlib.import_module(f"orchestra.{module}"), name)
                return globals()[name]
        raise AttributeError(f"module 'orchestra' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


if "ORCHESTRA_DRILL" in os.environ:
    importlib.import_module("orchestra.drill._inside.installing").install()
