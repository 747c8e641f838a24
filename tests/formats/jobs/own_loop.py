"""A loop of its own, with a DataLoader, generators, a bulk buffer and steps without a loss."""

import random
from collections import deque, namedtuple

import numpy as np
import torch

import orchestra

Transition = namedtuple("Transition", "state action note")


class Jittered:
    def __init__(self):
        self.rng = np.random.default_rng(3)

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return torch.rand(2) + index / 12 + self.rng.random()


def train(*callbacks):
    orchestra.set_seed(1)
    model, buffer = torch.nn.Linear(2, 1), deque(maxlen=40)
    optimizer = torch.optim.SGD(model.parameters(), 0.02, momentum=0.5)
    python, numpy = random.Random(1), np.random.default_rng(2)
    own = torch.Generator().manual_seed(3)
    loader = torch.utils.data.DataLoader(Jittered(), 3, shuffle=True)
    parts = {"model": model, "optimizer": optimizer, "buffer": buffer, "rngs": [python, numpy, own]}
    arguments = {"save_steps": 6, "save_total_limit": 1, "logging_steps": 4, "disable_tqdm": True}
    with orchestra.LiveRun("run", parts, callbacks=callbacks, **arguments) as run:
        for _ in run.epochs(3):
            scale = numpy.random()
            for batch in run.batches(loader):
                for row in batch.repeat(3, 1):
                    note = "rare" if python.random() < 0.2 else None
                    buffer.append(Transition(row.numpy(), int(3 * numpy.random()), note))
                if run.state.global_step % 3 == 0:
                    continue
                old = buffer[int(len(buffer) * torch.rand(1, generator=own))]
                goal = scale * old.action + bool(old.note)
                loss = (model(batch + torch.from_numpy(old.state)) - goal).square().mean()
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                run.log(loss=loss)
            run.log_evaluation(loss=model.weight.abs().sum())
    return {**model.state_dict(), "states": np.stack([each.state for each in buffer])}
