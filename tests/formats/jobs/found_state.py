"""A Trainer whose model, loss and data keep state that no list names."""

import collections
import random

import numpy as np
import torch

import orchestra
from tests.formats.jobs.parts import arguments


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution = torch.nn.Conv2d(2, 2, 2).to(memory_format=torch.channels_last)
        self.scale, self.seen, self.counts = 1.0, set(), collections.defaultdict(int)

    def forward(self, x):
        self.scale = 0.5 * self.scale + x.abs().mean()
        self.seen.add(len(self.seen))
        self.counts[len(x)] += 1
        return self.convolution(x).flatten(1) * self.counts[len(x)] / (self.scale + len(self.seen))


class Loss(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.centre = torch.nn.Parameter(torch.ones(2))

    def forward(self, outputs, labels, **_):
        return (outputs - self.centre * labels[:, None]).square().mean()


class Rows:
    def __init__(self):
        self.rng, self.other = np.random.default_rng(0), random.Random(1)

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return {"x": self.rng.random((2, 2, 2), np.float32), "labels": self.other.random()}


def train(*callbacks):
    orchestra.set_seed(0)
    model, loss = Net(), Loss()
    optimizer = torch.optim.SGD([*model.parameters(), loss.centre], lr=0.05, momentum=0.9)
    orchestra.Trainer(
        model,
        arguments(max_steps=8, per_device_train_batch_size=4, save_steps=5, save_total_limit=1),
        train_dataset=Rows(),
        compute_loss_func=loss,
        optimizers=(optimizer, None),
        callbacks=callbacks,
    ).train(resume_from_checkpoint="auto")
    return {**model.state_dict(), "centre": loss.centre.detach()}
