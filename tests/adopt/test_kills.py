"""The promise, for real trainers in real processes that get real signals."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from orchestra import Run, events
from tests.adopt.setups import ROWS, SETUPS, are_equal
from tests.ranks.launching import LOOPBACK, PATIENCE, ROOT, free_port, torchrun

QUICK = (
    *("sft on a stream", "dpo with a synced reference"),
    *("grpo with 3 iterations", "sentences of two datasets"),
)
KILLS = (6, 11)


@pytest.fixture(scope="module")
def attempt():
    command = [sys.executable, "-m", "tests.adopt.attempts"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=ROOT, **pipes) as server:

        def run(setup, folder, expected=0, **order):
            order |= {"setup": setup, "folder": str(folder)}
            print(json.dumps(order), file=server.stdin, flush=True)
            status = next(line for line in server.stdout if line.startswith("status"))
            assert int(status.split()[1]) == expected, Path(f"{folder}-output.txt").read_text()

        yield run


def assert_same(broken, unbroken, ranks=1):
    for rank in range(ranks):
        one, other = (torch.load(f"{each}-{rank}.pt") for each in (broken, unbroken))
        assert are_equal(one["weights"], other["weights"])
        assert one["history"] == other["history"]
    assert list(Run(broken).events()) == list(Run(unbroken).events())
    assert Run(broken).verify() == []


def warnings_of(folder):
    """But for the one that goes by the clock."""
    lines = Path(f"{folder}-warnings.txt").read_text().splitlines()
    return [line for line in lines if "waiting for data" not in line]


@pytest.mark.parametrize(
    "setup", [pytest.param(each, marks=[pytest.mark.long] * (each not in QUICK)) for each in SETUPS]
)
def test_two_kills_inside_epochs_change_nothing(setup, attempt, tmp_path):
    broken, unbroken = tmp_path / "broken", tmp_path / "unbroken"
    attempt(setup, unbroken)
    for step in KILLS:
        attempt(setup, broken, -signal.SIGKILL, kill_at=step)
    attempt(setup, broken)
    assert_same(broken, unbroken)
    checks = Run(broken).events(events.ResumeChecked, operational=True)
    assert [each.outcome for each in checks] == ["matched", "matched"]
    assert warnings_of(broken) == warnings_of(unbroken) == []


def test_signals_and_timed_and_background_saves_change_nothing(attempt, tmp_path):
    broken, unbroken = tmp_path / "broken", tmp_path / "unbroken"
    attempt("sft", unbroken)
    attempt("sft", broken, 128 + signal.SIGTERM, kill_at=2, by="SIGTERM")
    assert [each.name for each in broken.glob("*-[0-9]*")] == ["resume-2"]
    attempt("sft", broken, 124, settings={"time_limit_seconds": 1e-6})
    in_background = {"save_async": True, "save_every_seconds": 1e-6}
    attempt("sft", broken, -signal.SIGKILL, kill_at=10, settings=in_background)
    attempt("sft", broken, settings=in_background)
    assert_same(broken, unbroken)


@pytest.mark.long
@pytest.mark.parametrize(
    ("setup", "ranks"),
    [
        ("sft", 2),
        ("sft on a stream", 2),
        ("grpo with 3 iterations", 2),
        ("sentences with softmax", 2),
        ("mlm by length", 2),
        ("sft", 3),
    ],
)
def test_two_kills_change_nothing_on_several_ranks(setup, ranks, tmp_path):
    def launch(folder, kill_at=0):
        arguments = {"gradient_accumulation_steps": 1}
        if "stream" in setup:  # rank 0 would join batches of several lengths
            arguments["accelerator_config"] = {"dispatch_batches": False}
        order = {"setup": setup, "folder": str(folder), "kill_at": kill_at, "arguments": arguments}
        launcher = torchrun(free_port(), f"--nproc-per-node={ranks}")
        ended = subprocess.run(
            [sys.executable, *launcher, "-m", "tests.adopt.attempts", json.dumps(order)],
            cwd=ROOT,
            env={**os.environ, "GLOO_SOCKET_IFNAME": LOOPBACK, "CUDA_VISIBLE_DEVICES": ""},
            capture_output=True,
            text=True,
            timeout=PATIENCE,
            check=False,
        )
        assert ("SIGKILL" in ended.stderr) if kill_at else not ended.returncode, ended.stderr

    broken, unbroken = tmp_path / "broken", tmp_path / "unbroken"
    launch(unbroken)
    for step in (*KILLS, 0):
        launch(broken, step)
    assert_same(broken, unbroken, ranks)
    assert warnings_of(broken) == []
    if setup in ("sft", "mlm by length"):
        steps = range(1, ROWS // (2 * ranks) + 1)
        seen = [row for step in steps for row in Run(broken).rows(step)]
        assert sorted(seen) == list(range(ROWS))
