"""A row with a loss of NaN in each epoch, which the guard skips or rolls back from."""

import orchestra
import orchestra.dataset as ds
from tests.formats.jobs.parts import arguments, numpy_model, table


def train(*callbacks):
    rows, model = table(8), numpy_model()
    rows["labels"][3] = float("nan")
    trainer = orchestra.Trainer(
        model,
        arguments(max_steps=14, per_device_train_batch_size=2, save_steps=4, save_total_limit=1),
        train_dataset=ds.NumpySlicesDataset(rows),
        callbacks=[orchestra.LossGuardCallback("rollback"), *callbacks],
    )
    trainer.train(resume_from_checkpoint="auto")
    return model.params
