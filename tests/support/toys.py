"""The smallest parts that make a real run, for tests that are about something else."""

from pathlib import Path

import numpy as np

import orchestra
from orchestra import TrainerCallback


class Crash(BaseException):
    """Stands for a kill. Like KeyboardInterrupt, no `except Exception` catches it."""


class CrashAt(TrainerCallback):
    """Crashes in *hook* when `global_step` is *step*."""

    def __init__(self, step, hook="on_step_end"):
        def crash(args, state, control, **kwargs):
            if state.global_step == step:
                raise Crash

        setattr(self, hook, crash)


class Poke(TrainerCallback):
    """Sets a control *flag* in *hook* when `global_step` is *step*."""

    def __init__(self, hook, step, flag):
        def poke(args, state, control, **kwargs):
            if state.global_step == step:
                setattr(control, flag, True)

        setattr(self, hook, poke)


def on(hook, function):
    """Return a callback that calls `function(state, control, **keywords)` in one hook."""

    def call(self, args, state, control, **keywords):
        return function(state, control, **keywords)

    return type(f"On_{hook}", (TrainerCallback,), {hook: call})()


def rows(count):
    return [{"x": np.array([i / count, 1.0]), "labels": 2.0 * i / count} for i in range(count)]


def linear_model():
    """Least squares with a noisy gradient, so that a wrong random stream shows in the weights."""

    def loss_and_grad(params, batch, rng):
        error = batch["x"] @ params["w"] - batch["labels"]
        gradient = 2 * batch["x"].T @ error / len(error) + rng.normal(0, 0.01, 2)
        return np.mean(error**2), {"w": gradient}

    return orchestra.NumpyModel(
        {"w": np.zeros(2)}, loss_and_grad, lambda params, batch: batch["x"] @ params["w"]
    )


def make_trainer(folder="run", *, callbacks=(), trainer=None, **arguments):
    """Return a quiet Trainer of `linear_model` on 10 rows in batches of 2: 5 steps an epoch.

    *arguments* go to `TrainingArguments`, and the dict *trainer* to `Trainer`.
    """
    defaults = {"per_device_train_batch_size": 2, "learning_rate": 0.1, "disable_tqdm": True}
    parts = {"model": linear_model(), "train_dataset": rows(10), "eval_dataset": rows(3)}
    return orchestra.Trainer(
        args=orchestra.TrainingArguments(folder, **{**defaults, **arguments}),
        callbacks=list(callbacks),
        **{**parts, **(trainer or {})},
    )


def scripted_metric(trainer, values):
    """Make the metric `eval_score` of *trainer* be `values[step - 1]`."""
    trainer.compute_metrics = lambda _: {"score": values[trainer.state.global_step - 1]}
    return trainer


def as_if_killed(folder="run"):
    """Forget how the attempts ended, so that a segment may be cut as a kill would cut it."""
    Path(folder, "journal", "endings.json").unlink(missing_ok=True)


def saves(folder="run"):
    """Return the names of a run folder's checkpoints and resume saves, by step."""
    names = [
        p.name for p in Path(folder).iterdir() if p.name.startswith(("checkpoint-", "resume-"))
    ]
    return sorted(names, key=lambda name: (int(name.partition("-")[2]), name))
