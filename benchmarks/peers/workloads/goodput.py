"""The time that a job loses to pre-emption: 1,000 steps of an MLP with 102 MB of weights and AdamW
state, on one thread. At fixed steps it gets 6 SIGKILLs, and 4 SIGTERMs with 30 s of grace. After
each, it is started again at once, in a fork of a process that has imported only torch.

Lost time is the wall time less the useful time, which is the training thread's CPU time for the
last run of each step. So it has the trainer's import, set-up, loads and saves, and redone steps.

Orchestra has `save_every_seconds="auto"` and `save_async`, and is told nothing of the kills. A peer
saves at the interval that is best by Young's formula, for the true rate of kills and for the cost
of its save in a trial run. Transformers has `enable_jit_checkpoint`. Lightning has
`save_on_exception`, `AsyncCheckpointIO` and a `StatefulDataLoader`. Only Orchestra waits for its
saves to reach the disk, and only it deletes old ones.
"""

import gc
import importlib
import json
import math
import multiprocessing
import os
import signal
import statistics
import tempfile
import time
from contextlib import suppress
from functools import partial
from signal import SIGKILL, SIGTERM
from typing import NamedTuple

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from benchmarks.peers import trainers
from benchmarks.peers.definitions import Target, Workload, scaled

STEPS, BATCH, GRACE_SECONDS = scaled(1000), 128, 30
ROWS, FEATURES, WIDTH = 16_384, 32, 2048
SCHEDULE = [
    (scaled(step), number)
    for step, number in [
        *[(73, SIGKILL), (158, SIGTERM), (241, SIGKILL), (337, SIGKILL), (419, SIGTERM)],
        *[(526, SIGKILL), (614, SIGTERM), (689, SIGKILL), (812, SIGKILL), (905, SIGTERM)],
    ]
]
KILLS = sum(number == SIGKILL for _, number in SCHEDULE)
TRIAL_STEPS, TRIAL_INTERVAL = 19, 6

_began = []
"""When the step under way did, by the clock and in CPU time."""


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        hidden = [layer for _ in range(2) for layer in (nn.Linear(WIDTH, WIDTH), nn.ReLU())]
        self.mlp = nn.Sequential(
            nn.Linear(FEATURES, WIDTH), nn.ReLU(), *hidden, nn.Linear(WIDTH, 10)
        )

    def forward(self, x, labels):
        _began[:] = time.perf_counter(), time.thread_time()
        return {"loss": nn.functional.cross_entropy(self.mlp(x), labels)}


class Job(NamedTuple):
    model: nn.Module
    optimizer: torch.optim.Optimizer
    rows: list
    steps: int
    interval: int | None


def with_orchestra(job, folder):
    import orchestra

    arguments = trainers.plain_arguments(
        folder,
        max_steps=job.steps,
        per_device_train_batch_size=BATCH,
        save_every_seconds="auto",
        save_async=True,
    )
    orchestra.Trainer(
        job.model,
        orchestra.TrainingArguments(**arguments),
        train_dataset=job.rows,
        optimizers=(job.optimizer, None),
    ).train(resume_from_checkpoint="auto")


def with_transformers(job, folder):
    from transformers import Trainer

    def is_whole(checkpoint):
        with suppress(OSError, ValueError):  # that file is written last
            return bool(json.loads((checkpoint / "trainer_state.json").read_text()))
        return False

    arguments = trainers.transformers_arguments(
        folder,
        max_steps=job.steps,
        per_device_train_batch_size=BATCH,
        save_strategy="steps",
        save_steps=job.interval,
        enable_jit_checkpoint=True,
    )
    trainer = Trainer(
        job.model, arguments, train_dataset=job.rows, optimizers=(job.optimizer, None)
    )
    trainer.train(resume_from_checkpoint=newest(filter(is_whole, folder.glob("checkpoint-*"))))


def with_lightning(job, folder):
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint
    from lightning.pytorch.plugins.io import AsyncCheckpointIO
    from torchdata.stateful_dataloader import StatefulDataLoader

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = job.model

        def training_step(self, batch):
            return job.model(**batch)["loss"]

        def configure_optimizers(self):
            return job.optimizer

    saver = ModelCheckpoint(
        folder,
        "checkpoint-{step}",
        auto_insert_metric_name=False,
        every_n_train_steps=job.interval,
        save_top_k=-1,
        save_on_exception=True,
        enable_version_counter=False,
    )
    trainer = trainers.lightning_trainer(
        folder, max_steps=job.steps, callbacks=[saver], plugins=[writer := AsyncCheckpointIO()]
    )
    loader = StatefulDataLoader(job.rows, BATCH, shuffle=True)
    trainer.fit(Module(), loader, ckpt_path=newest(folder.glob("checkpoint-*")))
    trainer.save_checkpoint(folder / "final.ckpt")  # the others save at their end by themselves
    writer.teardown()


