"""The promise, for real processes that get a real SIGKILL."""

import json
import random
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from orchestra import Run
from tests.resume.jobs import build, outcome

ROOT = Path(__file__).parents[2]


def full_job(backend, data):
    return {
        "backend": backend,
        "data": data,
        "rows": 23,
        "dropout": 0.5,
        "callbacks": ["counter", "counter 2", "meddler", "averager"],
        "patience": 4,
        "args": {
            "max_steps": 24,
            "per_device_train_batch_size": 2,
            "gradient_accumulation_steps": 2,
            "logging_steps": 2,
            "eval_strategy": "steps",
            "eval_steps": 3,
            "save_steps": 3,
            "save_total_limit": 2,
            "load_best_model_at_end": True,
        },
    }


def start(job, folder, kill_at="never"):
    command = [sys.executable, "-m", "tests.resume.jobs", json.dumps(job), str(folder), kill_at]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)


def assert_same_runs(job, broken, unbroken):
    assert list(Run(broken).events()) == list(Run(unbroken).events())
    # Rerunning a finished job takes no step, and loads what the other process ended with.
    reruns = [build(job, folder) for folder in (broken, unbroken)]
    for trainer in reruns:
        trainer.train(resume_from_checkpoint="auto")
    assert outcome(reruns[0]) == outcome(reruns[1])
    for checkpoint in outcome(reruns[0])["checkpoints"]:
        weights = [folder / checkpoint / "model.safetensors" for folder in (broken, unbroken)]
        assert weights[0].read_bytes() == weights[1].read_bytes()


no_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.mark.parametrize(
    ("backend", "data", "device"),
    [
        ("numpy", "pipeline", "cpu"),
        pytest.param("numpy", "stream", "cpu", marks=pytest.mark.long),
        ("numpy", "workers", "cpu"),
        ("torch", "getitem", "cpu"),
        pytest.param("jax", "workers", "cpu", marks=pytest.mark.long),
        pytest.param("torch", "getitem", "cuda", marks=[pytest.mark.gpu, no_gpu]),
    ],
)
def test_a_run_that_is_killed_again_and_again_equals_the_unbroken_one(
    backend, data, device, tmp_path
):
    job = {**full_job(backend, data), "device": device}
    unbroken = start(job, tmp_path / "unbroken")
    assert unbroken.returncode == 0, unbroken.stderr

    draw = random.Random(0)
    for kill_at in [
        f"event {draw.randrange(60, 90)}",
        "fsync 9",
        f"event {draw.randrange(60, 90)}",
    ]:
        killed = start(job, tmp_path / "broken", kill_at)
        assert killed.returncode == -signal.SIGKILL, killed.stderr
    finished = start(job, tmp_path / "broken")

    assert finished.returncode == 0, finished.stderr
    assert "Resuming from" in finished.stderr
    assert list(Run(tmp_path / "broken").abandoned_events("train.step_ended"))
    assert_same_runs(job, tmp_path / "broken", tmp_path / "unbroken")


@pytest.mark.long
def test_a_kill_at_each_fsync_of_a_run_changes_nothing(tmp_path):
    job = full_job("numpy", "pipeline")
    job["args"].update(max_steps=4, eval_steps=2, save_steps=2, save_total_limit=1)
    job.update(callbacks=["counter"], poke=["on_epoch_end", 4, "should_save"])
    assert start(job, tmp_path / "unbroken").returncode == 0

    kills = 0
    while start(job, tmp_path / str(kills), f"fsync {kills}").returncode == -signal.SIGKILL:
        build(job, tmp_path / str(kills)).train(resume_from_checkpoint="auto")
        assert_same_runs(job, tmp_path / str(kills), tmp_path / "unbroken")
        assert not list((tmp_path / str(kills)).glob(".*-*"))
        kills += 1

    assert kills > 30


def test_a_kill_halfway_through_a_save_resumes_from_the_one_before_and_says_so(tmp_path):
    job = full_job("numpy", "list")
    job["args"].update(eval_steps=10, save_steps=10)
    assert start(job, tmp_path / "run", "fsync 20").returncode == -signal.SIGKILL
    assert (tmp_path / "run" / ".writing-checkpoint-20").is_dir()

    resumed = start(job, tmp_path / "run")

    assert "died while writing checkpoint-20" in resumed.stderr
    assert "checkpoint-10, at step 10" in resumed.stderr
    assert Run(tmp_path / "run").state().global_step == 24
