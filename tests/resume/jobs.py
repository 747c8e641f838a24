"""Jobs described by plain data, full of things that an inexact resume gets wrong.

As a script it trains one, and can kill itself: `python -m tests.resume.jobs JOB FOLDER KILL_AT`.
"""

import collections
import functools
import json
import os
import random
import signal
import sys

import numpy as np
from hypothesis import strategies as st

import orchestra
import orchestra.dataset as ds
from orchestra import EarlyStoppingCallback, ExportableState, TrainerCallback
from orchestra.codec.arrays import fingerprint
from orchestra.events.internal import comparable
from orchestra.testing.strategies import training_arguments
from tests.support.toys import Poke


@orchestra.event("tests.rate_halved")
class RateHalved:
    epoch: float
    draw: float


class Counter(TrainerCallback, ExportableState):
    """Counts hooks, the repeated ones included, in types that JSON alone would lose."""

    def __init__(self, weight=1):
        self.weight = weight
        self.counts = collections.Counter()
        self.recent = collections.deque(maxlen=3)

    def count(self, args, state, control, **kwargs):
        self.counts[state.global_step % 3] += self.weight
        self.recent.append((state.global_step, random.random()))

    on_train_begin = on_epoch_begin = on_substep_end = on_step_end = count
    on_evaluate = on_save = on_epoch_end = on_train_end = count

    def state(self):
        attributes = {"counts": self.counts, "recent": self.recent}
        return {"args": {"weight": self.weight}, "attributes": attributes}


class Meddler(TrainerCallback):
    """Writes to everything that a Transformers callback may write to."""

    def on_epoch_begin(self, args, state, control, lr_scheduler, bus, **kwargs):
        lr_scheduler.base_lrs = [rate / 2 for rate in lr_scheduler.base_lrs]
        state.total_flos += 1
        bus.publish(RateHalved(state.epoch, np.random.rand()))

    def on_step_end(self, args, state, control, **kwargs):
        state.trial_params = state.trial_params or {"steps": []}
        state.trial_params["steps"].append(state.global_step)
        control.should_log |= state.global_step % 4 == 1

    def on_log(self, args, state, control, logs, **kwargs):
        logs["seen"] = True
        state.log_history[-1]["entry"] = len(state.log_history)

    def on_save(self, args, state, control, **kwargs):
        state.log_history.append({"saved": state.global_step})


class Averager(TrainerCallback, ExportableState):
    """Has an array that is too large for the journal, and makes it only when training begins."""

    def on_train_begin(self, args, state, control, **kwargs):
        self.average = np.zeros(1000)

    def on_step_end(self, args, state, control, **kwargs):
        self.average = 0.9 * self.average + np.random.rand(1000)

    def state(self):
        return {"attributes": {"average": self.average}}


