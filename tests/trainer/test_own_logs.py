"""`control.log`, and the warning of values that a hook adds to `logs` in vain."""

import csv
from pathlib import Path

import pytest

import orchestra
from orchestra import Run, TrainerCallback, TrainerControl
from orchestra.errors import UnstorableError
from tests.support.toys import Crash, CrashAt, make_trainer, on

HOOKS = [name for name in vars(TrainerCallback) if name.startswith("on_")]
IN_TRAINING = [name for name in HOOKS if name not in ("on_init_end", "on_predict")]
OFTEN = {"max_steps": 7, "logging_steps": 2, "save_steps": 2, "eval_steps": 3}


def logging_in(*hooks):
    def hook_of(name):
        return lambda self, args, state, control: control.log({name: state.global_step})

    return type("Logging", (TrainerCallback,), {name: hook_of(name) for name in hooks})()


def trained(folder, *callbacks, **arguments):
    trainer = make_trainer(folder, callbacks=callbacks, eval_strategy="steps", **OFTEN, **arguments)
    trainer.train(resume_from_checkpoint="auto")
    return trainer


def steps_with(history, key):
    return [entry["step"] for entry in history if key in entry]


def untimed(history):
    timed = ("runtime", "per_second")
    return [{k: v for k, v in entry.items() if not k.endswith(timed)} for entry in history]


def tracked(folder):
    with Path(folder, "metrics.csv").open() as file:
        return untimed(csv.DictReader(file))


@pytest.mark.parametrize(
    ("hook", "steps"),
    [
        ("on_train_begin", [0]),
        ("on_epoch_begin", [0, 5]),
        ("on_step_begin", [1, 2, 3, 4, 5, 6, 7]),
        ("on_pre_optimizer_step", [1, 2, 3, 4, 5, 6, 7]),
        ("on_step_end", [1, 2, 3, 4, 5, 6, 7]),
        ("on_log", [2, 3, 4, 6, 6, 7]),
        ("on_evaluate", [3, 6]),
        ("on_save", [2, 4, 6, 7]),
        ("on_train_end", [7]),
    ],
)
def test_a_value_reaches_the_history_the_journal_and_a_tracker(hook, steps, warnings_logged):
    history = trained("run", logging_in(hook), report_to="csv").state.log_history
    assert steps_with(history, hook) == steps
    assert steps_with(history, "loss") == [2, 4, 6]
    assert Run("run").metrics() == history
    assert {int(row["step"]) for row in tracked("run") if row[f"train/{hook}"]} == set(steps)
    assert warnings_logged() == []


@pytest.mark.parametrize("crash", [(3, "on_step_end"), (4, "on_save"), (6, "on_evaluate")])
def test_a_resume_neither_loses_nor_repeats_a_value(crash):
    whole = trained("whole", logging_in(*IN_TRAINING), report_to="csv")
    with pytest.raises(Crash):
        trained("run", logging_in(*IN_TRAINING), CrashAt(*crash), report_to="csv")
    resumed = trained("run", logging_in(*IN_TRAINING), report_to="csv", on_divergence="raise")
    assert untimed(resumed.state.log_history) == untimed(whole.state.log_history)
    assert untimed(Run("run").metrics()) == untimed(whole.state.log_history)
    assert tracked("run") == tracked("whole")


def test_a_replay_of_the_same_callbacks_decides_the_same():
    def steer(state, control, **_):
        control.log(step_seen=state.global_step)
        control.should_save |= state.global_step == 3
        control.should_log |= state.global_step == 5

    trained("run", on("on_step_end", steer))
    assert Run("run").replay([on("on_step_end", steer)]).difference is None


def test_values_outlive_a_control_that_is_replaced():
    replacing = on("on_evaluate", lambda *_, **__: TrainerControl())
    history = trained("run", logging_in("on_evaluate"), replacing).state.log_history
    assert steps_with(history, "on_evaluate") == [3, 6]


def test_a_callback_logs_in_a_loop_of_ones_own():
    with orchestra.LiveRun("run", {}, callbacks=[logging_in("on_step_end")]) as run:
        for step in run.steps(3):
            run.log(loss=1 / step)
    assert steps_with(Run("run").metrics(), "on_step_end") == [1, 2, 3]


def test_a_value_that_cannot_be_stored_fails_in_the_hook():
    with pytest.raises(UnstorableError, match="handle"):
        TrainerControl().log(handle=object())


def test_a_late_on_save_is_told_that_its_values_are_discarded(warnings_logged):
    history = trained("run", logging_in("on_save"), save_async=True).state.log_history
    [warning] = warnings_logged()
    assert "logged" in warning
    assert steps_with(history, "on_save") == []


@pytest.mark.parametrize(("hook", "keyword"), [("on_log", "logs"), ("on_evaluate", "metrics")])
def test_a_value_added_in_vain_is_named_once_with_the_remedy(hook, keyword, warnings_logged):
    trained("run", on(hook, lambda *_, **keywords: keywords[keyword].update(mine=1)))
    [warning] = warnings_logged()
    assert warning.startswith(f"{hook} added 'mine' to its {keyword}")
    assert "control.log({'mine': value})" in warning


def test_edits_that_have_their_effect_are_no_cause_for_a_warning(warnings_logged):
    def edit(state, control, logs, **_):
        logs.pop("total_flos", None)
        logs["epoch"] = round(logs["epoch"])
        logs["both"] = logs["by_hand"] = state.log_history[-1]["by_hand"] = 1
        control.log(both=1)

    scoring = on("on_evaluate", lambda *_, metrics, **__: metrics.update(eval_score=0.5))
    trainer = trained("run", on("on_log", edit), scoring, metric_for_best_model="score")
    assert trainer.state.best_metric == 0.5
    assert warnings_logged() == []
