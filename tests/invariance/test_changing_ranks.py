"""A rank-invariant run is killed, and goes on with another number of ranks."""

import itertools
import os
import random
import shutil
import signal
from contextlib import suppress

import pytest
import torch

import orchestra
from orchestra import errors, events
from tests.invariance import jobs
from tests.invariance.ranks import Killed, on_ranks

JOB = {"count": 23, "num_train_epochs": 3, "save_steps": 3, "save_total_limit": 2}


def attempt(folder, kill=None, *, scale=1, **arguments):
    """*kill* has the rank that dies, and how many of this attempt's events it lives to see."""
    built = jobs.gpt(folder, **{**JOB, **arguments})
    built.model.head.register_forward_hook(lambda module, inputs, logits: logits * scale)
    seen = itertools.count()

    def die(event):
        is_due = kill[1](event) if callable(kill[1]) else next(seen) == kill[1]
        if is_due and built.args.process_index == kill[0]:
            os.kill(os.getpid(), signal.SIGKILL)

    if kill:
        built.bus.subscribe(orchestra.Event, die)
    built.train("auto")
    return jobs.outcome_of(built)


def at_step_6(event):
    return isinstance(event, events.StepBegan) and event.step == 6


def verdicts(folder):
    run = orchestra.Run(folder)
    found = [*run.events(events.ResumeChecked, operational=True)]
    return [each.outcome for each in found + list(run.abandoned_events(events.ResumeChecked))]


def kill_and_compare(folder, seed, attempts, most_events, **arguments):
    chance, kills = random.Random(seed), 0
    [unbroken] = on_ranks(1, attempt, folder / "unbroken", **arguments)
    for count, fsdp in attempts:
        kill = chance.randrange(count), chance.randrange(most_events // 3, most_events)
        with suppress(Killed):
            kills += 1
            on_ranks(count, attempt, folder / "killed", kill, fsdp=fsdp, **arguments)
            kills -= 1
    assert on_ranks(2, attempt, folder / "killed", fsdp=fsdp, **arguments) == [unbroken] * 2
    assert jobs.history_of(folder / "killed") == jobs.history_of(folder / "unbroken")
    assert "matched" in verdicts(folder / "killed")
    return kills


def test_a_gpt_that_is_killed_on_4_1_3_and_2_ranks_equals_one_unbroken_process(tmp_path):
    attempts = [(4, True), (1, False), (3, False), (2, True)]

    assert kill_and_compare(tmp_path, 0, attempts, 80) == 4


@pytest.mark.long
@pytest.mark.parametrize("modes", [[False], [True], [False, True, True]], ids=str)
@pytest.mark.parametrize("arguments", [{}, {"bf16": True, "save_async": True}], ids=str)
def test_and_so_it_does_after_many_kills(tmp_path, modes, arguments):
    attempts = list(zip([4, 1, 3, 2] * 4, itertools.cycle(modes)))

    kills = kill_and_compare(tmp_path, str(modes), attempts, 120, num_train_epochs=24, **arguments)

    assert kills >= 12


@pytest.fixture(scope="module")
def killed_on_three(tmp_path_factory):
    """It has a checkpoint of step 3, in shards, and has lost the steps 4 and 5."""
    with pytest.raises(Killed):
        on_ranks(3, attempt, folder := tmp_path_factory.mktemp("run"), (0, at_step_6), fsdp=True)
    return folder


def revisited(folder, step):
    found = jobs.gpt(folder, **JOB).revisit(step)
    return found.loss, found.rows, len(found.batches), found.gradients


@pytest.mark.parametrize("step", [2, 5])
def test_one_process_revisits_a_step_of_three_ranks(killed_on_three, step):
    [(loss, rows, batches, gradients)] = on_ranks(1, revisited, killed_on_three, step)

    run = orchestra.Run(killed_on_three)
    [ended] = [each for each in run.events(events.StepEnded) if each.step == step]
    assert (loss, rows, batches) == (ended.loss, run.rows(step), 5)
    assert torch.nn.utils.get_total_norm(gradients.values()) == pytest.approx(ended.grad_norm)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"scale": 1.001}, errors.DivergenceError, "at step 4, in its loss"),
        ({"rank_invariant": False}, errors.ResumeError, "began with rank_invariant=True"),
        ({"global_train_batch_size": 8}, errors.ResumeError, "global batch size 10"),
    ],
)
def test_a_resume_on_other_ranks_checks_itself(killed_on_three, tmp_path, change, error, message):
    folder = shutil.copytree(killed_on_three, tmp_path / "run")

    with pytest.raises(error, match=message):
        on_ranks(2, attempt, folder, **change)


@pytest.mark.long
def test_one_process_forks_a_run_of_three_ranks_between_checkpoints(killed_on_three, tmp_path):
    orchestra.Run(killed_on_three).fork(5, tmp_path / "fork")

    assert on_ranks(1, attempt, tmp_path / "fork") == on_ranks(1, attempt, tmp_path / "unbroken")


def threads_in(folder, kill=None):
    torch.set_num_threads(3)  # as in one process on a large machine
    attempt(folder, kill, max_steps=6)
    return torch.get_num_threads()


def test_a_run_takes_one_thread_unless_it_is_told_otherwise_and_keeps_its_number(tmp_path):
    assert on_ranks(1, threads_in, tmp_path / "usual") == [1]

    with pytest.raises(Killed):
        on_ranks(1, threads_in, tmp_path / "two", (0, at_step_6), variables={"OMP_NUM_THREADS": 2})
    assert on_ranks(2, threads_in, tmp_path / "two", variables={"OMP_NUM_THREADS": 1}) == [2, 2]
