"""Runs to report on, and the data of their page."""

import json
import re
from contextlib import suppress
from pathlib import Path

import numpy as np

import orchestra
import orchestra.dataset as ds
from tests.cli.commands import cli
from tests.support.toys import Crash, CrashAt, make_trainer, on


def data_of(page):
    return json.loads(re.search(r'id="data">(.*?)</script>', Path(page).read_text())[1])["runs"]


def reported(folder="run"):
    cli("report", folder)
    [run] = data_of("report.html")
    return run


def marks(run, kind):
    return [mark["step"] for mark in run["marks"] if mark["kind"] == kind]


def curve(run, name):
    [found] = [each for each in run["curves"] if each["name"] == name]
    return dict(zip(found["x"], found["y"], strict=True))


def scripted(folder, losses, *, data=None, callbacks=(), **arguments):
    """Return a Trainer whose steps have these *losses*."""

    def loss_and_grad(params, batch, rng):
        return losses[min(trainer.state.global_step, len(losses) - 1)], {}

    parts = {
        "model": orchestra.NumpyModel({}, loss_and_grad),
        "train_dataset": data or ds.NumpySlicesDataset({"x": np.arange(50.0)}),
    }
    trainer = make_trainer(
        folder, max_steps=len(losses), callbacks=callbacks, trainer=parts, **arguments
    )
    return trainer


def eventful(folder, **arguments):
    """Train 40 steps with a knob set after step 12, a crash at 27 and a spike at 33."""
    losses = [9.0 if step == 33 else 1 + 1 / step for step in range(1, 41)]
    arguments = {"save_steps": 10, "eval_strategy": "steps", "eval_steps": 10, **arguments}
    knob = ds.Knob("noise", 0.0, lag=0)
    data = ds.NumpySlicesDataset({"x": np.arange(50.0)}).map(_shifted, knobs=[knob])
    turn = on(
        "on_step_end", lambda state, _, **__: knob.set(0.5) if state.global_step == 12 else None
    )
    with suppress(Crash):
        scripted(folder, losses, data=data, callbacks=[turn, CrashAt(27)], **arguments).train()
    scripted(folder, losses, data=data, callbacks=[turn], **arguments).train("auto")


def _shifted(x, *, noise):
    return x + noise
