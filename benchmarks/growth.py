"""Whether cost grows faster than the work: one job at 100,000 and at a million steps.

It has a shuffled source, logs every 500 steps, and evaluates and saves every 10,000. The model does
next to nothing, so the time is Orchestra's. Each run and each resume is a fresh process.

A second job logs every step and saves every 500, for 5,000 and 50,000 steps. Each of its saves
writes the whole log. `python benchmarks/growth.py logs` runs only that one.

`python benchmarks/growth.py resume` trains the first job once at each length, and has their resumes
take turns.
"""

import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from long_job import make_trainer

import orchestra

LENGTHS, ROUNDS, RESUMES = (100_000, 1_000_000), 3, 5
FIGURES = ("µs a step", "peak MB", "ms to resume", "peak MB of a resume")
LOGGED_LENGTHS = (5_000, 50_000)
LOGGED_FIGURES = ("µs a logged step", "µs of it on a CPU", "MB of the last save", "MB of journal")


class Stop(Exception):
    pass


def run_until(folder, last_step):
    """Return the seconds from `train()` to the step after *last_step*, the peak memory, and the
    step at which training began.
    """

    def loss_and_grad(params, batch, rng):
        if trainer.state.global_step == last_step:
            raise Stop(time.perf_counter())
        return batch["x"].mean(), {}

    trainer = make_trainer(folder, loss_and_grad, max_steps=2 * max(LENGTHS), save_steps=10_000)
    attempts = []
    trainer.bus.subscribe(orchestra.events.AttemptStarted, attempts.append)
    started = time.perf_counter()
    try:
        trainer.train("auto")
    except Stop as stop:
        seconds = stop.args[0] - started
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024, attempts[0].step


def in_a_process(folder, last_step):
    """A child's peak memory starts at its parent's, so this one does nothing else."""
    command = [sys.executable, __file__, folder, str(last_step)]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def measure(steps):
    with tempfile.TemporaryDirectory() as folder:
        # One step more, so that the last evaluation and save are done.
        seconds, memory, _ = in_a_process(folder, steps + 1)
        resumes = [in_a_process(folder, steps + 1) for _ in range(RESUMES)]
    resume_seconds, resume_memory, began_at = map(statistics.median, zip(*resumes, strict=True))
    if began_at != steps:
        raise SystemExit(f"The resume began at step {began_at}, not {steps}.")
    return seconds / steps * 1e6, memory, resume_seconds * 1e3, resume_memory


def measure_logged(steps):
    def loss_and_grad(params, batch, rng):
        return batch["x"].mean(), {}

    with tempfile.TemporaryDirectory() as folder:
        trainer = make_trainer(
            folder, loss_and_grad, max_steps=steps, save_steps=500, logging_steps=1
        )
        started, worked = time.perf_counter(), time.process_time()
        trainer.train()
        seconds = time.perf_counter() - started, time.process_time() - worked
        sizes = [
            sum(file.stat().st_size for file in Path(folder, name).iterdir()) / 1e6
            for name in (f"checkpoint-{steps}", "journal")
        ]
    return *(each / steps * 1e6 for each in seconds), *sizes


def compare_resumes():
    def milliseconds(steps):
        return [in_a_process(f"{folder}/{steps}", steps + 1)[0] * 1e3]

    with tempfile.TemporaryDirectory() as folder:
        for steps in LENGTHS:
            milliseconds(steps)
        compare(["ms to resume"], LENGTHS, milliseconds, count=9)


def compare(figures, lengths, measured, count=ROUNDS):
    rounds = [[measured(steps) for steps in lengths] for _ in range(count)]
    print(f"{'':20}{lengths[0]:>10,}{lengths[1]:>11,}{'ratio':>7}  range")
    for index, name in enumerate(figures):
        short, long = ([each[side][index] for each in rounds] for side in (0, 1))
        ratios = [after / before for before, after in zip(short, long, strict=True)]
        first, second, ratio = map(statistics.median, (short, long, ratios))
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        print(f"{name:20}{first:10.1f}{second:11.1f}{ratio:7.2f}  {spread}")


if __name__ == "__main__":
    if sys.argv[2:]:
        print(json.dumps(run_until(Path(sys.argv[1]), int(sys.argv[2]))))
    elif sys.argv[1:] == ["resume"]:
        compare_resumes()
    else:
        if sys.argv[1:] != ["logs"]:
            compare(FIGURES, LENGTHS, measure)
        compare(LOGGED_FIGURES, LOGGED_LENGTHS, measure_logged)
