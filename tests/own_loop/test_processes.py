"""The promise, for real loops in real processes that get real signals."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from orchestra import Run
from tests.ranks.launching import LOOPBACK, ROOT

KILL, TERM = "SIGKILL", "SIGTERM"
STATUSES = {KILL: -signal.SIGKILL, TERM: 128 + signal.SIGTERM}
# With 4 steps an epoch: inside the first, before and after its last step, after the next one's
# first, and at the end of an epoch's last step.
STOPS = [(KILL, 3), (KILL, 4), (KILL, 5), (KILL, 6), (TERM, 8), (TERM, 10)]


@pytest.fixture(scope="module")
def attempt():
    own = {"GLOO_SOCKET_IFNAME": LOOPBACK, "CUDA_VISIBLE_DEVICES": ""}
    command, pipe = [sys.executable, "-m", "tests.own_loop.attempts"], subprocess.PIPE
    with subprocess.Popen(
        command, cwd=ROOT, env=os.environ | own, stdin=pipe, stdout=pipe, text=True
    ) as server:

        def attempt(name, job, stop=None, *, ranks=1, arguments=None, status=None, **options):
            """Return what rank 0 printed."""
            (folder := Path(name).absolute()).mkdir(exist_ok=True)
            (folder / "rendezvous").unlink(missing_ok=True)
            request = {"folder": str(folder), "job": job, "ranks": ranks, "stop": stop}
            request |= {"options": options, "arguments": arguments or {}}
            print(json.dumps(request), file=server.stdin, flush=True)
            statuses = json.loads(server.stdout.readline())
            output = (folder / "output-0.txt").read_text()
            assert statuses == [status or (STATUSES[stop[0]] if stop else 0)] * ranks, output
            return output

        yield attempt


def outcome(name):
    weights = [path.read_text() for path in sorted(Path(name).glob("weights-*.json"))]
    assert weights
    return weights, list(Run(Path(name, "run")).events())


def assert_survives(attempt, job, stops=STOPS, **settings):
    attempt("whole", job, **settings)
    outputs = [attempt("broken", job, stop, **settings) for stop in [*stops, None]]

    assert outcome("broken") == outcome("whole")
    assert all("Resuming from" in each and "UserWarn" not in each for each in outputs[1:]), outputs
    assert Run("broken/run").verify() == []
    return "".join(outputs)


@pytest.mark.parametrize(
    "workers",
    [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}],
    ids=["0", "2", "2 persistent"],
)
def test_a_gan_survives_and_is_the_same_at_any_number_of_workers(attempt, workers):
    assert_survives(attempt, "gan", **workers)

    if workers:
        attempt("without workers", "gan")
        assert outcome("broken") == outcome("without workers")


def test_a_gan_survives_with_background_saves_at_the_ends_of_epochs(attempt):
    arguments = {"save_strategy": "epoch", "save_async": True, "load_best_model_at_end": True}
    assert_survives(attempt, "gan", [(TERM, 2), (KILL, 5), (KILL, 12)], arguments=arguments)
    assert list(Run("broken/run").abandoned_events("train.step_ended"))


def test_the_workers_of_a_killed_run_do_not_keep_its_lock(attempt):
    attempt("job", "gan", (KILL, 3, "freezes workers"), num_workers=2)
    workers = json.loads(Path("job/workers.json").read_text())
    try:
        assert "at step 2" in attempt("job", "gan", num_workers=2)
    finally:
        for worker in workers:
            os.kill(worker, signal.SIGKILL)  # which fails unless it was still there
    assert len(workers) == 2


def test_a_loop_with_a_replay_buffer_and_no_dataset_survives(attempt):
    assert_survives(attempt, "dqn", [(TERM, 5), (KILL, 25), (TERM, 36), (KILL, 41), (KILL, 60)])


def test_a_loop_over_groups_survives(attempt):
    assert_survives(attempt, "grouped")
    assert [len(Run("broken/run").rows(step)) for step in range(1, 6)] == [8, 8, 8, 4, 8]


def test_an_evaluation_with_persistent_workers_gets_a_warning_whose_remedy_works(attempt):
    assert "generator=torch.Generator()" in attempt("plain", "validated", has_generator=False)

    output = assert_survives(attempt, "validated", [(KILL, 3)], has_generator=True)
    assert "persistent_workers" not in output


def test_a_loop_that_accelerate_has_prepared_survives(attempt):
    assert "Accelerator" not in assert_survives(attempt, "accelerated", is_part=False)


def test_accelerates_accumulation_survives_and_still_ends_with_the_epoch(attempt):
    assert "Accelerator" not in assert_survives(attempt, "accelerated", accumulation=3)

    attempt("logged", "accelerated", accumulation=3, arguments={"logging_steps": 1})
    assert [each["has_stepped"] for each in Run("logged/run").metrics()[:8]] == [0, 0, 1, 1] * 2


def test_accumulation_without_the_accelerator_among_the_parts_gets_a_warning(attempt):
    output = attempt("job", "accelerated", accumulation=3, is_part=False)
    assert "the Accelerator is not among the parts" in output


def test_ddp_survives_on_two_ranks_and_on_no_other_number(attempt):
    assert "buckets" not in assert_survives(attempt, "ddp", STOPS[1:5], ranks=2)

    first, second = outcome("broken")[0]
    assert first != second
    own, leaders = (
        Path("broken/run/checkpoint-12", name).stat().st_size
        for name in ("rank-00001-parts.safetensors", "parts.safetensors")
    )
    assert own < leaders / 4
    assert "saved by 2 rank(s)" in attempt("broken", "ddp", ranks=3, status=1)


def test_ddp_on_three_ranks_gets_a_warning_whose_remedy_works(attempt):
    assert "find_unused_parameters=True" in attempt("plain", "ddp", (TERM, 1), ranks=3)

    output = assert_survives(attempt, "ddp", [(KILL, 6)], ranks=3, find_unused_parameters=True)
    assert "buckets" not in output


def test_sharded_parts_are_refused(attempt):
    output = attempt("job", "sharded", ranks=2, status=1)
    assert "Cannot store parts['model']['weights']['weight']: it is sharded" in output
