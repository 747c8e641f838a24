"""`Model`, with the callbacks of Paddle's `fit` and of MindSpore's `train`.

::

    model = hapi.Model(network)
    model.prepare(optimizer, torch.nn.CrossEntropyLoss(), hapi.Accuracy())
    model.fit(rows, batch_size=32, epochs=5, output_dir="run", resume_from_checkpoint="auto")
"""

from orchestra.core import RunCallback, RunContext
from orchestra.hapi._callback import Callback, CallbackList
from orchestra.hapi._checkpoint import ModelCheckpoint
from orchestra.hapi._configuring import config_callbacks
from orchestra.hapi._early_stopping import EarlyStopping
from orchestra.hapi._metrics import Accuracy
from orchestra.hapi._model import Model
from orchestra.hapi._progress import ProgBarLogger

__all__ = [
    "Accuracy",
    "Callback",
    "CallbackList",
    "EarlyStopping",
    "Model",
    "ModelCheckpoint",
    "ProgBarLogger",
    "RunCallback",
    "RunContext",
    "config_callbacks",
]
