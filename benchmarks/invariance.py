"""What `rank_invariant` costs beside plain DDP, on two ranks over gloo: time, bytes and memory.

Run it as `python benchmarks/invariance.py`. For the time, the two take turns step by step in the
same ranks. For the bytes and the memory, each has fresh ranks of its own.
"""

import multiprocessing
import os
import resource
import socket
import statistics
import sys
import tempfile
import time
from contextlib import nullcontext
from functools import partial
from itertools import pairwise

import psutil
import torch
import torch._dynamo  # an optimiser would import it in each rank
import torch.distributed as dist
from torch import nn

import orchestra
import orchestra.dataset as ds
from orchestra import Trainer

RANKS, WORDS, LENGTH, WARM_UP = 2, 1000, 64, 2
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
# The width, the rows in a batch, the accumulation, and the steps that are timed.
JOBS = [(256, 6, 1, 40), (256, 6, 4, 12), (768, 2, 1, 12)]


class Gpt(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.words, self.head = nn.Embedding(WORDS, width), nn.Linear(width, WORDS)
        layer = partial(nn.TransformerEncoderLayer, width, 4, 4 * width, batch_first=True)
        self.blocks = nn.ModuleList(layer(norm_first=True) for _ in range(4))

    def forward(self, x, labels):
        hidden, mask = self.words(x), nn.Transformer.generate_square_subsequent_mask(LENGTH)
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        logits = self.head(hidden).flatten(0, 1)
        return {"loss": nn.functional.cross_entropy(logits, labels.flatten())}


def plain_steps(model, tokens, size, accumulation):
    model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
    for step in tokens.view(-1, accumulation, RANKS, size, LENGTH + 1):
        for number, rows in enumerate(step[:, dist.get_rank()], 1):
            with nullcontext() if number == accumulation else model.no_sync():
                (model(rows[:, :-1], rows[:, 1:])["loss"] / accumulation).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        yield


def plain(width, *job, after_step):
    for _ in plain_steps(Gpt(width), *job):
        after_step()


def invariant(width, tokens, size, accumulation, *, after_step):
    args = orchestra.TrainingArguments(
        os.environ["RUN_FOLDER"],
        rank_invariant=True,
        num_train_epochs=1,
        per_device_train_batch_size=size,
        gradient_accumulation_steps=accumulation,
        save_strategy="no",
        disable_tqdm=True,
    )
    rows = ds.NumpySlicesDataset({"x": tokens[:, :-1].numpy(), "labels": tokens[:, 1:].numpy()})
    trainer = Trainer(Gpt(width), args, train_dataset=rows)
    trainer.remove_callback(orchestra.PrinterCallback)
    trainer.bus.subscribe(orchestra.events.StepEnded, lambda _: after_step())
    trainer.train()


def in_turns(width, *job):
    """Return the milliseconds of each pair of steps: DDP's, and the Trainer's."""
    steps, marks = plain_steps(Gpt(width), *job), []

    def take_plain_step():
        began = time.perf_counter()
        next(steps)
        marks.append((began, time.perf_counter()))

    invariant(width, *job, after_step=take_plain_step)
    pairs = pairwise(marks[WARM_UP:])
    return [((end - start) * 1e3, (start - before) * 1e3) for (_, before), (start, end) in pairs]


def alone(contender, *job):
    """Return the MB that a rank sends in a step, and this rank's peak MB."""
    sent = []

    def count():
        dist.barrier()
        sent.append(psutil.net_io_counters(pernic=True)[LOOPBACK].bytes_sent)
        dist.barrier()

    contender(*job, after_step=count)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return (sent[-1] - sent[-2]) / RANKS / 1e6, peak * (
        1 if sys.platform == "darwin" else 1024
    ) / 1e6


def as_rank(variables, work, job, results):
    os.environ.update(variables)
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    width, size, accumulation, steps = job
    tokens = torch.randint(WORDS, ((WARM_UP + steps + 1) * accumulation * RANKS * size, LENGTH + 1))
    found = work(width, tokens, size, accumulation)
    if dist.get_rank() == 0:
        results.put(found)


def on_ranks(work, job):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    context = multiprocessing.get_context("fork")
    results = context.SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        variables = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "RUN_FOLDER": folder}
        variables |= {"WORLD_SIZE": str(RANKS), "GLOO_SOCKET_IFNAME": LOOPBACK}
        ranks = [
            context.Process(
                target=as_rank, args=({**variables, "RANK": str(rank)}, work, job, results)
            )
            for rank in range(RANKS)
        ]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join()
    assert not any(rank.exitcode for rank in ranks)
    return results.get()


def main():
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:  # so that both contenders have the same imports
        Trainer(nn.Linear(1, 1), orchestra.TrainingArguments(folder, rank_invariant=True))
    for job in JOBS:
        with torch.device("meta"):
            count = sum(each.numel() for each in Gpt(job[0]).parameters())
        print(f"{count / 1e6:.1f} million parameters, batches of {job[1]}, accumulation {job[2]}")
        pairs = on_ranks(in_turns, job)
        ddp, own = map(statistics.median, zip(*pairs, strict=True))
        low, ratio, high = statistics.quantiles([b / a for a, b in pairs])
        print(
            f"  ms a step: DDP {ddp:.0f}, rank-invariant {own:.0f}, ratio {ratio:.2f} "
            f"(quartiles {low:.2f} to {high:.2f})"
        )
        sizes = [on_ranks(partial(alone, each), (*job[:3], 1)) for each in (plain, invariant)]
        for unit, ddp, own in zip(["MB sent a step", "peak MB"], *sizes, strict=True):
            print(f"  {unit}: DDP {ddp:.0f}, rank-invariant {own:.0f}, ratio {own / ddp:.2f}")


if __name__ == "__main__":
    main()
