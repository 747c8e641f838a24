"""Event-sourced model training. Kill a run at any instant, run the same command, and get the
same weights and history, bit for bit.

The public names are those in `__all__` here and in `orchestra.dataset`, `orchestra.errors`,
`orchestra.events` and `orchestra.hapi`.
"""

from orchestra import dataset, errors, events, hapi
from orchestra._version import __version__
from orchestra.backends._jax.model import JaxModel
from orchestra.backends._numpy import NumpyModel
from orchestra.backends._numpy_optimizers import SGD, AdamW
from orchestra.backends._protocol import Backend, BatchResult
from orchestra.backends._select import register_backend
from orchestra.callbacks._base import TrainerCallback
from orchestra.callbacks._early_stopping import EarlyStoppingCallback
from orchestra.callbacks._flow import DEFAULT_CALLBACKS, DefaultFlowCallback
from orchestra.callbacks._handler import CallbackHandler
from orchestra.callbacks._progress import PrinterCallback, ProgressCallback
from orchestra.callbacks._registering import register_callback
from orchestra.core._arguments import IntervalStrategy, TrainingArguments
from orchestra.core._control import TrainerControl
from orchestra.core._exportable import ExportableState
from orchestra.core._state import TRAINER_STATE_NAME, TrainerState
from orchestra.dataset._registering import register_source
from orchestra.errors import ResumeError
from orchestra.events import Event, EventBus, event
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
