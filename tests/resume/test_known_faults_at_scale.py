"""Cases in which other trainers stop or rotate wrongly, at the sizes at which that was seen."""

import os

from orchestra import EarlyStoppingCallback, Run
from tests.support.toys import make_trainer, saves, scripted_metric


def test_evaluating_every_1000_and_saving_every_100_000_still_stops_with_patience_1():
    trainer = make_trainer(
        callbacks=[EarlyStoppingCallback(1)],
        max_steps=200_000,
        eval_strategy="steps",
        eval_steps=1000,
        save_steps=100_000,
        metric_for_best_model="score",
        greater_is_better=False,
    )

    assert scripted_metric(trainer, range(200_000)).train().global_step == 2000
    assert (trainer.state.best_metric, saves()) == (999, ["resume-2000"])


def test_a_new_runs_checkpoint_100_stays_beside_an_older_runs_500_to_700():
    keeping_3 = {"save_steps": 100, "save_total_limit": 3}
    make_trainer(max_steps=700, **keeping_3).train()

    make_trainer(max_steps=100, **keeping_3).train()

    [kept_in] = os.scandir("run/previous")
    assert saves() == ["checkpoint-100"]
    assert saves(kept_in) == ["checkpoint-500", "checkpoint-600", "checkpoint-700"]
    assert [Run(each).state().global_step for each in ("run", kept_in)] == [100, 700]
    assert Run(kept_in).verify() == []
