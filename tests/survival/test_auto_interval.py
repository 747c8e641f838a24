"""`save_every_seconds="auto"`, under a clock by which a step takes a second and a save two."""

import math
import signal
import time
from pathlib import Path

import numpy as np
import pytest

import orchestra
from orchestra import Run, TrainerCallback, events
from tests.support.patching import replace_everywhere
from tests.support.toys import Crash, CrashAt, as_if_killed, make_trainer, on
from tests.survival.helpers import assert_same_run, handler_for

COST = 2
PLAIN = {"max_steps": 150, "save_strategy": "no", "logging_steps": 7}


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    class Clock(TrainerCallback):
        now = 0.0

        def on_step_begin(self, args, state, control, **kwargs):
            self.now += 1

        def on_commit(self, event):
            self.now += COST

    clock = Clock()
    for function in (time.monotonic, time.time):
        replace_everywhere(monkeypatch, function, lambda: clock.now)
    return clock


def attempt(clock, *callbacks, folder="run", **arguments):
    arguments = {**PLAIN, "save_every_seconds": "auto", **arguments}
    trainer = make_trainer(folder, callbacks=[clock, *callbacks], **arguments)
    trainer.bus.subscribe(events.CheckpointCommitted, clock.on_commit)
    trainer.train("auto")
    return trainer


def crash(clock, step):
    with pytest.raises(Crash):
        attempt(clock, CrashAt(step))


def kill(clock, step):
    """A killed attempt has no time to journal its end."""
    crash(clock, step)
    segment = max(Path("run/journal").glob("*.jsonl"))
    segment.write_bytes(b"".join(segment.read_bytes().splitlines(keepends=True)[:-1]))
    as_if_killed()


def terminate(clock, step):
    def send(state, control, **_):
        if state.global_step == step:
            signal.raise_signal(signal.SIGTERM)

    with handler_for(signal.SIGTERM), pytest.raises(SystemExit):
        attempt(clock, on("on_step_end", send))


def choices(folder="run"):
    return list(Run(folder).events(events.SaveIntervalChosen))


def saved_steps():
    return [int(e.name.partition("-")[2]) for e in Run("run").events(events.CheckpointCommitted)]


def expected_seconds(work, between_kills):
    """What a second of work takes with a save after every *work* seconds, under random kills."""
    return between_kills * math.expm1((work + COST) / between_kills) / work


def test_without_a_kill_the_first_save_shows_the_cost_and_saves_take_a_twentieth(clock):
    attempt(clock)

    assert saved_steps() == [1, 41, 81, 121, 150]
    assert {(each.save_cost, each.kills) for each in choices()} == {(COST, 0)}


def test_without_a_kill_saves_get_rarer_as_the_run_lasts(clock):
    def a_day_passes(state, control, **_):
        clock.now += 86_400 * (state.global_step == 10)

    attempt(clock, on("on_step_end", a_day_passes))

    assert choices()[-1].seconds == pytest.approx(math.sqrt(2 * COST * 86_400), rel=0.01)


@pytest.mark.parametrize("fail", [kill, crash])
def test_after_kills_the_interval_is_the_best_for_their_rate_and_the_run_is_the_same(clock, fail):
    for step in (30, 60, 90):
        fail(clock, step)
        clock.now += 10_000  # in a queue, where nothing can be lost
    trainer = attempt(clock)

    last = choices()[-1]
    assert last.kills == 3
    assert 150 < last.run_seconds < 300
    best = min(np.arange(1, 100, 0.01), key=lambda w: expected_seconds(w, last.run_seconds / 3))
    assert last.seconds == pytest.approx(best, rel=0.01)
    assert np.diff(saved_steps())[-2] == math.ceil(choices()[-2].seconds)
    assert_same_run(trainer, attempt(clock, folder="unbroken", save_every_seconds=None))


def test_a_stop_that_saved_is_no_kill_and_the_cost_is_not_measured_anew(clock):
    for step in (10, 20):
        terminate(clock, step)
    attempt(clock)

    assert saved_steps() == [1, 10, 20, 60, 100, 140, 150]
    assert {each.kills for each in choices()} == {0}


def test_an_error_before_the_first_step_is_no_kill(clock):
    with pytest.raises(Crash):
        attempt(clock, CrashAt(0, "on_train_begin"))
    attempt(clock, max_steps=2)

    assert [each.kills for each in choices()] == [0]


def test_neither_a_fork_nor_a_new_run_has_the_kills_of_the_old_one(clock):
    kill(clock, 5)
    attempt(clock, max_steps=8)
    Run("run").fork(8, "fork")
    attempt(clock, folder="fork", max_steps=10)
    make_trainer(max_steps=2, save_every_seconds="auto").train()

    assert choices("fork")[-1].kills == choices()[-1].kills == 0


def test_a_live_run_takes_it(clock):
    def loop(last):
        parts = {"weights": (weights := np.zeros(1))}
        arguments = {"save_every_seconds": "auto", "disable_tqdm": True}
        with orchestra.LiveRun("run", parts, callbacks=[clock], **arguments) as run:
            run.bus.subscribe(events.CheckpointCommitted, clock.on_commit)
            for step in run.steps(60):
                if step == last:
                    raise Crash
                weights += step
        return weights

    with pytest.raises(Crash):
        loop(20)

    assert loop(None) == sum(range(61))
    assert [each.kills for each in choices()][:2] == [0, 1]
    assert saved_steps()[:2] == [1, 10]
