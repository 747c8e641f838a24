"""Signals and timers, within the tests' own process."""

import itertools
import multiprocessing
import os
import signal
import threading
import time

import numpy as np
import pytest
import torch

import orchestra
from orchestra import ExportableState, Run, TrainerCallback, events, hapi
from orchestra.runs._summary import summarize
from tests.support.patching import replace_everywhere
from tests.support.toys import Poke, linear_model, make_trainer, on, rows, saves
from tests.survival.helpers import assert_same_run, handler_for

EVALUATING = {
    "max_steps": 8,
    "eval_strategy": "steps",
    "eval_steps": 4,
    "per_device_eval_batch_size": 1,
}


@pytest.fixture(autouse=True)
def _harmless_signals():
    with (
        handler_for(signal.SIGTERM),
        handler_for(signal.SIGUSR1),
        handler_for(signal.SIGINT, signal.default_int_handler),
    ):
        yield


@pytest.fixture
def clock(monkeypatch):
    """A callback under which each step and each evaluated batch takes one second."""

    class Clock(TrainerCallback):
        now = 0.0

        def on_step_begin(self, args, state, control, **kwargs):
            self.now += 1

        on_prediction_step = on_step_begin

    clock = Clock()
    replace_everywhere(monkeypatch, time.monotonic, lambda: clock.now)
    return clock


def send(hook, step, *numbers):
    def call(state, control, **kwargs):
        for number in (numbers or [signal.SIGTERM]) if state.global_step == step else ():
            signal.raise_signal(number)

    return on(hook, call)


def exit_status(trainer, resume="auto"):
    with pytest.raises(SystemExit) as caught:
        trainer.train(resume)
    return caught.value.code


def trained(folder="run", **arguments):
    trainer = make_trainer(folder, **arguments)
    trainer.train("auto")
    return trainer


class Tally(TrainerCallback, ExportableState):
    """Every evaluated batch changes it: a number, a large array in place, and the state."""

    def __init__(self):
        self.batches, self.sums = 0, np.zeros(1000)

    def on_prediction_step(self, args, state, control, **kwargs):
        self.batches += 1
        self.sums += 1
        state.total_flos += 1

    def state(self):
        return {"attributes": {"batches": self.batches, "sums": self.sums}}


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_at_step_37_finishes_the_step_saves_and_exits_with_its_number(number):
    seen, hooks = [], []
    callbacks = [
        send("on_step_begin", 36, number, number),
        on("on_save", lambda *_, **__: hooks.append(1)),
        on("on_train_end", lambda *_, **__: hooks.append(1)),
    ]
    trainer = make_trainer(max_steps=50, callbacks=callbacks)

    with handler_for(number, lambda received, _: seen.append((received, saves()))) as own:
        assert exit_status(trainer) == 128 + number
        assert signal.getsignal(number) is own

    assert seen == [(number, ["resume-37"])]
    assert not hooks
    assert summarize("run").status == "interrupted"
    assert_same_run(trained(max_steps=50), trained("unbroken", max_steps=50))
    assert not list(Run("run").abandoned_events())


def test_a_handler_that_exits_neither_prevents_the_save_nor_calls_the_run_finished():
    def leave(*_):
        raise SystemExit(0)

    with handler_for(signal.SIGTERM, leave):
        assert exit_status(make_trainer(callbacks=[send("on_step_end", 3)])) == 143
    assert saves() == ["resume-3"]


def test_a_signal_in_an_evaluation_leaves_it_and_saves_the_state_from_before_it():
    tally = Tally()
    trainer = make_trainer(callbacks=[tally, send("on_prediction_step", 4)], **EVALUATING)

    assert exit_status(trainer) == 143

    assert tally.batches == 1
    assert saves() == ["resume-4"]
    resumed = trained(callbacks=[again := Tally()], **EVALUATING)
    assert (again.batches, again.sums[0], resumed.state.total_flos) == (6, 6, 6)
    assert_same_run(resumed, trained("unbroken", callbacks=[Tally()], **EVALUATING))


@pytest.mark.parametrize("mode", [True, False])
def test_the_evaluation_and_its_save_are_redone_however_callbacks_are_restored(mode):
    arguments = {**EVALUATING, "save_steps": 4, "restore_callback_states_from_checkpoint": mode}
    exit_status(make_trainer(callbacks=[send("on_prediction_step", 4)], **arguments))

    trained(**arguments)

    assert [event.step for event in Run("run").events(events.Evaluated)] == [4, 8]
    assert {"checkpoint-4", "checkpoint-8"} <= set(saves())


def test_leaving_the_second_evaluation_set_forgets_the_first_ones_log():
    def build(folder, callbacks=()):
        sets = {"eval_dataset": {"a": rows(2), "b": rows(3)}}
        return make_trainer(folder, callbacks=callbacks, trainer=sets, **EVALUATING)

    assert exit_status(build("run", [send("on_evaluate", 4)])) == 143
    resumed, unbroken = build("run"), build("unbroken")
    resumed.train("auto"), unbroken.train()

    assert [event.kind for event in Run("run").abandoned_events(events.Evaluated)] == [
        "train.evaluated"
    ]
    assert_same_run(resumed, unbroken)