class Steering(TrainerCallback):
    """Sets knobs from the losses, also in the hooks that a resume repeats."""

    def __init__(self, lag):
        self.noise = ds.Knob("noise", 0.1, lag)
        self.size = ds.Knob("size", 2, lag)
        self.share = ds.Knob("share", 1.0, lag // 2)

    def on_train_begin(self, args, state, control, bus, **kwargs):
        self.share.set(self.share.value * 2)
        bus.subscribe(orchestra.events.StepEnded, self.follow)

    def on_epoch_begin(self, args, state, control, **kwargs):
        self.size.set(self.size.value % 3 + 1)

    def on_save(self, args, state, control, **kwargs):
        self.share.set(self.share.value / 2)

    def follow(self, event):
        self.noise.set(np.float32(event.loss % 0.3))


class Drifting(ds.DSCallback, ExportableState):
    """Shifts the rows by an amount that every one of its hooks changes."""

    def __init__(self):
        super().__init__(step_size=2)
        self.shift = 0.0

    def drift(self, context):
        self.shift = 0.9 * self.shift + 0.01 * sum(context) + 0.1 * random.random()

    ds_begin = ds_epoch_begin = ds_step_begin = ds_step_end = ds_epoch_end = drift

    def __call__(self, x):
        return x + np.float32(self.shift)

    def state(self):
        return {"attributes": {"shift": self.shift}}


class Waiting(ds.WaitedDSCallback, ExportableState):
    """Scales the rows by what training has last told it."""

    scale = 1.0

    def sync_step_begin(self, train_context, context):
        told = train_context.original_args()
        self.scale = 1 + (told.net_outputs + told.cur_step_num + told.cur_epoch_num) % 0.5

    sync_epoch_begin = sync_step_begin

    def __call__(self, x):
        return x * np.float32(self.scale)

    def state(self):
        return {"attributes": {"scale": self.scale}}


def _row(index):
    return np.float32([np.sin(index), np.cos(3 * index), 1]), np.float32(index % 3)


def _noise():
    return np.float32(0.1 * (random.random() + np.random.normal()))


def _noise_from_torch_too():
    import torch

    return _noise() + np.float32(0.1 * torch.rand(()).item())


class NoisyRows:
    def __init__(self, count, noise):
        self.count, self.noise = count, noise

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        x, label = _row(index)
        return {"x": x + self.noise(), "labels": label}


class StatefulStream:
    def __init__(self, count):
        self.count, self.next = count, 0

    def __iter__(self):
        while self.next < self.count:
            self.next += 1
            yield _row(self.next)
        self.next = 0

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


def _jitter(x, *, rng):
    return x + rng.normal(0, 0.1, x.shape).astype(np.float32)


def _unless_bad(x):
    if x[0] == _row(5)[0][0]:
        raise ValueError("a bad row")
    return x


def _noisy_collator(rows):
    batch = {name: np.stack([row[name] for row in rows]) for name in rows[0]}
    return {**batch, "x": batch["x"] + _noise()}


def _scaled_jitter(x, *, noise, rng):
    return x + noise * rng.normal(0, 1, x.shape).astype(np.float32)


def _train_data(job, noise):
    """Return the data, the callbacks that steer it, and those of its own."""
    kind, count = job["data"], job["rows"]
    batch_size = job["args"]["per_device_train_batch_size"]
    names = ["x", "labels"]
    arrays = ds.NumpySlicesDataset(
        tuple(map(np.array, zip(*map(_row, range(count)), strict=True))), names
    )
    stream = ds.GeneratorDataset(lambda: map(_row, range(count)), names)
    steering, drifting = Steering(job.get("lag", 0)), Drifting()
    waiting = Waiting(batch_size * job["args"].get("gradient_accumulation_steps", 1))
    steered = arrays.map(_scaled_jitter, num_parallel_workers=2, knobs=steering.noise)
    data = {
        "list": [dict(zip(names, _row(index), strict=True)) for index in range(count)],
        "getitem": NoisyRows(count, noise),
        "pipeline": arrays.map(_jitter).map(lambda x: x + noise()),
        "batched": arrays.repeat(2).shuffle(3).batch(batch_size).map(_jitter),
        "stream": stream.map(lambda x: x + noise()).shuffle(4),
        "stateful stream": ds.GeneratorDataset(StatefulStream(count), names).shuffle(3),
        "workers": arrays.map(_unless_bad, on_error="skip")
        .map(lambda x: x + noise(), num_parallel_workers=2)
        .shuffle(3),
        "endless": arrays.map(_jitter).repeat(),
        "knob": steered,
        "knob, shuffled": steered.shuffle(4).map(lambda x: x + noise(), None, None, "auto"),
        "knobs of a stream": stream.mix(steered, [steering.share, 1]).batch(steering.size),
        "callback": arrays.map(drifting, callbacks=drifting).shuffle(3).repeat(2),
        "waited": arrays.map(waiting, callbacks=waiting).map(_jitter, num_parallel_workers=2),
    }[kind]
    return data, [steering] * ("knob" in kind) + [waiting] * (kind == "waited"), [drifting]


def _numpy_model(dropout):
    def forward(params, x, mask):
        hidden = np.tanh(x @ params["w1"]) * mask
        return hidden, hidden @ params["w2"]

    def loss_and_grad(params, batch, rng):
        x = batch["x"]
        mask = rng.random((len(x), 4)) >= dropout
        hidden, outputs = forward(params, x, mask)
        error = 2 * (outputs - batch["labels"]) / len(x)
        d_hidden = np.outer(error, params["w2"]) * mask * (1 - hidden**2)
        grads = {"w1": x.T @ d_hidden, "w2": hidden.T @ error}
        return np.mean((outputs - batch["labels"]) ** 2), grads

    params = {"w1": np.random.randn(3, 4), "w2": np.random.randn(4)}
    return orchestra.NumpyModel(params, loss_and_grad, lambda p, b: forward(p, b["x"], 1)[1])


def _torch_model(dropout, device):
    import torch
    from torch import nn

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(
                nn.Linear(3, 4), nn.Tanh(), nn.Dropout(dropout), nn.Linear(4, 1)
            )
            self.register_buffer("mean", torch.zeros(3))

        def forward(self, x, labels):
            if self.training:
                self.mean.lerp_(x.mean(0), 0.1)
            outputs = self.layers(x - self.mean)[:, 0]
            return {"loss": nn.functional.mse_loss(outputs, labels), "logits": outputs}

    return Net().to(device)


@functools.cache  # the same functions are compiled only once
def _jax_functions(dropout):
    import jax

    def forward(params, x, mask):
        hidden = jax.numpy.tanh(x @ params["layers"][0]) * mask
        return hidden @ params["layers"][1] + params["bias"]

    def loss_fn(params, batch, key):
        mask = jax.random.uniform(key, (len(batch["x"]), 4)) >= dropout
        return ((forward(params, batch["x"], mask) - batch["labels"]) ** 2).mean()

    return loss_fn, lambda params, batch: forward(params, batch["x"], 1)


def _jax_model(dropout):
    import jax.numpy as jnp

    layers = [np.random.randn(3, 4), np.random.randn(4).astype(jnp.bfloat16)]
    return orchestra.JaxModel({"layers": layers, "bias": 0.0, "id": 7}, *_jax_functions(dropout))


@functools.cache
def _optax_optimizer(name):
    import optax

    if name == "injected":
        return optax.inject_hyperparams(optax.adam)(optax.linear_schedule(0.05, 0.01, 10))
    return optax.chain(optax.add_noise(0.01, 0.5, key=0), optax.sgd(0.05, momentum=0.9))


def _model(job):
    if job["backend"] == "torch":
        return _torch_model(job["dropout"], job.get("device", "cpu"))
    return (_jax_model if job["backend"] == "jax" else _numpy_model)(job["dropout"])


_CALLBACKS = {
    "counter": Counter,
    "counter 2": lambda: Counter(2),
    "meddler": Meddler,
    "averager": Averager,
}


def build(job, folder):
    """Build the job from nothing, as a new process would."""
    if job["backend"] == "jax":
        import jax  # noqa: F401  (before seeding, since its import draws from np.random)
    orchestra.set_seed(job["args"].get("seed", 42))
    noise = _noise_from_torch_too if job["backend"] == "torch" else _noise
    data, callbacks, dataset_callbacks = _train_data(job, noise)
    callbacks += [_CALLBACKS[name]() for name in job["callbacks"]]
    if job.get("poke"):
        callbacks.append(Poke(*job["poke"]))
    if job.get("patience"):
        callbacks.append(EarlyStoppingCallback(job["patience"], 0.01))
    trainer = orchestra.Trainer(
        _model(job),
        orchestra.TrainingArguments(folder, learning_rate=0.05, disable_tqdm=True, **job["args"]),
        _noisy_collator if job.get("collator") else None,
        data,
        NoisyRows(5, noise),
        compute_metrics=lambda p: {"error": np.abs(p.predictions - p.label_ids).mean()},
        callbacks=callbacks,
        optimizers=(_optax_optimizer(job["optax"]) if job.get("optax") else None, None),
    )
    trainer.remove_callback(orchestra.PrinterCallback)
    trainer.dataset_callbacks = dataset_callbacks
    return trainer


def outcome(trainer):
    """Return all that the promise covers and that the journal does not hold."""
    model = trainer.model
    exportable = [c for c in trainer.callback_handler.callbacks if isinstance(c, ExportableState)]
    exportable += trainer.dataset_callbacks
    state = {**vars(trainer.state)}
    state["best_model_checkpoint"] = os.path.basename(state["best_model_checkpoint"] or "")
    return {
        "weights": fingerprint(getattr(model, "params", None) or dict(model.state_dict())),
        "callbacks": [repr(callback.state()) for callback in exportable],
        "arrays": [fingerprint(callback.state()) for callback in exportable],
        "state": comparable(state),
        "checkpoints": sorted(
            name for name in os.listdir(trainer.args.output_dir) if name.startswith("checkpoint-")
        ),
    }


@st.composite
def jobs(draw, backend):
    def one_of(*values):
        return draw(st.sampled_from(values))

    data = one_of(
        *("list", "getitem", "pipeline", "batched", "stream", "stateful stream", "workers"),
        *("endless", "knob", "knob, shuffled", "knobs of a stream", "callback", "waited"),
    )
    has_length = "stream" not in data and data != "endless"
    args = draw(training_arguments(**{} if has_length else {"max_steps": st.integers(2, 14)}))
    rows = draw(st.integers(3, 14))
    if data == "waited" and args["dataloader_drop_last"]:
        # A wait at a dropped row would take the next epoch's signal.
        rows -= rows % args["per_device_train_batch_size"]
    patience = None
    if "metric_for_best_model" in args:
        args["metric_for_best_model"] = one_of("loss", "error")
        patience = one_of(2, 3, None)
    pokes = st.tuples(
        st.sampled_from(
            ["on_step_end", "on_substep_end", "on_epoch_end", "on_save", "on_evaluate"]
        ),
        st.integers(1, 6),
        st.sampled_from(
            ["should_epoch_stop", "should_training_stop", "should_save", "should_evaluate"]
        ),
    )
    return {
        "backend": backend,
        "data": data,
        "rows": rows,
        "lag": one_of(0, 1, 3),
        "autotune": one_of(False, True),
        "collator": one_of(False, True),
        "dropout": one_of(0.5, 0),
        "args": args,
        "callbacks": draw(st.lists(st.sampled_from(list(_CALLBACKS)), unique=True)),
        "poke": draw(st.none() | pokes),
        "patience": patience,
        "optax": one_of(None, "injected", "noisy") if backend == "jax" else None,
    }


def at_event(trainer, number, action):
    """Call *action* when the trainer's bus delivers its event of this *number*, from 0."""
    numbers = iter(range(sys.maxsize))
    trainer.bus.subscribe(orchestra.Event, lambda _: next(numbers) == number and action())


def main(job, folder, kill_at):
    """Train, and die at the event or the fsync that *kill_at* names, as in `fsync 7`."""
    what, _, number = kill_at.partition(" ")
    trainer = build(json.loads(job), folder)

    def die():
        os.kill(os.getpid(), signal.SIGKILL)

    if what == "event":
        at_event(trainer, int(number), die)
    elif what == "fsync":
        calls, fsync = iter(range(sys.maxsize)), os.fsync
        os.fsync = lambda descriptor: die() if next(calls) == int(number) else fsync(descriptor)
    trainer.train(resume_from_checkpoint="auto")


if __name__ == "__main__":
    main(*sys.argv[1:])
