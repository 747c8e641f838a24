"""Cases in which other trainers resume, stop or rotate wrongly."""

import math

import numpy as np
import pytest
import torch

import orchestra
from orchestra import EarlyStoppingCallback, Run, TrainerState
from orchestra.dataset import GeneratorDataset
from orchestra.events import Logged, StepEnded
from tests.resume.jobs import Counter, build, outcome
from tests.support.toys import Crash, CrashAt, make_trainer, on, rows, saves, scripted_metric

BY_SCORE = {
    "eval_strategy": "steps",
    "eval_steps": 1,
    "save_steps": 1,
    "metric_for_best_model": "score",
    "greater_is_better": False,
}


def rows_of_each_step(resume=None, **arguments):
    steps, pending = [], []

    def collate(batch):
        pending.extend(row["id"] for row in batch)
        return {key: np.array([row[key] for row in batch]) for key in ("x", "labels")}

    def end_step(state, control, **_):
        steps.append(pending.copy())
        pending.clear()

    data = [{**row, "id": index} for index, row in enumerate(rows(10))]
    make_trainer(
        callbacks=[on("on_step_end", end_step)],
        trainer={"train_dataset": data, "data_collator": collate},
        save_steps=1,
        **arguments,
    ).train(resume)
    return steps


def crashed(trainer):
    with pytest.raises(Crash):
        trainer.train()


def test_the_rows_after_each_checkpoint_are_those_of_the_unbroken_run():
    unbroken = rows_of_each_step()
    assert len(unbroken) == 15
    assert unbroken[:5] != unbroken[5:10]

    for step in range(1, 16):
        assert rows_of_each_step(f"run/checkpoint-{step}") == unbroken[step:]


def test_accumulation_can_be_traded_for_batch_size():
    unbroken = rows_of_each_step(per_device_train_batch_size=1, gradient_accumulation_steps=4)

    for step in (4, 3, 1):
        resumed = rows_of_each_step(f"run/checkpoint-{step}", per_device_train_batch_size=4)
        assert resumed == unbroken[step:]


@pytest.mark.parametrize(("before", "after"), [(0, 0), (0, 2), (2, 0), (2, 2)])
def test_noise_in_getitem_and_dropout_resume_bit_for_bit_under_any_workers(before, after):
    def trainer(workers):
        arguments = {"max_steps": 8, "save_steps": 3, "per_device_train_batch_size": 2}
        job = {"backend": "torch", "data": "getitem", "rows": 20, "dropout": 0.5, "callbacks": []}
        built = build({**job, "args": arguments}, "run")
        built.train_dataset = GeneratorDataset(built.train_dataset, num_parallel_workers=workers)
        return built

    unbroken = trainer(before)
    unbroken.train()
    expected, resumed = outcome(unbroken), trainer(after)

    resumed.train("run/checkpoint-3")

    assert outcome(resumed) == expected


@pytest.mark.parametrize("cut_by", ["scheduler", "callback"])
def test_a_rate_that_is_cut_at_a_later_epoch_is_cut_after_a_resume_too(cut_by):
    def cut(state, control, optimizer, **_):
        if state.epoch == 4 and cut_by == "callback":
            optimizer.param_groups[0]["lr"] /= 10

    def rates(resume):
        job = {"backend": "torch", "data": "list", "rows": 4, "dropout": 0, "callbacks": []}
        model = build({**job, "args": {"per_device_train_batch_size": 2}}, "unused")
        optimizer = torch.optim.SGD(model.model.parameters(), lr=0.1)
        scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [8] * (cut_by == "scheduler"))
        make_trainer(
            callbacks=[on("on_epoch_begin", cut)],
            trainer={
                "model": model.model,
                "train_dataset": model.train_dataset,
                "optimizers": (optimizer, scheduler),
            },
            num_train_epochs=6,
            save_steps=1,
        ).train(resume)
        return [event.learning_rate for event in Run("run").events(StepEnded)]

    unbroken = rates(None)

    assert unbroken == pytest.approx([0.1] * 8 + [0.01] * 4)
    assert rates("run/checkpoint-9") == unbroken
    assert rates("run/checkpoint-4") == unbroken


def test_early_stopping_remembers_its_counter_without_being_asked():
    def trainer(*callbacks):
        made = make_trainer(callbacks=[EarlyStoppingCallback(3), *callbacks], **BY_SCORE)
        return scripted_metric(made, [1.0, 0.9, 0.95, 0.96, 0.97, *[1.0] * 10])

    crashed(trainer(CrashAt(4, "on_step_begin")))

    assert trainer().train("auto").global_step == 5


