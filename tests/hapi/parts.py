"""Small models, data and recording callbacks for the tests of `Model`."""

import copy

import numpy as np
import torch
from torch import nn

import orchestra
import orchestra.dataset as ds
from orchestra import hapi
from tests.support.toys import Crash

RUN_HOOKS = ["begin", "epoch_begin", "step_begin", "step_end", "epoch_end", "end"]


class Scale(nn.Module):
    """Multiplies by one weight, and notes the mode of each call."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(1))
        self.calls = []
        orchestra.mark_as_cache(self, "calls")

    def forward(self, x):
        self.calls.append((self.training, torch.is_grad_enabled()))
        return x * self.weight


def rows(count):
    """Row i is (i, 2i)."""
    return [(np.float32([index]), np.float32([2 * index])) for index in range(count)]


def pipeline(count):
    x = np.arange(count, dtype=np.float32)[:, None]
    return ds.NumpySlicesDataset((x, 2 * x), ["x", "y"], shuffle=False)


def mean_label(outputs, labels):
    """A loss that tells which rows a batch had, and moves no weight."""
    return labels.mean() + 0 * outputs.sum()


def prepared(network=None, loss=mean_label, metrics=None, lr=0.01):
    model = hapi.Model(Scale() if network is None else network)
    model.prepare(torch.optim.SGD(model.network.parameters(), lr), loss, metrics)
    return model


def numpy_line(metrics=None):
    def predict(params, batch):
        return batch[0] * params["w"]

    def loss_and_grad(params, batch, rng):
        error = predict(params, batch) - batch[1]
        return np.mean(error**2), {"w": 2 * np.mean(error * batch[0], axis=0)}

    model = hapi.Model(orchestra.NumpyModel({"w": np.ones(1)}, loss_and_grad, predict))
    model.prepare(orchestra.SGD(model.network.params, 0.02, momentum=0.5), metrics=metrics)
    return model


class Seen:
    """A metric that counts the rows of a pass, and keeps what it was last given."""

    def name(self):
        return "seen"

    def reset(self):
        self.rows = 0

    def update(self, *given):
        self.given = given
        self.rows += len(given[-1])

    def accumulate(self):
        return self.rows


class Recorder(hapi.Callback):
    """Keeps `(hook, *arguments)` of each call."""

    def __init__(self):
        self.calls = []
        orchestra.mark_as_cache(self, "calls")

    def record(self, hook, *given):
        self.calls.append((hook, *copy.deepcopy(given)))

    def hooks(self):
        return [call[0] for call in self.calls]

    def logs(self, hook):
        return [call[-1] for call in self.calls if call[0] == hook]

    def losses(self, hook="train_batch_end"):
        return [logs["loss"][0] for logs in self.logs(hook)]


class RunRecorder(hapi.RunCallback):
    """Keeps `(hook, cur_epoch_num, cur_step_num)` of each call."""

    def __init__(self):
        self.calls = []
        orchestra.mark_as_cache(self, "calls")

    def record(self, hook, context):
        given = context.original_args()
        self.calls.append((hook, given.cur_epoch_num, given.cur_step_num))


for _name in [name for name in dir(hapi.Callback) if name.startswith("on_")]:
    setattr(Recorder, _name, lambda self, *given, hook=_name[3:]: self.record(hook, *given))
for _name in RUN_HOOKS:
    setattr(RunRecorder, _name, lambda self, context, hook=_name: self.record(hook, context))


def on(hook, action):
    """Return a callback whose one *hook* calls *action* with the hook's arguments."""
    callback = hapi.RunCallback() if hook in RUN_HOOKS else hapi.Callback()
    setattr(callback, hook, action)
    return callback


def crash_before(step):
    def action(context):
        if context.original_args().cur_step_num == step:
            raise Crash

    return on("step_begin", action)
