"""Jobs for `Model.fit` and `Model.train`, described by plain data.

As a script it trains one, and kills itself: `python -m tests.resume.model_jobs JOB FOLDER STEP`.
"""

import json
import os
import random
import signal
import sys
from pathlib import Path

import numpy as np
from hypothesis import strategies as st

import orchestra
import orchestra.dataset as ds
from orchestra import ExportableState, TrainerCallback, events, hapi
from orchestra.codec.arrays import fingerprint


class Listener(TrainerCallback):
    """Gives *handle* every event from the start of training, since a Model shows no bus."""

    def __init__(self, handle):
        self.handle = handle

    def on_train_begin(self, args, state, control, bus, **kwargs):
        bus.subscribe(orchestra.Event, self.handle)


class Exported(ExportableState):
    exported = ()

    def state(self):
        return {"attributes": {name: getattr(self, name) for name in self.exported}}


class Diary(Exported):
    """Notes each hook, with what it was given and a draw from the global generator."""

    exported = ("entries",)

    def __init__(self):
        self.entries = []

    def note(self, *given):
        self.entries.append(f"{given} {random.random()}")


class FitDiary(Diary, hapi.Callback):
    pass


class RunDiary(Diary, hapi.RunCallback):
    def note_context(self, hook, context):
        given = context.original_args()
        outputs = given.net_outputs
        self.note(hook, given.cur_epoch_num, given.cur_step_num, outputs and float(outputs))


FIT_HOOKS = [name for name in dir(hapi.Callback) if name.startswith("on_") and "test" not in name]
RUN_HOOKS = ["begin", "epoch_begin", "step_begin", "step_end", "epoch_end", "end"]
for _hook in FIT_HOOKS:
    setattr(FitDiary, _hook, lambda self, *given, hook=_hook: self.note(hook, *given))
for _hook in RUN_HOOKS:
    setattr(RunDiary, _hook, lambda self, context, hook=_hook: self.note_context(hook, context))


class Stopper(Exported):
    """Asks for a stop in the *count*-th call of one hook."""

    exported = ("left",)

    def __init__(self, hook, count):
        self.left = count
        setattr(self, hook, self._count)

    def _count(self, *given):
        self.left -= 1
        if self.left == 0:
            self.stop(*given)


class FitStopper(Stopper, hapi.Callback):
    def stop(self, *given):
        self.model.stop_training = True


class RunStopper(Stopper, hapi.RunCallback):
    def stop(self, context):
        context.request_stop()


class MeanOutput(Exported):
    exported = ("total", "rows")
    total, rows = 0.0, 0

    def name(self):
        return "mean_output"

    def reset(self):
        self.total, self.rows = 0.0, 0

    def update(self, outputs, labels):
        self.total, self.rows = self.total + float(outputs.sum()), self.rows + len(labels)

    def accumulate(self):
        return self.total / self.rows


class Turner(hapi.RunCallback):
    """Sets the knobs from the loss."""

    def __init__(self, knobs):
        self.knobs = knobs

    def step_end(self, run_context):
        loss = float(run_context.original_args().net_outputs)
        digits = int(loss * 1e5)
        for knob in self.knobs:
            if digits % 4:
                knob.set(1 + digits % 3 if knob.name == "size" else loss / 10)


class Drift(Exported, ds.DSCallback):
    """Shifts the rows by an amount that depends on every hook so far."""

    exported = ("shift",)
    shift = 0.0

    def ds_epoch_begin(self, context):
        self.shift += 0.01 * context.cur_epoch_num

    def ds_step_begin(self, context):
        self.shift = 0.5 * self.shift + 0.01 * context.cur_step_num + 0.01 * random.random()

    def ds_epoch_end(self, context):
        self.shift -= 0.02

    def apply(self, x):
        return x + np.float32(self.shift)


class Follower(Exported, ds.WaitedDSCallback):
    """Scales the rows by what training last reported."""

    exported = ("scale",)
    scale = 1.0

    def sync_epoch_begin(self, train_run_context, ds_run_context):
        given = train_run_context.original_args()
        self.scale = 1 + 0.1 * np.sin(given.cur_epoch_num + float(given.net_outputs)).item()

    def apply(self, x):
        return x * np.float32(self.scale)


class StepFollower(Follower):
    def sync_step_begin(self, train_run_context, ds_run_context):
        given = train_run_context.original_args()
        angle = given.cur_step_num + given.cur_epoch_num + ds_run_context.cur_step_num
        self.scale = 0.5 * self.scale + 0.5 * np.cos(angle + float(given.net_outputs)).item()


def _row(index):
    return np.float32([np.sin(index), np.cos(3 * index), 1]), np.int64(index % 3)


def _noisy(x):
    return x + np.float32(0.1 * (random.random() + np.random.normal()))


def _shifted(x, *, shift, rng):
    return x + np.float32(shift * rng.normal())


class NoisyRows:
    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        x, label = _row(index)
        return _noisy(x), label


def _pipeline(job):
    """Return it, the training callbacks that it needs, and its other callbacks."""
    names, count, size = ["x", "labels"], job["rows"], job["batch_size"]
    if job["data"] == "stream":
        data = ds.GeneratorDataset(lambda: map(_row, range(count)), names)
    else:
        columns = tuple(map(np.array, zip(*map(_row, range(count)), strict=True)))
        data = ds.NumpySlicesDataset(columns, names)
    knobs, waited, others = [], [], []
    if job["noisy"]:
        data = data.map(_noisy)
    if job["map_knob"]:
        workers, lag = job["map_knob"]
        knobs.append(ds.Knob("shift", 0.1, lag=lag))
        data = data.map(_shifted, num_parallel_workers=workers or None, knobs=knobs[:])
    if job["drift"]:
        others.append(Drift(job["drift"]))
        data = data.map(others[0].apply, callbacks=others[0])
    if job["waits"] == "epoch":
        waited.append(Follower())
    elif job["waits"] == "rows":
        waited.append(StepFollower(size))
    if waited:
        data = data.map(waited[0].apply, callbacks=waited[0])
    if job["buffer"]:
        data = data.shuffle(job["buffer"])
    if job["size_lag"] is not None:
        knobs.append(size := ds.Knob("size", size, lag=job["size_lag"]))
    data = data.batch(size)
    if job["waits"] == "batches":
        waited.append(StepFollower())
        data = data.map(waited[0].apply, callbacks=waited[0])
    return data, [Turner(knobs), *waited], others