def newest(checkpoints):
    path = max(checkpoints, key=lambda each: int(each.stem.partition("-")[2]), default=None)
    return path and str(path)


class Diary:
    """What the attempts note, in a file that outlives a kill."""

    def __init__(self, path):
        self._path = path
        path.touch()

    def note(self, kind, *values):
        with self._path.open("a") as file:
            print(json.dumps([kind, *values]), file=file)

    def read(self, kind):
        entries = map(json.loads, self._path.read_text().splitlines())
        return [values for name, *values in entries if name == kind]


def attempt(train, modules, rows, folder, diary, *, steps, interval=None, schedule=()):
    started = time.perf_counter()
    for module in modules:
        importlib.import_module(module)
    diary.note("import", time.perf_counter() - started)
    model = Net()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    waiting = list(schedule[len(diary.read("signal")) :])

    def after_step(*_):
        step = int(optimizer.state[model.mlp[0].weight]["step"])
        diary.note("step", step, time.thread_time() - _began[1], _began[0], time.perf_counter())
        if waiting and step >= waiting[0][0]:
            diary.note("signal", number := waiting.pop(0)[1])
            signal.alarm(GRACE_SECONDS)
            os.kill(os.getpid(), number)

    # Orchestra would save and restore what a hook of the optimiser itself holds.
    register_optimizer_step_post_hook(after_step)
    train(Job(model, optimizer, rows, steps, interval), folder)


def run_to_end(start, folder, **job):
    """Start attempts until one has taken the last step. Return their diary."""
    folder.mkdir()
    diary = Diary(folder.with_suffix(".diary"))
    for _ in range(len(job.get("schedule", ())) + 1):
        process = multiprocessing.get_context("fork").Process(
            target=partial(start, folder, diary, **job)
        )
        process.start()
        process.join()
        if process.exitcode not in (0, -SIGKILL, 128 + SIGTERM):
            raise RuntimeError(f"An attempt has ended with status {process.exitcode}.")
        if diary.read("step")[-1][0] == job["steps"]:
            break
    return diary


def best_interval(start, folder):
    steps = run_to_end(start, folder, steps=TRIAL_STEPS, interval=TRIAL_INTERVAL).read("step")
    saved = range(TRIAL_INTERVAL, TRIAL_STEPS, TRIAL_INTERVAL)
    cost = statistics.median(steps[number][2] - steps[number - 1][3] for number in saved)
    step_seconds = statistics.median(ended - began for _, _, began, ended in steps)
    return max(1, round(math.sqrt(2 * cost / step_seconds * STEPS / KILLS)))


def lost_seconds(train, modules, folder):
    torch.set_num_threads(1)
    torch.optim.SGD([torch.zeros(1)])  # the first optimiser imports more of torch
    tempfile.tempdir = str(folder)  # where a killed Lightning leaves its unfinished files
    x = torch.randn(ROWS, FEATURES, generator=torch.Generator().manual_seed(0))
    rows = [{"x": row, "labels": row[:10].argmax()} for row in x]
    gc.freeze()  # or a collection in a fork would copy all of torch's objects
    start = partial(attempt, train, modules, rows)
    interval = None if train is with_orchestra else best_interval(start, folder / "trial")
    os.sync()  # or this turn would wait for the last one's writes

    started = time.perf_counter()
    diary = run_to_end(start, folder / "run", steps=STEPS, interval=interval, schedule=SCHEDULE)
    wall = time.perf_counter() - started

    taken = diary.read("step")
    useful = {step: seconds for step, seconds, _, _ in taken}
    lost, imports = wall - sum(useful.values()), sum(each for [each] in diary.read("import"))
    details = {
        "Goodput, %": 100 * (1 - lost / wall),
        "Lost without its imports, s": lost - imports,
        "Redone steps": len(taken) - len(useful),
        "Steps between saves": interval or STEPS / saves_of_orchestra(folder / "run"),
    }
    return lost, {"steps": len(useful), "signals": len(diary.read("signal"))}, details


def saves_of_orchestra(folder):
    import orchestra

    trainers.require_journal(folder, STEPS)
    return len(list(orchestra.Run(folder).events(orchestra.events.CheckpointCommitted)))


WORKLOAD = Workload(
    description=__doc__,
    unit="s lost",
    work={"steps": STEPS, "signals": len(SCHEDULE)},
    orchestra={"Orchestra": partial(lost_seconds, with_orchestra, ["orchestra.training"])},
    peers={
        "Transformers": partial(lost_seconds, with_transformers, ["transformers.trainer"]),
        "Lightning": partial(
            lost_seconds, with_lightning, ["lightning", "torchdata.stateful_dataloader"]
        ),
    },
    targets=[Target("Orchestra", ["Transformers", "Lightning"], at_most=0.5)],
)
