import random
import shutil
from itertools import chain
from pathlib import Path

import numpy as np
import pytest

from orchestra import EarlyStoppingCallback, ResumeError, Run
from tests.support.toys import Crash, CrashAt, make_trainer, on, rows
from tests.trainer.parts import (
    Counter,
    Recorder,
    checkpoints,
    crashed,
    logged,
    numbered,
    recorded,
    scored,
    setting,
    spy_model,
    untimed,
    weights,
)

RESTORE = "restore_callback_states_from_checkpoint"


def trained(folder="run", resume=None, **arguments):
    trainer = make_trainer(folder, **arguments)
    trainer.train(resume)
    return trainer


def outcome(trainer):
    return weights(trainer), untimed(trainer.state.log_history)


def batches_seen(folder="run", resume=None, **arguments):
    batches = []
    parts = {"model": spy_model(batches), "train_dataset": numbered(10)}
    trained(folder, resume, trainer=parts, **arguments)
    return batches


def shake(state, control, model, **_):
    model.params["w"] += 0.01 * (random.random() + np.random.random())


def stopping_at(step):
    return setting("should_training_stop", "on_step_end", step)


@pytest.mark.parametrize("mode", [None, True, False])
@pytest.mark.parametrize("resume", [True, "auto", "run/checkpoint-8", Path("run/checkpoint-8")])
def test_a_resumed_run_ends_with_the_weights_and_logs_of_an_unbroken_one(resume, mode):
    arguments = {"save_steps": 4, "logging_steps": 3, "eval_strategy": "epoch", RESTORE: mode}
    crashed(11, **arguments)
    recorder = Recorder()
    resumed = trained(resume=resume, callbacks=[recorder], **arguments)
    assert recorder.steps("on_train_begin") == [8]
    assert outcome(resumed) == outcome(trained("unbroken", **arguments))


def test_the_rows_after_each_step_are_those_of_the_unbroken_run():
    unbroken = batches_seen(save_steps=1)
    for step in range(1, 16):
        rest = batches_seen(f"from-{step}", f"run/checkpoint-{step}", save_strategy="no")
        assert rest == unbroken[step:]


def test_the_same_global_batch_in_another_split_gives_the_same_steps():
    accumulating = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4}
    unbroken = batches_seen(save_steps=2, **accumulating)
    rest = batches_seen(resume="run/checkpoint-2", per_device_train_batch_size=4)
    assert list(map(len, rest)) == [2, 4, 4, 2, 4, 4, 2]
    assert list(chain(*rest)) == list(chain(*unbroken))[8:]


@pytest.mark.parametrize("folder_exists", [False, True])
def test_true_needs_a_checkpoint(folder_exists):
    if folder_exists:
        crashed(2)
    with pytest.raises(ValueError, match="no checkpoint"):
        make_trainer().train(True)


@pytest.mark.parametrize("folder_exists", [False, True])
def test_auto_starts_afresh_without_a_checkpoint(folder_exists):
    if folder_exists:
        crashed(2)
    assert outcome(trained(resume="auto")) == outcome(trained("unbroken"))


@pytest.mark.parametrize("resume", [None, False])
def test_without_a_resume_a_used_folder_gets_a_new_run(resume):
    trained(save_steps=5)
    assert recorded(resume=resume, max_steps=2).steps("on_step_end") == [1, 2]
    assert checkpoints() == [2]


def test_everything_is_loaded_before_on_train_begin():
    seen = []

    def note(state, control, model, optimizer, lr_scheduler, **_):
        adam = optimizer.state_dict()["state"]["w"]
        seen.append(
            [
                *(state.global_step, state.epoch, len(state.log_history), counter.count),
                *(*model.params["w"], *adam["mean"], *lr_scheduler.get_last_lr()),
                *(random.random(), np.random.random()),
            ]
        )

    counter, arguments = Counter(), {"save_steps": 3, "logging_steps": 1}
    crashed(3, callbacks=[counter, on("on_step_end", shake), on("on_save", note)], **arguments)
    counter = Counter()
    trained(resume=True, callbacks=[counter, on("on_train_begin", note)], **arguments)
    assert seen[0] == seen[1]


def test_the_length_is_recomputed_from_the_new_arguments():
    trained(num_train_epochs=1)
    state = trained(resume="auto", num_train_epochs=2.5).state
    assert (state.global_step, state.max_steps, state.num_train_epochs) == (13, 13, 3)


