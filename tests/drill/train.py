"""A user's training script. Its arguments name the faults to plant, and set TrainingArguments."""

import ast
import sys
import time

import numpy as np

import orchestra
import orchestra.dataset as ds

FAULTS = {word for word in sys.argv[1:] if "=" not in word}
SETTINGS = dict(word.split("=") for word in sys.argv[1:] if "=" in word)
private = np.random.default_rng()


class Stopwatch(orchestra.TrainerCallback):
    """Differs in every launch and forgets its count, but affects nothing, so is never to blame."""

    def __init__(self):
        self.started, self.epochs = time.time(), 0

    def on_epoch_end(self, args, state, control, **kwargs):
        self.epochs += 1


class Impatient(orchestra.TrainerCallback):
    def __init__(self):
        self.steps_seen = 0

    def on_step_end(self, args, state, control, **kwargs):
        self.steps_seen += 1
        control.should_training_stop |= self.steps_seen == 20


def augment(x, *, rng):
    if "clock" in FAULTS:
        return x + time.time_ns() % 1_000_003 / 1e7
    return x + (private if "private-in-transform" in FAULTS else rng).normal(0, 0.1, x.shape)


def loss_and_grad(params, batch, rng):
    error = batch["x"] @ params["w"] - batch["labels"]
    noise = (private if "private-in-model" in FAULTS else rng).normal(0, 0.01, 2)
    return np.mean(error**2), {"w": batch["x"].T @ error + noise + np.random.normal(0, 0.01)}


def build(output_dir="runs/real"):
    orchestra.set_seed(0)
    x = np.random.normal(size=(16, 2))
    rows = ds.NumpySlicesDataset({"x": x, "labels": x.sum(1)})
    settings = {
        "max_steps": 24,
        "per_device_train_batch_size": 4,
        "learning_rate": 0.05,
        "logging_steps": 2,
        "save_steps": 4,
        "disable_tqdm": True,
        **{name: ast.literal_eval(value) for name, value in SETTINGS.items()},
    }
    return orchestra.Trainer(
        orchestra.NumpyModel({"w": np.random.normal(size=2)}, loss_and_grad),
        orchestra.TrainingArguments(output_dir, **settings),
        train_dataset=rows.map(augment),
        eval_dataset=rows,
        callbacks=[Stopwatch(), *[Impatient()] * ("counter" in FAULTS)],
    )


if __name__ == "__main__":
    build().train("auto")
