"""What `rank_invariant` costs beside plain DDP, on two ranks over gloo: time, bytes and memory.

Run it as `python benchmarks/invariance.py [ROUNDS]`. Each turn has fresh ranks.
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
JOBS = [(256, 6, 1, 12), (256, 6, 4, 4), (768, 2, 1, 4)]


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


def plain(model, tokens, size, accumulation, mark):
    dist.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
    for step in tokens.view(-1, accumulation, RANKS, size, LENGTH + 1):
        mark()
        for number, rows in enumerate(step[:, dist.get_rank()], 1):
            with nullcontext() if number == accumulation else model.no_sync():
                (model(rows[:, :-1], rows[:, 1:])["loss"] / accumulation).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()


def invariant(model, tokens, size, accumulation, mark):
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
    trainer = Trainer(model, args, train_dataset=rows)
    trainer.remove_callback(orchestra.PrinterCallback)
    trainer.bus.subscribe(orchestra.events.StepBegan, lambda _: mark())
    trainer.train()


def as_rank(variables, contender, job, results):
    os.environ.update(variables)
    torch.manual_seed(0)
    width, size, accumulation, steps = job
    tokens = torch.randint(WORDS, ((WARM_UP + steps + 1) * accumulation * RANKS * size, LENGTH + 1))
    marks = []

    def mark():
        is_an_end = len(marks) in (WARM_UP, WARM_UP + steps)
        sent = psutil.net_io_counters(pernic=True)[LOOPBACK].bytes_sent if is_an_end else 0
        marks.append((time.perf_counter(), sent))

    contender(Gpt(width), tokens, size, accumulation, mark)
    (began, sent_before), (ended, sent) = marks[WARM_UP], marks[-1]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    megabytes = peak / (1e6 if sys.platform == "darwin" else 1e6 / 1024)
    if variables["RANK"] == "0":
        results.put(
            ((ended - began) / steps * 1e3, (sent - sent_before) / steps / RANKS / 1e6, megabytes)
        )


def turn(contender, job):
    """Return the milliseconds of a step, the MB that a rank sends in it, and rank 0's peak MB."""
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
                target=as_rank, args=({**variables, "RANK": str(rank)}, contender, job, results)
            )
            for rank in range(RANKS)
        ]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join()
    assert not any(rank.exitcode for rank in ranks)
    return results.get()


def main(rounds):
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:  # so that both contenders have the same imports
        Trainer(nn.Linear(1, 1), orchestra.TrainingArguments(folder, rank_invariant=True))
    for job in JOBS:
        with torch.device("meta"):
            count = sum(each.numel() for each in Gpt(job[0]).parameters())
        print(f"{count / 1e6:.1f} million parameters, batches of {job[1]}, accumulation {job[2]}")
        pairs = []
        for number in range(rounds):
            order = (plain, invariant)[:: -1 if number % 2 else 1]
            found = {contender: turn(contender, job) for contender in order}
            pairs.append((found[plain], found[invariant]))
        for column, unit in enumerate(["ms a step", "MB sent a step", "peak MB"]):
            ddp, own = ([pair[side][column] for pair in pairs] for side in (0, 1))
            ratios = [b / a for a, b in zip(ddp, own, strict=True)]
            print(
                f"  {unit}: DDP {statistics.median(ddp):.1f}, rank-invariant "
                f"{statistics.median(own):.1f}, ratio {statistics.median(ratios):.2f} "
                f"({min(ratios):.2f} to {max(ratios):.2f})"
            )


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 5)