@pytest.mark.parametrize("strategy", ["steps", "epoch", "best"])
@pytest.mark.parametrize("first", [3, 5])
def test_a_finished_run_made_longer_equals_one_that_was_long_from_the_start(first, strategy):
    arguments = {
        "lr_scheduler_type": "constant",
        "eval_strategy": "epoch",
        "metric_for_best_model": "loss",
        "save_strategy": strategy,
    }
    trained(max_steps=first, **arguments)
    longer = trained(resume="auto", max_steps=12, **arguments)
    assert weights(longer) == weights(trained("unbroken", max_steps=12, **arguments))


def test_a_run_that_is_made_longer_after_an_epoch_was_cut_short_takes_every_step():
    trained(max_steps=3, save_strategy="epoch")
    longer = recorded(resume="auto", num_train_epochs=2, save_strategy="epoch")
    assert longer.steps("on_epoch_end") == [5, 10]


def test_the_schedule_follows_the_new_length():
    trained(max_steps=2, logging_steps=1)
    rates = logged(trained(resume=True, max_steps=4, logging_steps=1), "learning_rate")
    assert rates == pytest.approx({1: 0.1, 2: 0.05, 3: 0.05, 4: 0.025})


def test_a_changed_learning_rate_takes_effect_and_is_logged(caplog):
    arguments = {"lr_scheduler_type": "constant", "logging_steps": 1, "max_steps": 2}
    crashed(1, save_steps=1, **arguments)
    resumed = trained(resume=True, learning_rate=0.5, save_steps=1, **arguments)
    assert logged(resumed, "learning_rate") == {1: 0.1, 2: 0.5}
    assert any("learning_rate" in text for text in caplog.messages)


@pytest.mark.parametrize("name", ["logging_steps", "eval_steps", "save_steps"])
def test_an_interval_stays_as_saved_with_a_warning(name, warnings_logged):
    arguments = {"eval_strategy": "steps", "logging_steps": 5, "eval_steps": 5, "save_steps": 5}
    crashed(5, **arguments)
    resumed = trained(resume=True, **{**arguments, name: 2})
    [warning] = warnings_logged()
    assert name in warning
    assert getattr(resumed.state, name) == 5
    steps = [list(logged(resumed, "loss")), list(logged(resumed, "eval_loss")), checkpoints()]
    assert steps == [[5, 10, 15]] * 3


@pytest.mark.parametrize(
    ("changed", "warnings"), [({"save_steps": 5}, 0), ({"max_steps": 20}, 1)], ids=str
)
def test_an_interval_is_compared_once_resolved(changed, warnings, warnings_logged):
    arguments = {"max_steps": 10, "save_steps": 0.5}
    crashed(5, **arguments)
    assert trained(resume=True, **{**arguments, **changed}).state.save_steps == 5
    assert len(warnings_logged()) == warnings


@pytest.mark.parametrize(
    ("mode", "pending"), [(None, ["on_save"]), (True, []), (False, [])], ids=str
)
def test_a_run_saved_inside_an_epoch_repeats_the_begin_hooks_and_what_was_pending(mode, pending):
    arguments = {"save_steps": 7, "eval_on_start": True, RESTORE: mode}
    crashed(7, **arguments)
    calls = recorded(resume=True, **arguments).calls[1:]
    expected = ["on_train_begin", "on_epoch_begin", *pending, "on_step_begin"]
    assert [(call.hook, call.step) for call in calls[: len(expected)]] == [(h, 7) for h in expected]


@pytest.mark.parametrize(
    ("strategy", "expected"),
    [
        ("steps", ["epoch_begin", "save", "epoch_end", "prediction_step", "log", "evaluate"]),
        ("epoch", ["save"]),
    ],
)
def test_an_epochs_end_runs_on_resume_only_if_it_came_after_the_save(strategy, expected):
    arguments = {"save_strategy": strategy, "save_steps": 5, "eval_strategy": "epoch"}
    crashed(5, **arguments)
    hooks = [hook.removeprefix("on_") for hook in recorded(resume=True, **arguments).hooks()]
    assert hooks[2 : hooks.index("step_begin")] == [*expected, "epoch_begin"]


def test_a_repeated_on_save_counts_once_in_exported_state():
    class CountingSaves(Counter):
        on_save, on_step_end = Counter.on_step_end, lambda *_, **__: None

    crashed(7, callbacks=[CountingSaves], save_steps=5)
    counter = CountingSaves()
    trained(resume=True, callbacks=[counter], save_steps=5)
    assert counter.count == 3