def _numpy_model():
    def fields(batch):
        return batch.values() if isinstance(batch, dict) else batch

    def predict(params, batch):
        x, _ = fields(batch)
        return x @ params["w"]

    def loss_and_grad(params, batch, rng):
        x, labels = fields(batch)
        x = x * (rng.random(x.shape) > 0.3)
        error = x @ params["w"] - np.eye(3)[labels]
        return np.mean(error**2), {"w": 2 * x.T @ error / error.size}

    network = orchestra.NumpyModel({"w": np.random.randn(3, 3)}, loss_and_grad, predict)
    return network, orchestra.AdamW(network.params, 0.05), None


def _torch_model(learns_loss):
    import torch
    from torch import nn

    class Tempered(nn.Module):
        def __init__(self):
            super().__init__()
            self.temperature = nn.Parameter(torch.ones(()))

        def forward(self, outputs, labels):
            return nn.functional.cross_entropy(outputs / self.temperature, labels)

    network = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Dropout(0.5), nn.Linear(4, 3))
    loss = Tempered() if learns_loss else nn.CrossEntropyLoss()
    return network, torch.optim.Adam([*network.parameters(), *loss.parameters()], 0.05), loss


def run(job, folder, handle):
    """Build the job from nothing and train it. Return what the journal does not hold."""
    orchestra.set_seed(job["seed"])
    is_numpy = job["backend"] == "numpy"
    network, optimizer, loss = _numpy_model() if is_numpy else _torch_model(job["learns_loss"])
    metrics = [hapi.Accuracy(), MeanOutput()] if job.get("metrics") else []
    model = hapi.Model(network)
    model.prepare(optimizer, loss, metrics)
    if job["data"] == "getitem":
        data, callbacks, others = NoisyRows(job["rows"]), [], []
    else:
        data, callbacks, others = _pipeline(job)
    callbacks += [Listener(handle), RunDiary()]
    if job["stop"]:
        callbacks.append((RunStopper if job["stop"][0] in RUN_HOOKS else FitStopper)(*job["stop"]))
    keywords = {
        "output_dir": folder,
        "resume_from_checkpoint": "auto",
        "seed": job["seed"],
        "save_steps": job["save_steps"],
    }
    if job["call"] == "train":
        model.train(job["epochs"], data, callbacks, job["sink"], **keywords)
    else:
        callbacks.append(FitDiary())
        if job["eval_freq"] and job["patience"] is not None:
            callbacks.append(hapi.EarlyStopping(patience=job["patience"], min_delta=0.02))
        model.fit(
            data,
            NoisyRows(4) if job["eval_freq"] else None,
            job["batch_size"],
            job["epochs"],
            job["eval_freq"] or 1,
            log_freq=2,
            verbose=0,
            drop_last=job["drop_last"],
            callbacks=callbacks,
            **keywords,
        )
    everything = [*callbacks, *others, *metrics]
    return {
        "weights": fingerprint(network.params if is_numpy else dict(network.state_dict())),
        "exported": [each.state() for each in everything if isinstance(each, ExportableState)],
        "stop_training": model.stop_training,
        "checkpoints": sorted(path.name for path in Path(folder).glob("checkpoint-*")),
    }


@st.composite
def jobs(draw, call):
    def one_of(*values):
        return draw(st.sampled_from(values))

    def up_to(most):
        return draw(st.integers(1, most))

    job = {
        "call": call,
        "backend": one_of("numpy", "torch"),
        "learns_loss": one_of(False, False, True),
        "seed": up_to(1000),
        "epochs": one_of(2, 3, 4, 1),
        "save_steps": one_of(1, 2, 3, None),
        "rows": draw(st.integers(3, 9)),
        "batch_size": up_to(3),
        "data": one_of("arrays", "stream", "getitem" if call == "fit" else "arrays"),
        "noisy": one_of(False, True),
        "map_knob": one_of(None, None, (one_of(0, 0, 2), one_of(0, 1, 2))),
        "drift": one_of(0, 0, 1, 2),
        "waits": one_of(None, None, "epoch", "rows", "batches"),
        "buffer": one_of(0, 3),
        "autotune": one_of(False, True),
        "size_lag": one_of(None, None, None, 0, 1, 2),
    }
    if job["waits"] == "rows":  # either would need more rows for a step than the map lets through
        job.update(buffer=0, size_lag=None)
    hooks = RUN_HOOKS[1:-1]
    if call == "train":
        job["sink"] = one_of(False, True)
    else:
        hooks = hooks + FIT_HOOKS
        job.update(
            eval_freq=one_of(1, 2, None),
            patience=one_of(None, 1, 2),
            metrics=one_of(True, False),
            drop_last=one_of(False, True),
        )
    return {**job, "stop": one_of(None, (one_of(*hooks), up_to(5)))}


def main(job, folder, step):
    def die_after_step(event):
        if isinstance(event, events.StepEnded) and event.step == int(step):
            os.kill(os.getpid(), signal.SIGKILL)

    run(json.loads(job), folder, die_after_step)


if __name__ == "__main__":
    main(*sys.argv[1:])
