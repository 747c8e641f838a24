"""A curriculum: the noise on the digits rises whenever the training loss is low.

Two workers add the noise, two batches ahead of the model. Kill it whenever you like, and run it
again: the noise takes the same values at the same batches, and the weights come out the same.
"""

import sys

from sklearn.datasets import load_digits
from torch import nn

import orchestra
import orchestra.dataset as ds


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Dropout(0.1), nn.Linear(128, 10))

    def forward(self, x, labels):
        logits = self.mlp(x)
        return {"loss": nn.functional.cross_entropy(logits, labels), "logits": logits}


class Curriculum(orchestra.TrainerCallback):
    """It needs no state of its own, since the knob is checkpointed with the pipeline."""

    def __init__(self, knob):
        self.knob = knob

    def on_log(self, args, state, control, logs, **kwargs):
        if "loss" in logs:
            change = 0.02 if logs["loss"] < 0.4 else -0.02
            self.knob.set(round(max(0.0, self.knob.value + change), 2))


def add_noise(x, *, noise, rng):
    return x + noise * rng.standard_normal(x.shape, dtype="float32")


def main(folder="runs/curriculum"):
    orchestra.set_seed(0)
    x, y = load_digits(return_X_y=True)
    x = (x / 16).astype("float32")
    noise = ds.Knob("noise", 0.0, lag=2)
    digits = ds.NumpySlicesDataset({"x": x[300:], "labels": y[300:]})
    trainer = orchestra.Trainer(
        Net(),
        orchestra.TrainingArguments(
            folder,
            max_steps=600,
            per_device_train_batch_size=32,
            learning_rate=5e-3,
            logging_steps=20,
            save_steps=50,
            save_total_limit=2,
            disable_tqdm=True,
        ),
        train_dataset=digits.map(add_noise, num_parallel_workers=2, knobs=[noise]),
        eval_dataset=ds.NumpySlicesDataset({"x": x[:300], "labels": y[:300]}),
        compute_metrics=lambda p: {"accuracy": (p.predictions.argmax(1) == p.label_ids).mean()},
        callbacks=[Curriculum(noise)],
    )
    trainer.train(resume_from_checkpoint="auto")
    trainer.evaluate()
    changes = orchestra.Run(folder).events("data.knob_set")
    print("noise:", *(change.value for change in changes))


if __name__ == "__main__":
    main(*sys.argv[1:])
