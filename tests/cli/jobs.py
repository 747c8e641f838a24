"""Small real runs. Run as a module, this is a live one that waits for a line at chosen steps."""

import sys

import numpy as np

import orchestra
import orchestra.dataset as ds

ROWS, BATCH, ODD_ROW = 40, 4, 17
EVAL_SCORES = {5: 0.5, 10: 0.7, 15: 0.6, 20: 0.65, 25: 0.8, 30: 0.75}
HOSTILE = "=cmd()\x1b[2J\x07\x9b\u202e\n<script>"


class At(orchestra.TrainerCallback):
    def __init__(self, steps, action):
        self.steps, self.action = steps, action

    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step in self.steps:
            self.action()


def crash(message="out of luck"):
    raise RuntimeError(message)


def trainer_of(folder, *callbacks, data=None, loss=None, **arguments):
    """Three epochs of ten steps, in which one row raises the loss. `batches` has the rows seen."""
    batches = []

    def loss_and_grad(params, batch, rng):
        if len(batch["x"]) == BATCH:  # not an evaluation
            batches.append(batch["x"].tolist())
        value = 1 + 0.1 * rng.random() + 5 * (ODD_ROW in batch["x"])
        return loss(trainer.state.global_step + 1) if loss else value, {"w": np.ones(1)}

    settings = {
        **dict.fromkeys(("logging_steps", "eval_steps"), 5),
        "max_steps": 30,
        "save_steps": 10,
        "eval_strategy": "steps",
        "metric_for_best_model": "score",
        "per_device_train_batch_size": BATCH,
        "disable_tqdm": True,
        **arguments,
    }
    trainer = orchestra.Trainer(
        orchestra.NumpyModel({"w": np.zeros(1)}, loss_and_grad, lambda params, batch: batch["x"]),
        orchestra.TrainingArguments(str(folder), **settings),
        train_dataset=data
        or ds.NumpySlicesDataset({"x": np.arange(ROWS), "labels": np.ones(ROWS)}),
        eval_dataset=[{"x": 0, "labels": 1.0}],
        compute_metrics=lambda _: {"score": EVAL_SCORES.get(trainer.state.global_step, 0.0)},
        callbacks=list(callbacks),
    )
    trainer.remove_callback(orchestra.PrinterCallback)
    trainer.batches = batches
    return trainer


def train(folder, *callbacks, resume="auto", **options):
    trainer = trainer_of(folder, *callbacks, **options)
    trainer.train(resume_from_checkpoint=resume)
    return trainer


def _wait():
    print("waiting", flush=True)
    sys.stdin.readline()


if __name__ == "__main__":
    train(sys.argv[1], At(set(map(int, sys.argv[2:])), _wait))