def test_a_rotation_that_was_pending_is_done_before_the_repeated_on_save():
    trained(max_steps=3, save_steps=1)
    seen = []
    noting = on("on_save", lambda *_, **__: seen.append(checkpoints()))
    trained(resume=True, max_steps=3, save_steps=1, save_total_limit=2, callbacks=[noting])
    assert seen == [[2, 3]]


@pytest.mark.parametrize("mode", [None, True, False])
def test_an_epoch_stop_that_was_pending_at_the_save_holds(mode):
    leaving = setting("should_epoch_stop", "on_step_end", 2)
    crashed(2, "on_save", callbacks=[leaving], save_steps=2)
    assert recorded(resume=True, **{RESTORE: mode}).steps("on_epoch_end") == [2, 7, 12]


def test_ignore_data_skip_starts_the_epochs_data_afresh():
    unbroken = batches_seen(save_steps=7)
    rest = batches_seen(resume="run/checkpoint-7", save_steps=7, ignore_data_skip=True)
    assert rest == unbroken[5:13]


@pytest.mark.parametrize(
    ("changed", "values"),
    [
        ({"seed": 7}, "42.*7"),
        ({"per_device_train_batch_size": 5}, "2.*5"),
        ({"gradient_accumulation_steps": 3}, "2.*6"),
        ({"trainer": {"train_dataset": rows(12)}}, "10.*12"),
    ],
    ids=["seed", "batch size", "accumulation", "rows"],
)
def test_other_data_is_refused_with_both_values_and_a_remedy_that_works(changed, values):
    crashed(1, save_steps=1, max_steps=4)
    with pytest.raises(ResumeError, match=f"checkpoint-1.*{values}.*ignore_data_skip"):
        trained(resume=True, max_steps=4, **changed)
    resumed = trained(resume=True, max_steps=4, ignore_data_skip=True, **changed)
    assert resumed.state.global_step == 4


@pytest.mark.parametrize("mode", [None, True, False])
@pytest.mark.parametrize("save_steps", [3, 500], ids=["checkpoint", "no checkpoint"])
@pytest.mark.parametrize(("resume", "last_step"), [("auto", 3), (True, 15)])
def test_a_callbacks_stop_holds_only_under_auto(resume, last_step, save_steps, mode):
    arguments = {"save_steps": save_steps, RESTORE: mode}
    trained(callbacks=[stopping_at(3)], **arguments)
    assert trained(resume=resume, **arguments).state.global_step == last_step


def test_a_stopped_run_goes_on_from_a_folder():
    trained(callbacks=[stopping_at(3)], save_steps=3)
    resumed = trained(resume="run/checkpoint-3", save_steps=3)
    assert weights(resumed) == weights(trained("unbroken"))


@pytest.mark.parametrize("hook", ["on_save", "on_epoch_end"])
def test_a_stop_that_came_after_the_last_checkpoint_holds_under_auto(hook):
    arguments = {"save_steps": 5, "callbacks": [setting("should_training_stop", hook, 5)]}
    trained(**arguments)
    assert trained(resume="auto", **arguments).state.global_step == 5


def test_a_stop_by_early_stopping_at_the_last_step_holds_when_the_run_is_made_longer():
    values = [2, 1, 3, 4]
    scored(values, max_steps=2, callbacks=[EarlyStoppingCallback]).train()
    assert scored(values, callbacks=[EarlyStoppingCallback]).train("auto").global_step == 2


@pytest.mark.parametrize("max_steps", [3, 2])
@pytest.mark.parametrize("resume", [True, "auto"])
def test_a_finished_run_is_restored_and_takes_no_step(resume, max_steps):
    first = make_trainer(max_steps=3, callbacks=[Counter])
    loss = first.train().training_loss
    counter, recorder = Counter(), Recorder()
    again = make_trainer(max_steps=max_steps, callbacks=[counter, recorder])
    assert again.train(resume)[:2] == (3, loss)
    assert (weights(again), counter.count) == (weights(first), 3)
    assert [hook.removeprefix("on_") for hook in recorder.hooks()[1:]] == [
        *["train_begin", "epoch_begin", "save", "epoch_end", "log", "train_end"]
    ]


def test_a_finished_run_that_kept_only_its_best_model_takes_no_step_and_loads_it():
    arguments = {"save_total_limit": 1, "load_best_model_at_end": True}
    first, recorder = scored([1, 3, 2], **arguments), Recorder()
    first.train()
    again = scored([1, 3, 2], callbacks=[recorder], **arguments)
    again.train("auto")
    assert (recorder.steps("on_step_end"), weights(again)) == ([], weights(first))


