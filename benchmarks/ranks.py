"""What a step costs over plain DDP, on two ranks; and what one rank's own part costs among 1,024.

Run it as `python benchmarks/ranks.py`. It starts the ranks itself.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import orchestra
import orchestra.dataset as ds
from orchestra.dataset.internal import Executor, Share
from orchestra.journal import JournalWriter, Opening

ROUNDS, STEPS, BATCH = 11, 200, 32
MANY = 1024


class Net(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(64, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 1)
        )

    def forward(self, x, labels):
        return {"loss": nn.functional.mse_loss(self.layers(x)[:, 0], labels)}


def plain_step(width, data):
    model = nn.parallel.DistributedDataParallel(Net(width))
    optimizer, times = torch.optim.SGD(model.parameters(), lr=1e-3), []
    order = torch.randperm(len(data["x"]))
    for step in range(STEPS):
        times.append(time.perf_counter())
        rows = order[(2 * step + dist.get_rank()) * BATCH :][:BATCH]
        model(**{name: column[rows] for name, column in data.items()})["loss"].backward()
        optimizer.step()
        optimizer.zero_grad()
    return (times[-1] - times[10]) / (STEPS - 11)


def trainer_step(width, data, folder):
    args = orchestra.TrainingArguments(
        folder,
        max_steps=STEPS,
        per_device_train_batch_size=BATCH,
        optim="sgd",
        learning_rate=1e-3,
        max_grad_norm=0,
        lr_scheduler_type="constant",
        save_strategy="no",
        disable_tqdm=True,
    )
    rows = ds.NumpySlicesDataset({name: column.numpy() for name, column in data.items()})
    trainer, times = orchestra.Trainer(Net(width), args, train_dataset=rows), []
    trainer.remove_callback(orchestra.PrinterCallback)
    trainer.bus.subscribe(orchestra.events.StepBegan, lambda _: times.append(time.perf_counter()))
    trainer.train()
    return (times[-1] - times[10]) / (STEPS - 11)


def small_collective():
    began = time.perf_counter()
    for _ in range(STEPS):
        dist.all_reduce(torch.zeros(15, dtype=torch.int64))
    return (time.perf_counter() - began) / STEPS


def on_each_rank(folder):
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    data = {"x": torch.randn(2 * STEPS * BATCH, 64), "labels": torch.randn(2 * STEPS * BATCH)}
    for width in (16, 1024):
        rounds = [
            (
                plain_step(width, data),
                trainer_step(width, data, f"{folder}/{width}-{number}"),
                small_collective(),
            )
            for number in range(ROUNDS)
        ]
        plain, own, collective = (
            statistics.median(each) * 1e6 for each in zip(*rounds, strict=True)
        )
        low, ratio, high = statistics.quantiles([b / a for a, b, _ in rounds])
        least, added, most = statistics.quantiles([(b - a) * 1e6 for a, b, _ in rounds])
        if dist.get_rank() == 0:
            print(
                f"width {width}: DDP {plain:.0f} µs, Trainer {own:.0f} µs, ratio {ratio:.2f} "
                f"({low:.2f} to {high:.2f}), added {added:.0f} µs ({least:.0f} to {most:.0f}); "
                f"a small all-reduce alone {collective:.0f} µs"
            )
    dist.destroy_process_group()


def among_many(folder):
    """Rank 0 walks past the others' batches, and journals them all."""
    bus, steps = orchestra.EventBus(), 50
    journal = JournalWriter(Path(folder), Opening(run="0" * 16, origin="0" * 16))
    bus.subscribe(orchestra.Event, journal.record)
    plan = ds.GeneratorDataset(range(10**9), ["x"]).map(lambda x: x).batch(BATCH)._plan
    executor, began = Executor(plan, 0, bus, share=Share(0, MANY)), time.perf_counter()
    for _ in range(steps):
        executor.next_rows(MANY)
        size = journal.bookmark().spans[-1].size
    milliseconds = (time.perf_counter() - began) / steps * 1e3
    print(f"among {MANY} ranks: {milliseconds:.1f} ms, {size / steps / 1e3:.1f} kB a step")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        on_each_rank(sys.argv[1])
    else:
        with tempfile.TemporaryDirectory() as scratch:
            torchrun = [
                "-m",
                "torch.distributed.run",
                "--nproc-per-node=2",
                "--master-addr=127.0.0.1",
            ]
            loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
            environment = {**os.environ, **loopback, "OMP_NUM_THREADS": "1"}
            subprocess.run(
                [sys.executable, *torchrun, __file__, scratch], env=environment, check=True
            )
            among_many(scratch)
