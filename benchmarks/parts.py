"""What parts cost: a replay buffer's save beside a pickle of it, and the memory of a resume."""

import collections
import logging
import os
import pickle
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import orchestra

TRANSITIONS, ROUNDS = 20_000, 9
LAYERS, WIDTH = 24, 1024
QUIET = {"disable_tqdm": True, "logging_strategy": "no"}

Transition = collections.namedtuple("Transition", "state action reward next_state done")


def replay_buffer():
    rng = np.random.default_rng(0)
    states = [rng.random(4, np.float32) for _ in range(2 * TRANSITIONS)]
    return collections.deque(
        Transition(states[2 * i], i % 2, rng.random(), states[2 * i + 1], i % 200 == 0)
        for i in range(TRANSITIONS)
    )


def buffer_beside_pickle(folder):
    """A whole save, with its checksums and its waits for the disk, against one pickled file."""
    buffer, ratios, saves = collections.deque(), [], []
    with orchestra.LiveRun(folder / "run", {"buffer": buffer}, save_steps=1, **QUIET) as run:
        buffer += replay_buffer()
        steps = run.steps(ROUNDS + 1)
        next(steps)
        for _ in range(ROUNDS):
            began = time.perf_counter()
            with (folder / "buffer.pickle").open("wb") as file:
                pickle.dump(buffer, file)
                file.flush()
                os.fsync(file.fileno())
            pickled = time.perf_counter()
            next(steps)
            saves.append(time.perf_counter() - pickled)
            ratios.append(saves[-1] / (pickled - began))
    size = sum(path.stat().st_size for path in (folder / "run/checkpoint-1").iterdir())
    print(
        f"A save of {TRANSITIONS:,} transitions: {statistics.median(saves):.2f} s and "
        f"{size / 1e6:.2f} MB. Over a pickle's: time {statistics.median(ratios):.2f} "
        f"({min(ratios):.2f} to {max(ratios):.2f}), "
        f"size {size / (folder / 'buffer.pickle').stat().st_size:.2f}."
    )


def train(folder):
    """Print the peak MB above the bare model's. A second call only resumes, and undoes a hook."""
    import torch

    class Net(torch.nn.Sequential):
        def forward(self, x):
            return {"loss": super().forward(x).sum()}

    class Hooked(orchestra.TrainerCallback):
        def on_train_begin(self, args, state, control, **kwargs):
            pass

    def peak():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024

    torch.optim.AdamW([torch.zeros(1)]).state_dict()  # this imports much of torch
    model = Net(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))
    arguments = orchestra.TrainingArguments(folder, max_steps=1, **QUIET)
    rows = [{"x": torch.zeros(WIDTH)}]
    trainer = orchestra.Trainer(model, arguments, train_dataset=rows, callbacks=[Hooked])
    before = peak()
    trainer.train(resume_from_checkpoint="auto")
    print(peak() - before)


def memory_of_a_resume(folder):
    command = [sys.executable, __file__, folder / "resumed"]
    _, added = (float(subprocess.check_output(command).split()[-1]) for _ in range(2))
    moments = 2 * LAYERS * WIDTH * (WIDTH + 1) * 4 / 2**20
    print(
        f"A resume adds {added:.0f} MB to its model's peak, {added / moments:.2f} times the "
        f"{moments:.0f} MB of AdamW's state."
    )


if __name__ == "__main__":
    logging.disable(logging.INFO)
    if sys.argv[1:]:
        train(sys.argv[1])
    else:
        with tempfile.TemporaryDirectory() as name:
            buffer_beside_pickle(Path(name))
            memory_of_a_resume(Path(name))
