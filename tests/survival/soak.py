"""Kills a job again and again, at random instants, and compares it with an unbroken one.

The job has dropout, random augmentation in two workers, background and timed saves, evaluations and
callbacks with state. Run it as `python -m tests.survival.soak [KILLS [SEED]]`.
"""

import dataclasses
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import orchestra
import orchestra.dataset as ds
from orchestra import Run, events

ROOT = Path(__file__).parents[2]
SHARED_MEMORY = Path("/dev/shm")
STEPS_A_KILL = 12
PATIENCE = 60


class Average(orchestra.TrainerCallback, orchestra.ExportableState):
    def __init__(self):
        self.weights = 0.0

    def on_step_end(self, args, state, control, model, **kwargs):
        self.weights = 0.9 * self.weights + 0.1 * model.params["w1"]

    def state(self):
        return {"attributes": {"weights": self.weights}}


def loss_and_grad(params, batch, rng):
    mask = rng.random((len(batch["x"]), len(params["w2"]))) < 0.8
    hidden = np.tanh(batch["x"] @ params["w1"])
    error = (hidden * mask) @ params["w2"] - batch["labels"]
    slope = np.outer(error, params["w2"]) * mask * (1 - hidden**2)
    return np.mean(error**2), {"w1": batch["x"].T @ slope, "w2": (hidden * mask).T @ error}


def augment(x, *, rng):
    return x + rng.normal(0, 0.1, x.shape) + 0.1 * np.random.rand(*x.shape)


def train(folder, steps):
    """Write a byte when training starts, and another at each step."""
    orchestra.set_seed(0)
    x = np.random.randn(1000, 256)  # a chunk of these goes through shared memory
    data = ds.NumpySlicesDataset((x, np.sin(x[:, 0])), ["x", "labels"])
    params = {"w1": np.random.randn(256, 64) / 16, "w2": np.random.randn(64) / 8}
    trainer = orchestra.Trainer(
        orchestra.NumpyModel(params, loss_and_grad),
        orchestra.TrainingArguments(
            folder,
            max_steps=int(steps),
            per_device_train_batch_size=16,
            learning_rate=1e-3,
            logging_steps=20,
            eval_strategy="steps",
            eval_steps=21,
            save_steps=7,
            save_total_limit=2,
            metric_for_best_model="loss",
            save_async=True,
            save_every_seconds=0.01,
            disable_tqdm=True,
        ),
        train_dataset=data.map(augment, num_parallel_workers=2).shuffle(50),
        eval_dataset=ds.NumpySlicesDataset((x[:32], np.sin(x[:32, 0])), ["x", "labels"]),
        callbacks=[Average(), orchestra.LossGuardCallback("skip")],
    )
    trainer.remove_callback(orchestra.PrinterCallback)
    trainer.bus.subscribe(events.StepEnded, lambda _: os.write(1, b"."))
    os.write(1, b".")
    trainer.train(resume_from_checkpoint="auto")


@dataclasses.dataclass
class Result:
    kills: int = 0
    kills_in_saves: int = 0
    resumes: int = 0
    steps: int = 0
    problems: list = dataclasses.field(default_factory=list)


def attempt(folder, steps, wait_for_kill=None):
    """Run the job in a new process. Return whether it was killed before it had finished."""
    command = [sys.executable, "-m", "tests.survival.soak", "train", str(folder), str(steps)]
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    pipes = dict.fromkeys(["stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(
        command, cwd=ROOT, env=environment, bufsize=0, start_new_session=True, **pipes
    ) as job:
        if wait_for_kill:
            wait_for_kill(job.stdout)
            job.kill()  # the trainer alone, so that its workers have to notice
        try:
            # Each worker holds the pipes, so they close only once none is left.
            errors = job.communicate(timeout=PATIENCE if wait_for_kill else None)[1].decode()
        except subprocess.TimeoutExpired:
            os.killpg(job.pid, signal.SIGKILL)
            raise AssertionError("A worker has outlived its trainer.") from None
    assert job.returncode in (0, -signal.SIGKILL), errors
    assert "damage" not in errors, errors
    return job.returncode != 0


def soak(scratch, kills, seed):
    draw, result = random.Random(seed), Result(steps=STEPS_A_KILL * kills + 50)

    def wait_for_kill(progress):
        """A fifth of the kills aim at the resume. The others follow some steps, at any phase."""
        progress.read(1)
        is_early = draw.random() < 0.2
        for _ in range(0 if is_early else draw.randrange(1, 2 * STEPS_A_KILL)):
            progress.read(1)
        time.sleep(draw.uniform(0, 0.05 if is_early else 0.005))

    attempt(unbroken := scratch / "unbroken", result.steps)
    while result.kills < kills:
        broken = scratch / f"broken-{result.kills}"
        while result.kills < kills and attempt(broken, result.steps, wait_for_kill):
            result.kills += 1
            result.kills_in_saves += any(broken.glob(".*-*"))
        attempt(broken, result.steps)
        starts = Run(broken).events(events.AttemptStarted)
        result.resumes += sum(start.resumed_from is not None for start in starts)
        result.problems += differences(broken, unbroken)
    return result


def differences(broken, unbroken):
    found = Run(broken).verify()
    if not (diff := Run(broken).diff(unbroken)).same_history:
        found.append(f"The histories part: {diff.event}")
    files = [
        {
            str(path.relative_to(run)): path.read_bytes()
            for path in run.glob("checkpoint-*/*.safetensors")
        }
        for run in (broken, unbroken)
    ]
    assert files[1]
    names = files[0].keys() | files[1].keys()
    return found + [f"{n} differs." for n in sorted(names) if files[0].get(n) != files[1].get(n)]


def main(kills=1000, seed=0):
    """Run this alone, since any new name in shared memory counts as the job's."""
    started, shared_before = time.monotonic(), set(SHARED_MEMORY.glob("*"))
    with tempfile.TemporaryDirectory() as scratch:
        result = soak(Path(scratch), int(kills), int(seed))
    result.problems += [f"{path} is left." for path in set(SHARED_MEMORY.glob("*")) - shared_before]
    print(
        f"{result.kills} kills over {result.steps} steps, {result.kills_in_saves} of them inside a "
        f"save or a rotation; {result.resumes} resumes; {time.monotonic() - started:.0f} s."
    )
    print("\n".join(result.problems) or "Bit-identical, with no process or shared memory left.")
    return bool(result.problems)


if __name__ == "__main__":
    sys.exit(train(*sys.argv[2:]) if sys.argv[1:2] == ["train"] else main(*sys.argv[1:]))
