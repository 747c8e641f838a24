"""Counts the finished two-rank jobs whose processes end with another status than 0.

Run as `python -m tests.ranks.exits [COUNT]`. The ranks are forked from this process, which has
imported torch, and then end as any script does: through the interpreter's shutdown.
"""

import argparse
import gc
import os
import shutil
import sys
import tempfile
from collections import Counter

os.environ["OMP_NUM_THREADS"] = "1"

import torch
import torch.distributed as dist

from tests.ranks.launching import LOOPBACK, free_port
from tests.ranks.parts import rows, trainer

KINDS = ("ddp", "fsdp", "own group", "own collective")


def job(kind, folder):
    if kind == "own group":
        dist.init_process_group("gloo")
    built = trainer(folder, data=rows(4), max_steps=1, fsdp=kind == "fsdp", logging_strategy="no")
    built.train()
    if kind == "own collective":
        dist.all_reduce(torch.ones(1))
    return built


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int, nargs="?", default=200, help="of jobs")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS, help="taken in turn")
    given = parser.parse_args()
    import orchestra.backends._torch.sharded  # noqa: F401

    with tempfile.TemporaryDirectory() as folder:
        job("ddp", folder)  # for what it imports
    gc.freeze()
    sys.setswitchinterval(1)  # a thread that wants the GIL waits longer, which widens the race
    failures = Counter()
    for number in range(given.count):
        kind, folder = given.kinds[number % len(given.kinds)], tempfile.mkdtemp()
        place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2"}
        children = []
        for rank in "01":
            if not (child := os.fork()):
                os.environ.update(place, RANK=rank, GLOO_SOCKET_IFNAME=LOOPBACK)
                os.environ["CUDA_VISIBLE_DEVICES"] = ""
                os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
                return job(kind, folder)
            children.append(child)
        statuses = [os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children]
        shutil.rmtree(folder)
        if any(statuses):
            failures[kind] += 1
            print(f"Job {number} ({kind}) ended with {statuses}.", flush=True)
    print(f"{given.count - failures.total()} of {given.count} jobs ended with status 0.")
    sys.exit(bool(failures))


if __name__ == "__main__":
    kept = main()  # a script's trainer is a global too