def test_a_finished_run_shows_its_stop_flag_cleared_in_on_train_begin():
    trained(max_steps=2)
    [call] = recorded(resume=True, max_steps=2, **{RESTORE: True}).of("on_train_begin")
    assert "should_training_stop" not in call.flags


def halve_weights(model, **_):
    model.params["w"] *= 0.5


def halve_rate(optimizer, **_):
    optimizer.param_groups[0]["lr"] *= 0.5


BEGIN_ACTIONS = {
    "weights": halve_weights,
    "optimizer": halve_rate,
    "scheduler": lambda lr_scheduler, **_: lr_scheduler.step(),
    "exported": lambda counter, **_: setattr(counter, "count", counter.count + 100),
    "random": lambda **_: (random.random(), np.random.random()),
    "control": lambda control, state, **_: setattr(
        control, "should_epoch_stop", state.global_step == 7
    ),
    "history": lambda state, **_: state.log_history.append({"began": state.global_step}),
}


@pytest.mark.parametrize("hook", ["on_train_begin", "on_epoch_begin"])
@pytest.mark.parametrize("action", BEGIN_ACTIONS)
def test_what_a_repeated_begin_hook_does_is_undone_and_stays_out_of_the_history(hook, action):
    def make(folder, *extra):
        def act(state, control, **keywords):
            BEGIN_ACTIONS[action](state=state, control=control, counter=counter, **keywords)

        counter = Counter()
        callbacks = [counter, on(hook, act), on("on_step_end", shake), *extra]
        schedule = "constant" if action == "optimizer" else "linear"
        return make_trainer(folder, callbacks=callbacks, save_steps=7, lr_scheduler_type=schedule)

    with pytest.raises(Crash):
        make("run", CrashAt(9)).train()
    resumed, unbroken = make("run"), make("unbroken")
    resumed.train("auto")
    unbroken.train()
    assert outcome(resumed) == outcome(unbroken)
    assert list(Run("run").events()) == list(Run("unbroken").events())


def test_early_stopping_goes_on_counting_after_a_crash():
    def make(*extra):
        return scored(
            [1.0, 0.9, 0.95, 0.96, 0.97, 0.1],
            greater_is_better=False,
            callbacks=[EarlyStoppingCallback(3), *extra],
        )

    with pytest.raises(Crash):
        make(CrashAt(4, "on_step_begin")).train()
    assert make().train("auto").global_step == 5


@pytest.mark.parametrize("moved", [False, True])
def test_the_best_model_from_before_a_crash_stays_the_best(moved):
    arguments = {"greater_is_better": False, "load_best_model_at_end": True}
    first = scored([0.2, 0.5], callbacks=[CrashAt(1, "on_step_begin")], **arguments)
    with pytest.raises(Crash):
        first.train()
    folder = shutil.move("run", "moved") if moved else "run"
    resumed = scored([0.2, 0.5], folder=folder, **arguments)
    assert resumed.train("auto").global_step == 2
    assert (resumed.state.best_metric, weights(resumed)) == (0.2, weights(first))


def test_the_trainer_that_crashed_can_resume_itself():
    counter = Counter()
    trainer = crashed(9, callbacks=[counter], save_steps=4)
    trainer.remove_callback(CrashAt)
    trainer.train("auto")
    assert (outcome(trainer), counter.count) == (outcome(trained("unbroken")), 15)


@pytest.mark.parametrize("value", [1, 1.0, 2])
def test_a_begin_hooks_edit_of_a_log_is_undone_and_later_edits_are_recorded(value):
    def write(step, value):
        def edit(state, control, **_):
            if state.global_step == step:
                state.log_history[0]["mark"] = value

        return edit

    def trained(*callbacks):
        marks = [on("on_step_end", write(2, 1)), on("on_train_begin", write(4, value))]
        arguments = {"max_steps": 8, "save_steps": 4, "logging_steps": 1}
        (trainer := make_trainer(callbacks=[*marks, *callbacks], **arguments)).train("auto")
        return trainer

    def check(state, control, **_):
        assert repr(state.log_history[0]["mark"]) == "1"

    with pytest.raises(Crash):
        trained(CrashAt(5))
    trained(on("on_step_begin", check), on("on_step_end", write(8, "late")))

    assert Run("run").metrics()[0]["mark"] == "late"