def test_buffers_that_an_evaluation_has_changed_are_saved_as_they_were_before():
    class Observing(torch.nn.Linear):
        def __init__(self):
            super().__init__(2, 1)
            self.register_buffer("seen", torch.zeros(()))

        def forward(self, x, labels):
            self.seen += 1
            return {"loss": (super().forward(x.float()) * self.seen).mean()}

    def build(folder, callbacks=()):
        orchestra.set_seed(0)
        return make_trainer(
            folder, callbacks=callbacks, trainer={"model": Observing()}, **EVALUATING
        )

    exit_status(build("run", [send("on_prediction_step", 4)]))
    resumed, unbroken = build("run"), build("unbroken")
    resumed.train("auto"), unbroken.train()

    assert_same_run(resumed, unbroken)


def test_an_evaluation_inside_an_override_is_finished_since_it_may_have_swapped_the_weights():
    trainer = make_trainer(callbacks=[send("on_prediction_step", 4)], **EVALUATING)
    weights, evaluate = trainer.model.params["w"], trainer.evaluate

    def negated():
        np.negative(weights, out=weights)
        metrics = evaluate()
        np.negative(weights, out=weights)
        return metrics

    trainer.evaluate = negated
    exit_status(trainer)

    assert [event.step for event in Run("run").events(events.Evaluated)] == [4]
    assert (
        trained(**EVALUATING).model.params["w"] == trained("b", **EVALUATING).model.params["w"]
    ).all()


def test_an_evaluation_that_edits_earlier_logs_is_finished():
    def edit(state, control, **kwargs):
        state.log_history[0]["edits"] = state.log_history[0].get("edits", 0) + 1

    arguments, editor = {**EVALUATING, "logging_steps": 1}, on("on_prediction_step", edit)
    exit_status(make_trainer(callbacks=[editor, send("on_prediction_step", 4)], **arguments))

    assert trained(callbacks=[editor], **arguments).state.log_history[0]["edits"] == 6


def test_a_signal_before_the_first_step_leaves_without_one():
    trainer = make_trainer(callbacks=[send("on_prediction_step", 0)], eval_on_start=True)

    assert exit_status(trainer) == 143
    assert (trainer.state.log_history, saves()) == ([], [])
    assert_same_run(trained(eval_on_start=True), trained("unbroken", eval_on_start=True))


@pytest.mark.parametrize("hook", ["on_step_end", "on_train_end"])
def test_a_signal_at_the_very_end_is_not_swallowed(hook):
    assert exit_status(make_trainer(max_steps=4, callbacks=[send(hook, 4)])) == 143

    assert trained(max_steps=4).state.global_step == 4
    assert not list(Run("run").abandoned_events(events.StepEnded))


def test_a_stop_that_was_asked_for_before_the_evaluation_still_holds():
    stop = Poke("on_step_end", 4, "should_training_stop")
    exit_status(make_trainer(callbacks=[stop, send("on_prediction_step", 4)], **EVALUATING))

    assert_same_run(trained(**EVALUATING), trained("unbroken", callbacks=[stop], **EVALUATING))


def test_a_run_without_checkpoints_is_saved_too_and_then_known_to_be_finished():
    exit_status(make_trainer(callbacks=[send("on_step_end", 3)], save_strategy="no"))
    assert saves() == ["resume-3"]

    trained(save_strategy="no")
    assert saves() == ["resume-15"]


def test_a_run_that_cannot_be_saved_says_so_and_exits(warnings_logged):
    class Scheduler:
        step = staticmethod(lambda: None)
        state_dict = staticmethod(lambda: {"curve": object()})

    model = linear_model()
    parts = {"model": model, "optimizers": (orchestra.SGD(model.params, lr=0.1), Scheduler())}
    callbacks = [send("on_prediction_step", 4)]
    trainer = make_trainer(callbacks=callbacks, trainer=parts, save_strategy="no", **EVALUATING)

    assert exit_status(trainer) == 143
    assert "step 4 is not saved. Cannot store" in warnings_logged()[-1]


def test_the_first_ctrl_c_saves_and_the_second_leaves_at_once():
    with pytest.raises(KeyboardInterrupt):
        make_trainer(callbacks=[send("on_step_begin", 2, signal.SIGINT)]).train()
    assert saves() == ["resume-3"]

    with pytest.raises(KeyboardInterrupt):
        make_trainer(callbacks=[send("on_step_begin", 6, signal.SIGINT, signal.SIGINT)]).train(
            "auto"
        )
    assert (saves(), Run("run").state().global_step) == (["resume-3"], 6)

    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert_same_run(trained(), trained("unbroken"))


def test_an_ignored_signal_stays_ignored():
    with handler_for(signal.SIGTERM, signal.SIG_IGN):
        assert trained(callbacks=[send("on_step_end", 3)]).state.global_step == 15


