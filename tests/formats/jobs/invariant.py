"""A rank-invariant run with draws in its data and its model. Two ranks begin it, in shards."""

import numpy as np
import torch

import orchestra
import orchestra.dataset as ds
from tests.formats.jobs.parts import arguments, table


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        first = torch.nn.Sequential(torch.nn.Linear(2, 3, bias=False), torch.nn.BatchNorm1d(3))
        self.layers = torch.nn.Sequential(first, torch.nn.Linear(3, 1))

    def forward(self, x, labels):
        noise = torch.rand(len(x)) + np.random.rand()
        return {"loss": (self.layers(x)[:, 0] + noise - labels).square().mean()}


def train(*callbacks):
    orchestra.set_seed(3)
    model, threads, rows = Net(), torch.get_num_threads(), ds.NumpySlicesDataset(table(16))
    batches = {"per_device_train_batch_size": 4, "global_train_batch_size": 12}
    trainer = orchestra.Trainer(
        model,
        arguments(rank_invariant=True, fsdp=True, eval_strategy="epoch", optim="sgd", **batches),
        train_dataset=rows.map(lambda x: x + np.float32(np.random.rand()), input_columns=["x"]),
        eval_dataset=rows,
        callbacks=list(callbacks),
    )
    trainer.train(resume_from_checkpoint="auto")
    torch.set_num_threads(threads)
    return {k: getattr(v, "full_tensor", v.clone)() for k, v in model.state_dict().items()}
