"""A Trainer with parts, which a callback changes."""

import numpy as np

import orchestra
import orchestra.dataset as ds
from tests.formats.jobs.parts import arguments, numpy_model, table


def train(*callbacks):
    model, mean, rng, stats = numpy_model(), np.zeros(2), np.random.default_rng(1), {"total": 0.0}

    class Averager(orchestra.TrainerCallback):
        def on_step_end(self, args, state, control, **keywords):
            mean[:] += (model.params["w"] - mean) * rng.random()
            stats["total"] += float(mean.sum())

    orchestra.Trainer(
        model,
        arguments(max_steps=6, per_device_train_batch_size=4),
        train_dataset=ds.NumpySlicesDataset(table(16)),
        callbacks=[Averager(), *callbacks],
        parts={"mean": mean, "rng": rng, "stats": stats},
    ).train(resume_from_checkpoint="auto")
    return {**model.params, "mean": mean, "total": np.array(stats["total"])}
