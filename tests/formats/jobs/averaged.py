"""A Trainer that evaluates an average of its weights, on a stream that understates its length."""

import numpy as np

import orchestra
from tests.formats.jobs.parts import arguments, numpy_model, table


class Stream:
    def __len__(self):
        return 12

    def __iter__(self):
        columns = table(16)
        return (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))


def train(*callbacks):
    model = numpy_model()
    average = {"w": np.zeros(2)}

    class Averager(orchestra.TrainerCallback):
        def on_step_end(self, args, state, control, **keywords):
            average["w"] += (model.params["w"] - average["w"]) / 2

    orchestra.Trainer(
        model,
        arguments(num_train_epochs=3, per_device_train_batch_size=4, eval_strategy="epoch"),
        train_dataset=Stream(),
        eval_dataset=list(Stream()),
        callbacks=[Averager(), *callbacks],
        eval_weights=average,
    ).train(resume_from_checkpoint="auto")
    return {**model.params, "average": average["w"]}
