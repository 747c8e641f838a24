"""Real processes that get real signals, or run out of room."""

import os
import re
import signal
import subprocess
import sys
import textwrap
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from orchestra import Run
from tests.support.toys import saves
from tests.survival import soak
from tests.workers.helpers import PATIENCE

ROOT = Path(__file__).parents[2]
PRELUDE = """\
import multiprocessing, os, signal, sys, threading
import numpy as np
import orchestra.dataset as ds
from tests.support.toys import make_trainer, on, rows

def pause_at(step, hook="on_step_begin"):
    def pause(state, control, **keywords):
        if state.global_step == step and "pauses" in sys.argv:
            print("paused", flush=True)
            sys.stdin.readline()
    return on(hook, pause)
"""


@contextmanager
def started(body, *arguments):
    """Start a script as a scheduler would, in a process group of its own."""
    with subprocess.Popen(
        [sys.executable, "-c", PRELUDE + textwrap.dedent(body), *arguments],
        env={**os.environ, "PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])},
        text=True,
        start_new_session=True,
        **dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE),
    ) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)


def finished(body, *arguments):
    with started(body, *arguments) as process:
        errors = process.communicate(timeout=PATIENCE)[1]
    return process.returncode, errors


WITH_WORKERS = """
    multiprocessing.set_start_method(sys.argv[2])
    def noisy(x):
        return x + np.random.normal(0, 0.1, 2)
    data = ds.GeneratorDataset(rows(400), ["x", "labels"]).map(noisy, num_parallel_workers=2)
    make_trainer(
        sys.argv[1],
        trainer={"train_dataset": data, "eval_dataset": data.take(8)},
        callbacks=[pause_at(36)],
        max_steps=40,
        eval_strategy="steps",
        eval_steps=37,
        per_device_eval_batch_size=8,
    ).train("auto")
"""


@pytest.mark.parametrize(
    ("number", "method", "status"),
    [
        (signal.SIGTERM, "fork", 143),
        (signal.SIGUSR1, "spawn", 128 + signal.SIGUSR1),
        (signal.SIGINT, "fork", -signal.SIGINT),
    ],
)
def test_a_signal_to_the_whole_group_saves_and_leaves_no_worker(number, method, status):
    with started(WITH_WORKERS, "run", method, "pauses") as process:
        assert process.stdout.readline() == "paused\n"
        os.killpg(process.pid, number)
        # The pipes close only once the workers have ended too.
        errors = process.communicate("\n", timeout=PATIENCE)[1]

    assert process.returncode == status, errors
    assert "step 37 is saved as resume-37" in errors
    assert ("Traceback" in errors) == (number == signal.SIGINT)
    assert "worker" not in errors
    assert (
        finished(WITH_WORKERS, "run", "fork")[0]
        == finished(WITH_WORKERS, "unbroken", "fork")[0]
        == 0
    )
    assert Run("run").diff("unbroken").same_history


def test_the_second_ctrl_c_does_not_wait_for_a_write_that_hangs():
    body = """
        fsync = os.fsync
        os.fsync = lambda descriptor: (
            fsync(descriptor) if threading.current_thread() is threading.main_thread()
            else threading.Event().wait()
        )
        make_trainer(callbacks=[pause_at(3)], save_steps=3, save_async=True).train()
    """
    with started(body, "pauses") as process:
        assert process.stdout.readline() == "paused\n"
        process.send_signal(signal.SIGINT)
        assert any("Ctrl-C again" in line for line in process.stderr)
        print(file=process.stdin, flush=True)
        process.send_signal(signal.SIGINT)
        process.wait(PATIENCE)

    assert (process.returncode, saves()) == (-signal.SIGINT, [])


def test_a_process_that_a_hook_forks_can_be_terminated():
    body = """
        def fork(state, control, **keywords):
            context = multiprocessing.get_context("fork")
            ready = context.Event()
            child = context.Process(target=lambda: (ready.set(), threading.Event().wait()))
            child.start(), ready.wait(), child.terminate(), child.join()
            assert child.exitcode == -signal.SIGTERM
        make_trainer(callbacks=[on("on_train_begin", fork)]).train()
    """
    assert finished(body) == (0, "")


@pytest.mark.parametrize("mode", ["foreground", "background"])
def test_a_checkpoint_of_1_mb_with_half_of_that_free_fails_cleanly_and_resumes_later(mode):
    body = """
        import resource
        def run_out_of_room(state, control, **keywords):
            if state.global_step == 5 and "full" in sys.argv:
                for thread in set(threading.enumerate()) - {threading.current_thread()}:
                    thread.join()  # the first checkpoint is still to fit
                resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, 500_000))
        trainer = make_trainer(
            sys.argv[1],
            callbacks=[on("on_step_end", run_out_of_room)],
            save_steps=3,
            save_async="background" in sys.argv,
            optim="sgd",
        )
        trainer.model.params["large"] = np.zeros(125_000)
        trainer.train("auto")
    """
    status, errors = finished(body, "run", mode, "full")

    assert status == 1
    assert f"Cannot write {Path('run/checkpoint-6').absolute()}: File too large" in errors
    assert sorted(os.listdir("run")) == [".lock", "checkpoint-3", "journal"]
    assert Run("run").verify() == []
    assert finished(body, "run", mode)[0] == finished(body, "unbroken")[0] == 0
    assert Run("run").diff("unbroken").same_history


def test_the_slurm_script_requeues_only_a_job_that_has_run_out_of_time():
    page = (ROOT / "docs/surviving.md").read_text()
    [script] = re.findall(r"^```sh\n(#!.*?)^```", page, re.DOTALL | re.MULTILINE)
    stand_ins = 'srun() { return "$STATUS"; }; scontrol() { echo "$@"; }; SLURM_JOB_ID=7\n'

    for status, requeues in [(138, True), (124, True), (143, False), (1, False), (0, False)]:
        command = ["bash", "-c", f"STATUS={status}; {stand_ins}{script}"]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        assert (done.returncode, done.stdout) == (status, "requeue 7\n" * requeues)


def test_a_short_soak_of_kills_at_random_instants(tmp_path):
    result = soak.soak(tmp_path, kills=12, seed=0)

    assert result.problems == []
    assert result.kills == 12
    assert result.resumes > 0
