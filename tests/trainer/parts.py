"""Callbacks and small functions that the Trainer's tests share."""

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

from orchestra import (
    TRAINER_STATE_NAME,
    ExportableState,
    NumpyModel,
    TrainerCallback,
    mark_as_cache,
)
from tests.support.toys import Crash, CrashAt, make_trainer, on, saves, scripted_metric

HOOKS = (
    "on_init_end",
    "on_train_begin",
    "on_epoch_begin",
    "on_step_begin",
    "on_substep_end",
    "on_pre_optimizer_step",
    "on_optimizer_step",
    "on_step_end",
    "on_epoch_end",
    "on_log",
    "on_prediction_step",
    "on_evaluate",
    "on_predict",
    "on_save",
    "on_train_end",
)
FLAGS = (
    "should_log",
    "should_evaluate",
    "should_save",
    "should_epoch_stop",
    "should_training_stop",
)


class Call(NamedTuple):
    hook: str
    step: int
    epoch: float
    flags: set
    keywords: dict


class Recorder(TrainerCallback):
    """Notes every hook call, with the state and the flags as they were then."""

    def __init__(self):
        self.calls = []

    def of(self, hook):
        return [call for call in self.calls if call.hook == hook]

    def steps(self, hook):
        return [call.step for call in self.of(hook)]

    def hooks(self):
        return [call.hook for call in self.calls]


def _recording(hook):
    def record(self, args, state, control, **keywords):
        flags = {flag for flag in FLAGS if getattr(control, flag)}
        self.calls.append(Call(hook, state.global_step, state.epoch, flags, keywords))

    return record


for _hook in HOOKS:
    setattr(Recorder, _hook, _recording(_hook))


class Plain(TrainerCallback):
    """Counts steps, and exports nothing."""

    count = 0

    def on_step_end(self, args, state, control, **kwargs):
        self.count += 1


class Counter(TrainerCallback, ExportableState):
    """Adds *stride* at each step."""

    def __init__(self, stride=1):
        self.stride = stride
        self.count = 0

    def on_step_end(self, args, state, control, **kwargs):
        self.count += self.stride

    def state(self):
        return {"args": {"stride": self.stride}, "attributes": {"count": self.count}}


class Exporting(TrainerCallback, ExportableState):
    """Exports exactly what it is given."""

    def __init__(self, exported=None):
        self.exported = exported or {}

    def state(self):
        return self.exported


def setting(flag, hook, step=None):
    """Return a callback that sets *flag* in *hook*: always, or when `global_step` is *step*."""

    def set_flag(state, control, **_):
        if step in (None, state.global_step):
            setattr(control, flag, True)

    return on(hook, set_flag)


def recorded(*, callbacks=(), resume=None, **arguments):
    """Train a toy, and return a recorder that came after its *callbacks*."""
    recorder = Recorder()
    make_trainer(callbacks=[*callbacks, recorder], **arguments).train(resume)
    return recorder


def crashed(step, hook="on_step_begin", *, callbacks=(), **arguments):
    """Train a toy until it crashes; by default, once all that belongs to *step* is done."""
    trainer = make_trainer(callbacks=[*callbacks, CrashAt(step, hook)], **arguments)
    with pytest.raises(Crash):
        trainer.train()
    return trainer


def scored(values, **arguments):
    """Return a trainer that evaluates and saves at each step, and scores `values[step - 1]`."""
    defaults = {
        "max_steps": len(values),
        "eval_strategy": "steps",
        "eval_steps": 1,
        "save_steps": 1,
        "metric_for_best_model": "score",
    }
    return scripted_metric(make_trainer(**{**defaults, **arguments}), values)


def numbered(count):
    return [{"labels": float(index)} for index in range(count)]


def spy_model(batches):
    """A model whose loss is the mean label. It appends each batch's labels to *batches*."""

    def loss_and_grad(params, batch, rng):
        batches.append(np.asarray(batch["labels"]).tolist())
        return np.mean(batch["labels"]), {"w": np.ones(1)}

    mark_as_cache(loss_and_grad, "batches")
    return NumpyModel({"w": np.zeros(1)}, loss_and_grad, lambda _, batch: 10 * batch["labels"])


def weights(trainer):
    return trainer.model.params["w"].tolist()


def logged(trainer, key):
    """Return the values of *key* in the log history, by step."""
    return {log["step"]: log[key] for log in trainer.state.log_history if key in log}


def untimed(logs):
    timings = ("_runtime", "_per_second")
    return [{k: v for k, v in log.items() if not k.endswith(timings)} for log in logs]


def checkpoints(folder="run"):
    return [int(name.partition("-")[2]) for name in saves(folder) if name.startswith("checkpoint")]


def saved_state(step, folder="run"):
    return json.loads(Path(folder, f"checkpoint-{step}", TRAINER_STATE_NAME).read_text())


def class_names(trainer):
    return [type(callback).__name__ for callback in trainer.callback_handler.callbacks]
