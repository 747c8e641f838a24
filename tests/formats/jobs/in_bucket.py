"""A run at the URL in `RUN_URL`, with a tracker's file beside its saves."""

import os

import orchestra
import orchestra.dataset as ds
from tests.formats.jobs.parts import numpy_model, table


def train(*callbacks):
    model = numpy_model()
    steps = {"max_steps": 9, "save_steps": 4, "logging_steps": 3, "per_device_train_batch_size": 2}
    args = orchestra.TrainingArguments(
        os.environ["RUN_URL"], disable_tqdm=True, learning_rate=0.05, report_to="csv", **steps
    )
    rows = ds.NumpySlicesDataset(table(8))
    orchestra.Trainer(model, args, train_dataset=rows, callbacks=list(callbacks)).train("auto")
    return model.params
