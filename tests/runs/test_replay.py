"""A replay calls new callbacks as the live run would have."""

import copy
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import orchestra
from orchestra import EarlyStoppingCallback, Run, hapi
from orchestra.callbacks import HOOK_NAMES
from orchestra.errors import ReplayError
from orchestra.events.internal import comparable
from tests.resume.jobs import at_event, build, jobs
from tests.resume.test_property import crash
from tests.support.toys import Crash, Poke, make_trainer, on, scripted_metric


class Recorder(orchestra.TrainerCallback):
    def __init__(self):
        self.calls = []

    def record(self, hook, args, state, control, **kwargs):
        told = {key: kwargs[key] for key in ("logs", "metrics") if key in kwargs}
        loss = kwargs["loss"] if hook == "on_step_end" else None
        seen = [state.epoch, state.best_metric, state.log_history, args.seed, told, loss]
        self.calls.append((hook, state.global_step, comparable(copy.deepcopy(seen))))


for _hook in HOOK_NAMES:
    setattr(Recorder, _hook, lambda self, *a, hook=_hook, **k: self.record(hook, *a, **k))


@settings(max_examples=settings.default.max_examples * 2 // 3)
@given(job=jobs("numpy"), crash_at=st.integers(0, 150))
def test_a_recording_callback_gets_the_same_hooks_steps_and_logs(job, crash_at):
    with tempfile.TemporaryDirectory() as folder:
        live, trainer = Recorder(), build(job, f"{folder}/unbroken")
        # Before the others, since what they write in a hook is recorded once it has returned.
        trainer.callback_handler.callbacks.insert(1, live)
        trainer.train()
        interrupted = build(job, f"{folder}/broken")
        at_event(interrupted, crash_at, crash)
        with suppress(Crash):
            interrupted.train("auto")
        build(job, f"{folder}/broken").train("auto")

        for name in ("unbroken", "broken"):
            replayed = Recorder()
            outcome = Run(f"{folder}/{name}").replay([replayed])
            assert replayed.calls[0][0] == "on_init_end"
            assert replayed.calls[1:] == live.calls
            assert outcome.state == Run(f"{folder}/{name}").state()


def scored(folder, values, callbacks, **arguments):
    settings = {"eval_strategy": "steps", "eval_steps": 1, "metric_for_best_model": "score"}
    trainer = make_trainer(folder, callbacks=callbacks, **{**settings, **arguments})
    scripted_metric(trainer, values).train()
    return trainer.state


@given(
    values=st.lists(
        st.sampled_from([0.1, 0.2, 0.25, 0.3, 0.5, float("nan")]), min_size=15, max_size=15
    ),
    stopper=st.tuples(st.integers(1, 4), st.sampled_from([0, 0.07])),
    recorded_patience=st.none() | st.integers(1, 5),
    arguments=st.fixed_dictionaries(
        {
            "eval_steps": st.integers(1, 3),
            "eval_strategy": st.sampled_from(["steps", "epoch"]),
            "greater_is_better": st.booleans(),
        }
    ),
)
def test_a_replayed_early_stop_equals_training_with_it(
    values, stopper, recorded_patience, arguments
):
    with tempfile.TemporaryDirectory() as folder:
        others = [EarlyStoppingCallback(recorded_patience)] if recorded_patience else []
        recorded = scored(f"{folder}/recorded", values, others, **arguments)
        real = scored(f"{folder}/real", values, [EarlyStoppingCallback(*stopper)], **arguments)
        difference = Run(f"{folder}/recorded").replay([EarlyStoppingCallback(*stopper)]).difference

    if real.global_step == recorded.global_step:
        assert difference is None
        return
    assert (difference.name, difference.hook) == ("should_training_stop", "on_evaluate")
    assert difference.step == min(real.global_step, recorded.global_step)
    assert difference.replayed == (real.global_step < recorded.global_step)
    if difference.replayed:
        assert difference.best_metric == real.best_metric
        assert comparable(difference.metrics["eval_score"]) == comparable(
            values[real.global_step - 1]
        )


@pytest.mark.parametrize(
    ("callback", "name", "replayed"),
    [
        (Poke("on_step_end", 4, "should_evaluate"), "should_evaluate", True),
        (
            on(
                "on_step_end",
                lambda state, *_, **__: (
                    (state.global_step == 4 and setattr(state, "max_steps", 9)) or None
                ),
            ),
            "max_steps",
            9,
        ),
    ],
)
def test_nothing_is_fed_past_the_first_difference(callback, name, replayed):
    make_trainer().train()
    recorder = Recorder()
    outcome = Run("run").replay([callback, recorder])
    assert (outcome.difference.name, outcome.difference.replayed) == (name, replayed)
    assert (
        recorder.calls[-1][:2]
        == ("on_step_end", 4)
        == (outcome.difference.hook, outcome.state.global_step)
    )


def test_the_same_decision_as_the_recorded_one_is_no_difference_also_in_a_run_made_longer():
    for steps in (6, 12):
        make_trainer(callbacks=[Poke("on_step_end", 4, "should_save")], max_steps=steps).train(
            "auto"
        )
    outcome = Run("run").replay([Poke("on_step_end", 4, "should_save")])
    assert (outcome.difference, outcome.state.global_step) == (None, 12)


@pytest.mark.parametrize(
    ("use", "what"),
    [
        (lambda model, **_: model.params, "model"),
        (lambda model, **_: hasattr(model, "config"), "model"),
        (lambda optimizer, **_: optimizer.param_groups, "optimizer"),
        (lambda batch, **_: batch["x"], "batch"),
        (lambda train_dataloader, **_: len(train_dataloader), "data"),
    ],
)
def test_a_callback_that_touches_a_live_object_is_told_so(use, what):
    make_trainer().train()
    with pytest.raises(ReplayError, match=f"uses the {what}, which a journal does not hold"):
        Run("run").replay([on("on_step_end", lambda state, control, **live: use(**live))])


def test_a_replay_writes_nothing_into_the_run():
    make_trainer(logging_steps=1).train()
    before = sorted(Path("run").rglob("*"))
    Run("run").replay(["csv"])
    assert sorted(Path("run").rglob("*")) == before


def test_a_journal_without_its_start_and_another_style_of_callback_are_refused():
    make_trainer(max_steps=4).train()
    with pytest.raises(TypeError, match="Only TrainerCallbacks"):
        Run("run").replay([hapi.RunCallback()])
    shutil.rmtree("run/journal")
    make_trainer(max_steps=6).train("auto")
    with pytest.raises(ReplayError, match="starts at a checkpoint"):
        Run("run").replay([Recorder()])


@pytest.mark.parametrize("nested", [lambda t: t.log({"mine": 1.0}), lambda t: t.evaluate()])
def test_a_stop_belongs_to_its_hook_when_another_callback_logs_or_evaluates_in_it(nested):
    def stopper():
        return Poke("on_step_end", 3, "should_training_stop")

    nesting = on("on_step_end", lambda *_, **__: nested(trainer) and None)
    trainer = make_trainer(callbacks=[nesting, stopper()])
    trainer.train()
    assert trainer.state.global_step == 3
    assert Run("run").replay([stopper()]).difference is None


@pytest.mark.parametrize(("patience", "step"), [(1, 2), (3, 4)])
def test_a_replay_goes_past_a_stop_that_a_fork_lifted(patience, step):
    flat = [0.5] * 15
    assert scored("parent", flat, [EarlyStoppingCallback(1)], save_steps=1).global_step == 2
    Run("parent").fork(2, "child")
    settings = {"eval_strategy": "steps", "eval_steps": 1, "metric_for_best_model": "score"}
    scripted_metric(make_trainer("child", save_steps=1, **settings), flat).train("auto")
    difference = Run("child").replay([EarlyStoppingCallback(patience)]).difference
    assert (difference.step, difference.recorded, difference.replayed) == (step, False, True)


def test_a_stop_on_the_last_step_of_a_run_that_was_made_longer_is_a_difference():
    settings = {"eval_strategy": "steps", "eval_steps": 1, "metric_for_best_model": "score"}
    for max_steps in (2, 6):
        trainer = make_trainer(max_steps=max_steps, save_steps=1, **settings)
        scripted_metric(trainer, [0.5] * 6).train("auto")
    assert Run("run").replay([EarlyStoppingCallback(1)]).difference.step == 2