def test_two_callbacks_of_one_class_each_get_their_own_newest_state():
    before = [Counter(1), Counter(100)]
    crashed(make_trainer(callbacks=[*before, CrashAt(3, "on_step_begin")], save_steps=1))
    after = [Counter(1), Counter(100)]

    crashed_again = make_trainer(callbacks=[*after, CrashAt(3, "on_step_begin")], save_steps=1)
    with pytest.raises(Crash):
        crashed_again.train("auto")

    assert [each.counts for each in after] == [each.counts for each in before]
    assert [each.counts.total() for each in after] == [8, 800]


def test_the_best_model_from_before_a_crash_stays_the_best():
    def trainer(*callbacks):
        arguments = {**BY_SCORE, "load_best_model_at_end": True, "save_total_limit": 1}
        made = make_trainer(callbacks=callbacks, max_steps=4, **arguments)
        return scripted_metric(made, [0.4, 0.2, 0.5, 0.5])

    first = trainer(CrashAt(2, "on_step_begin"))
    crashed(first)
    resumed = trainer()

    resumed.train("auto")

    assert (resumed.state.best_metric, resumed.state.best_global_step) == (0.2, 2)
    assert resumed.model.params["w"].tolist() == first.model.params["w"].tolist()


def test_logs_between_the_last_save_and_a_crash_show_once_and_in_order():
    arguments = {"max_steps": 200, "logging_steps": 10, "save_steps": 100}
    crashed(make_trainer(callbacks=[CrashAt(150, "on_step_begin")], **arguments))

    make_trainer(**arguments).train("auto")

    assert [log["step"] for log in Run("run").metrics() if "loss" in log] == [*range(10, 201, 10)]
    assert [event.step for event in Run("run").abandoned_events(Logged)] == [*range(110, 151, 10)]


def test_nan_is_never_the_best():
    trainer = scripted_metric(make_trainer(max_steps=3, **BY_SCORE), [math.nan, 0.9, 0.5])

    trainer.train()

    assert (trainer.state.best_metric, trainer.state.best_global_step) == (0.5, 3)
    assert TrainerState.load_from_json("run/checkpoint-1/trainer_state.json").best_metric is None


def test_a_misspelt_metric_fails_at_the_first_evaluation_and_lists_the_names():
    trainer = make_trainer(**{**BY_SCORE, "metric_for_best_model": "scoer"})

    with pytest.raises(KeyError, match=r"eval_scoer.*eval_loss.*Did you mean 'eval_score'"):
        scripted_metric(trainer, [1.0]).train()

    assert trainer.state.global_step == 1


def test_early_stopping_follows_evaluations_however_rare_the_saves():
    arguments = {**BY_SCORE, "eval_steps": 2, "save_steps": 200, "max_steps": 400}
    trainer = make_trainer(callbacks=[EarlyStoppingCallback(1)], **arguments)

    assert scripted_metric(trainer, range(400)).train().global_step == 4
    assert saves() == ["resume-4"]


def test_a_new_run_neither_mixes_with_an_older_one_nor_loses_it(warnings_logged):
    make_trainer(max_steps=70, save_steps=10, save_total_limit=3).train()
    old_history = list(Run("run").events())

    make_trainer(max_steps=10, save_steps=10, save_total_limit=3).train()

    assert saves() == ["checkpoint-10"]
    assert saves("run/previous/001") == ["checkpoint-50", "checkpoint-60", "checkpoint-70"]
    assert list(Run("run/previous/001").events()) == old_history
    assert "previous/001" in warnings_logged()[-1]


def test_a_stop_that_was_asked_for_on_the_last_step_outlasts_a_longer_max_steps():
    def stop(state, control, **_):
        control.should_training_stop = True

    make_trainer(max_steps=1, callbacks=[on("on_step_end", stop)]).train()

    assert make_trainer(max_steps=9).train("auto").global_step == 1


@pytest.mark.parametrize("strategy", ["steps", "epoch"])
def test_a_finished_run_made_longer_equals_one_that_was_that_long(strategy):
    arguments = {"lr_scheduler_type": "constant", "save_strategy": strategy}
    long = make_trainer("long", max_steps=12, **arguments)
    long.train()
    make_trainer(max_steps=7, **arguments).train()

    extended = make_trainer(max_steps=12, **arguments)
    extended.train(resume_from_checkpoint="auto")

    assert list(Run("run").events(StepEnded)) == list(Run("long").events(StepEnded))
    assert extended.model.params["w"].tolist() == long.model.params["w"].tolist()
    [change] = Run("run").events(orchestra.events.ArgumentsChanged)
    assert change.changes == {"max_steps": [7, 12]}
