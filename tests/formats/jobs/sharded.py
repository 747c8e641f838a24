"""FSDP, with tensors that two ranks cannot share evenly. One process takes the same steps."""

import os

import torch

import orchestra
import orchestra.dataset as ds
from tests.formats.jobs.parts import arguments, table


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.Linear(3, 1))

    def forward(self, x, labels):
        return {"loss": (self.layers(x)[:, 0] - labels).square().mean()}


def jitter(x, *, rng):
    return x + rng.random()


def train(*callbacks):
    orchestra.set_seed(3)
    model, ranks = Net(), int(os.environ.get("WORLD_SIZE", "1"))
    batches = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2 // ranks}
    trainer = orchestra.Trainer(
        model,
        arguments(num_train_epochs=2, fsdp=True, **batches),
        train_dataset=ds.NumpySlicesDataset(table(12)).map(jitter),
        callbacks=list(callbacks),
    )
    trainer.train(resume_from_checkpoint="auto")
    return {k: v.full_tensor() if ranks > 1 else v for k, v in model.state_dict().items()}
