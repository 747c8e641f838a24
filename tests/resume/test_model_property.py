"""The promise, through `Model.fit` and `Model.train`."""

import itertools
import json
import signal
import subprocess
import sys
import tempfile
from contextlib import nullcontext, suppress
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st

from orchestra import Run
from tests.resume.model_jobs import jobs, run
from tests.support.toys import Crash
from tests.support.tuning import restless_autotune
from tests.survival.helpers import handler_for

ROOT = Path(__file__).parents[2]
FEWER = settings(max_examples=settings.default.max_examples * 3 // 10)


def ignore(event):
    pass


def interrupt_at(number, by_signal):
    numbers = itertools.count()

    def handle(event):
        if next(numbers) == number:
            if not by_signal:
                raise Crash
            signal.raise_signal(signal.SIGTERM)

    return handle


def check_that_interruptions_change_nothing(job, data):
    with tempfile.TemporaryDirectory() as folder:
        unbroken, broken, seen = f"{folder}/unbroken", f"{folder}/broken", []
        expected = run(job, unbroken, seen.append)

        # Uniform, because Hypothesis favours small numbers, which come before any checkpoint.
        uniform = data.draw(st.randoms(use_true_random=True), label="interruptions")
        with restless_autotune(uniform.random()) if job["autotune"] else nullcontext():
            for _ in range(uniform.randint(1, 3)):
                handle = interrupt_at(uniform.randrange(len(seen)), uniform.random() < 0.5)
                with handler_for(signal.SIGTERM), suppress(Crash, SystemExit):
                    run(job, broken, handle)
            found = run(job, broken, ignore)

        assert list(Run(broken).events()) == list(Run(unbroken).events())
        assert found == expected


@FEWER
@given(job=jobs("fit"), data=st.data())
def test_an_interrupted_fit_equals_the_unbroken_one(job, data):
    check_that_interruptions_change_nothing(job, data)


@FEWER
@given(job=jobs("train"), data=st.data())
def test_an_interrupted_train_equals_the_unbroken_one(job, data):
    check_that_interruptions_change_nothing(job, data)


def test_a_fit_that_gets_a_real_sigkill_equals_the_unbroken_one(tmp_path):
    job = {
        "call": "fit",
        "backend": "numpy",
        "seed": 7,
        "epochs": 4,
        "save_steps": 3,
        "rows": 13,
        "batch_size": 2,
        "data": "arrays",
        "noisy": True,
        "map_knob": (2, 1),
        "drift": 1,
        "waits": "batches",
        "buffer": 3,
        "size_lag": 1,
        "eval_freq": 1,
        "patience": 4,
        "metrics": True,
        "drop_last": False,
        "stop": None,
    }
    broken, unbroken = tmp_path / "broken", tmp_path / "unbroken"
    command = [sys.executable, "-m", "tests.resume.model_jobs", json.dumps(job), broken]
    for step in ("5", "14"):
        killed = subprocess.run([*command, step], cwd=ROOT, check=False)
        assert killed.returncode == -signal.SIGKILL

    assert run(job, broken, ignore) == run(job, unbroken, ignore)
    assert list(Run(broken).events()) == list(Run(unbroken).events())
    assert list(Run(broken).abandoned_events("train.step_ended"))
