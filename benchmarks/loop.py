"""What the Trainer adds to each step of a bare torch loop, journal included.

The model is `Linear(1, 1)` under SGD, on batches of 8, with a constant rate, no clipping and 10
callbacks on step begin and end. The variants take turns in one process, and the medians count.
"""

import contextlib
import io
import statistics
import tempfile
import time

import numpy as np
import torch

import orchestra
import orchestra.dataset as ds

STEPS, BATCH, ROUNDS = 3000, 8, 31
X = np.random.default_rng(0).standard_normal((STEPS * BATCH, 1), np.float32)
READY = [{"x": x, "labels": x} for x in torch.from_numpy(X).split(BATCH)]


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(1, 1)

    def forward(self, x, labels):
        return {"loss": torch.nn.functional.mse_loss(self.linear(x), labels)}


class Idle(orchestra.TrainerCallback):
    def on_step_begin(self, args, state, control, **kwargs):
        pass

    def on_step_end(self, args, state, control, **kwargs):
        pass


class ReadyBatchTrainer(orchestra.Trainer):
    def get_train_dataloader(self):
        return READY


def bare_loop(*, zero_grad):
    model = Net()
    optimizer = torch.optim.SGD(parameters := list(model.parameters()), lr=1e-3)
    started = time.perf_counter()
    for batch in READY:
        model(**batch)["loss"].backward()
        optimizer.step()
        if zero_grad:
            optimizer.zero_grad()
        else:
            for parameter in parameters:
                parameter.grad = None
    return time.perf_counter() - started


def trainer_loop(trainer_class, dataset=None):
    model = Net()
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        args = orchestra.TrainingArguments(
            folder,
            max_steps=STEPS,
            per_device_train_batch_size=BATCH,
            lr_scheduler_type="constant",
            max_grad_norm=0,
            save_strategy="no",
            disable_tqdm=True,
        )
        trainer = trainer_class(
            model,
            args,
            train_dataset=dataset,
            callbacks=[type(f"Idle{number}", (Idle,), {}) for number in range(10)],
            optimizers=(torch.optim.SGD(model.parameters(), lr=1e-3), None),
        )
        started = time.perf_counter()
        trainer.train()
        return time.perf_counter() - started


VARIANTS = {
    "bare loop": lambda: bare_loop(zero_grad=True),
    "bare loop with p.grad = None": lambda: bare_loop(zero_grad=False),
    "Trainer, ready batches": lambda: trainer_loop(ReadyBatchTrainer),
    "Trainer, shuffling and batching arrays": lambda: trainer_loop(
        orchestra.Trainer, ds.NumpySlicesDataset({"x": X, "labels": X})
    ),
}


def main():
    torch.set_num_threads(1)
    rounds = [{name: run() / STEPS * 1e6 for name, run in VARIANTS.items()} for _ in range(ROUNDS)]
    print(f"{'':40}{'µs a step':>10}{'added':>8}{'ratio':>8}   quartiles of added")
    for name in VARIANTS:
        total = statistics.median(each[name] for each in rounds)
        ratio = statistics.median(each[name] / each["bare loop"] for each in rounds)
        low, added, high = statistics.quantiles(each[name] - each["bare loop"] for each in rounds)
        print(f"{name:40}{total:10.0f}{added:8.0f}{ratio:8.2f}   {low:.0f} to {high:.0f}")


if __name__ == "__main__":
    main()
