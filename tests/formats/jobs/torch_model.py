"""A torch model with buffers, extra state and draws, on a shard of a split, with accumulation."""

import torch

import orchestra
import orchestra.dataset as ds
from tests.formats.jobs.parts import arguments, table


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear, self.calls = torch.nn.BatchNorm1d(2), torch.nn.Linear(2, 1), 0

    def forward(self, x, labels):
        self.calls += 1
        # Not Dropout, whose masks depend on the make of the CPU.
        kept = self.norm(x) * (torch.rand(x.shape) > 0.2)
        return {"loss": (self.linear(kept)[:, 0] - labels + self.calls / 10).square().mean()}

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


def jitter(x):
    return x + torch.rand(2).numpy()


def train(*callbacks):
    orchestra.set_seed(1)
    model = Net()
    rows, _ = ds.NumpySlicesDataset(table(60)).split([48, 12])
    trainer = orchestra.Trainer(
        model,
        arguments(num_train_epochs=2, per_device_train_batch_size=3, gradient_accumulation_steps=2),
        train_dataset=rows.shard(2, 1).map(jitter),
        callbacks=list(callbacks),
    )
    trainer.train(resume_from_checkpoint="auto")
    return {**dict(model.named_parameters()), **dict(model.named_buffers())}