def test_a_handler_that_a_begin_hook_installs_runs_after_the_save_and_stays():
    seen = []

    def own(*_):
        seen.append(saves())

    def install(state, control, **kwargs):
        signal.signal(signal.SIGTERM, own)

    exit_status(make_trainer(callbacks=[on("on_train_begin", install), send("on_step_end", 3)]))

    assert (seen, signal.getsignal(signal.SIGTERM)) == ([["resume-3"]], own)


@pytest.mark.parametrize("on_error", ["skip", "raise"])
def test_a_row_that_the_signal_itself_fails_does_not_enter_the_history(on_error):
    def build(folder, fatal_call=None):
        calls = itertools.count()

        def convert(x):
            if next(calls) == fatal_call:
                signal.raise_signal(signal.SIGTERM)
                raise OSError("the converter was terminated")
            return x

        data = orchestra.dataset.GeneratorDataset(rows(10), ["x", "labels"]).map(
            convert, on_error=on_error
        )
        return make_trainer(folder, trainer={"train_dataset": data}, save_steps=2, max_steps=5)

    assert exit_status(build("run", fatal_call=7)) == 143
    resumed, unbroken = build("run"), build("unbroken")
    resumed.train("auto"), unbroken.train()

    assert_same_run(resumed, unbroken)


@pytest.mark.parametrize("persistent", [False, True])
def test_a_data_loader_with_a_generator_or_lasting_workers_survives_in_a_later_epoch(persistent):
    def build(folder, callbacks=()):
        options = (
            {"num_workers": 1, "persistent_workers": True}
            if persistent
            else {"generator": torch.Generator().manual_seed(1)}
        )
        loader = torch.utils.data.DataLoader(rows(10), 2, shuffle=True, **options)
        return make_trainer(folder, callbacks=callbacks, trainer={"train_dataset": loader})

    def warn_the_workers(state, control, **kwargs):
        for worker in multiprocessing.active_children() if state.global_step == 7 else ():
            os.kill(worker.pid, signal.SIGUSR1)

    with handler_for(signal.SIGUSR1, signal.SIG_DFL):
        exit_status(build("run", [on("on_step_end", warn_the_workers), send("on_step_end", 9)]))
    assert saves() == ["resume-9"]
    resumed, unbroken = build("run"), build("unbroken")
    resumed.train("auto"), unbroken.train()

    assert_same_run(resumed, unbroken)


def test_another_thread_can_train():
    thread = threading.Thread(target=trained)
    thread.start()
    thread.join()

    assert summarize("run").status == "finished"


@pytest.mark.parametrize("save_async", [False, True])
def test_timed_saves_change_nothing_and_only_the_newest_is_kept(clock, save_async):
    arguments = {"save_steps": 10, "save_total_limit": 1, "max_steps": 14}
    trainer = trained(callbacks=[clock], save_every_seconds=3, save_async=save_async, **arguments)

    committed = [event.name for event in Run("run").events(events.CheckpointCommitted)]
    if not save_async:  # or the timer waits for the write
        assert committed == [
            "resume-3",
            "resume-6",
            "resume-9",
            "checkpoint-10",
            "resume-13",
            "checkpoint-14",
        ]
    assert saves() == [[name for name in committed if "resume" in name][-1], "checkpoint-14"]
    assert_same_run(trainer, trained("unbroken", **arguments))


def test_a_time_limit_saves_and_exits_and_may_differ_each_time(clock):
    for limit, save in [(4, "resume-4"), (5, "resume-9")]:
        assert exit_status(make_trainer(callbacks=[clock], time_limit_seconds=limit)) == 124
        assert saves() == [save]

    assert_same_run(trained(callbacks=[clock], time_limit_seconds=6), trained("unbroken"))


def test_a_time_limit_that_is_shorter_than_an_evaluation_still_lets_the_run_end(clock):
    statuses = []
    while summarize("run").status != "finished" if statuses else True:
        try:
            trainer = trained(callbacks=[clock], time_limit_seconds=0.5, **EVALUATING)
        except SystemExit as stop:
            statuses.append(stop.code)
        assert len(statuses) < 20

    assert len(list(Run("run").abandoned_events(events.PredictionStepped))) == 2
    assert_same_run(trainer, trained("unbroken", **EVALUATING))


@pytest.mark.parametrize("name", ["save_every_seconds", "time_limit_seconds"])
@pytest.mark.parametrize("value", [0, -1, "1h", float("nan"), True])
def test_a_duration_must_be_a_positive_number(name, value):
    with pytest.raises((TypeError, ValueError), match=name):
        orchestra.TrainingArguments(**{name: value})


def test_a_model_takes_a_time_limit_if_it_has_a_folder(clock):
    network = linear_model()
    model = hapi.Model(network)
    model.prepare(orchestra.SGD(network.params, lr=0.1))
    options = {"batch_size": 2, "verbose": 0, "callbacks": [clock], "time_limit_seconds": 3}

    with pytest.raises(ValueError, match="time_limit_seconds needs a folder"):
        model.fit(rows(10), **options)
    with pytest.raises(SystemExit):
        model.fit(rows(10), output_dir="run", **options)

    assert saves() == ["resume-3"]
