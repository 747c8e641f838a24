import ast

import numpy as np
import pytest

from orchestra import (
    PrinterCallback,
    ProgressCallback,
    TrainerControl,
    TrainerState,
    TrainingArguments,
)
from tests.support.toys import make_trainer, on
from tests.trainer.parts import Recorder, logged, numbered, spy_model

SPEEDS = ("runtime", "samples_per_second", "steps_per_second")


def spied(count, **arguments):
    """Train on numbered rows. Return the trainer, its output and the labels of each batch."""
    batches = []
    parts = {"model": spy_model(batches), "train_dataset": numbered(count)}
    trainer = make_trainer(trainer=parts, **arguments)
    return trainer, trainer.train(), batches


def test_each_kind_of_log_has_exactly_its_keys():
    recorder = Recorder()
    make_trainer(callbacks=[recorder], max_steps=1, logging_steps=1, eval_strategy="steps").train()
    assert [set(call.keywords["logs"]) for call in recorder.of("on_log")] == [
        {"epoch", "loss", "grad_norm", "learning_rate"},
        {"epoch", "eval_loss", *(f"eval_{name}" for name in SPEEDS)},
        {"epoch", "train_loss", "total_flos", *(f"train_{name}" for name in SPEEDS)},
    ]


def test_the_history_has_a_copy_of_each_log_with_its_step_before_on_log():
    seen = []

    def note(state, control, logs, **_):
        seen.append(({**logs, "step": state.global_step}, dict(state.log_history[-1])))
        logs["added"] = 1

    trainer = make_trainer(callbacks=[on("on_log", note)], logging_steps=6)
    trainer.train()
    given, newest = map(list, zip(*seen, strict=True))
    assert given == newest == trainer.state.log_history
    assert logged(trainer, "epoch") == pytest.approx({6: 1.2, 12: 2.4, 15: 3})


def test_what_a_callback_adds_to_a_log_reaches_later_callbacks():
    recorder, adding = Recorder(), on("on_log", lambda *_, logs, **__: logs.update(added=1))
    make_trainer(callbacks=[adding, recorder], max_steps=1).train()
    assert recorder.of("on_log")[0].keywords["logs"]["added"] == 1


def test_the_loss_is_the_mean_over_the_steps_since_the_last_log():
    trainer, _, batches = spied(9, logging_steps=4, logging_first_step=True, max_steps=8)
    losses = [np.mean(batch) for batch in batches]
    expected = {1: losses[0], 4: np.mean(losses[1:4]), 8: np.mean(losses[4:])}
    assert logged(trainer, "loss") == pytest.approx(expected)


def test_a_steps_loss_weighs_its_batches_by_their_rows():
    trainer, _, batches = spied(
        4, per_device_train_batch_size=3, gradient_accumulation_steps=2, logging_steps=1
    )
    assert list(map(len, batches)) == [3, 1] * 3
    assert logged(trainer, "loss") == pytest.approx({1: 1.5, 2: 1.5, 3: 1.5})


@pytest.mark.parametrize(
    ("arguments", "factors"),
    [
        ({}, [1, 0.8, 0.6, 0.4, 0.2]),
        ({"warmup_steps": 2}, [0, 0.5, 1, 2 / 3, 1 / 3]),
        ({"warmup_steps": 5}, [0, 0.2, 0.4, 0.6, 0.8]),
        ({"warmup_steps": 10}, [0, 0.1, 0.2, 0.3, 0.4]),
        ({"warmup_steps": 2, "lr_scheduler_type": "constant"}, [1] * 5),
    ],
    ids=str,
)
def test_the_logged_rate_follows_the_schedule_and_is_the_one_the_step_used(arguments, factors):
    trainer, _, _ = spied(10, max_steps=5, logging_steps=1, max_grad_norm=0, **arguments)
    rates = [0.1 * factor for factor in factors]
    assert list(logged(trainer, "learning_rate").values()) == pytest.approx(rates)
    # Under a constant gradient, Adam moves a weight by the rate at each step.
    assert trainer.model.params["w"] == pytest.approx([-sum(rates)])


def test_the_summary_is_always_logged_and_returned_with_the_mean_step_loss():
    trainer, output, batches = spied(9, logging_strategy="no", max_steps=7)
    [summary] = trainer.state.log_history
    assert output._fields == ("global_step", "training_loss", "metrics")
    assert output.global_step == 7
    assert output.training_loss == pytest.approx(np.mean([np.mean(batch) for batch in batches]))
    assert {**output.metrics, "step": 7} == summary
    assert summary["train_loss"] == output.training_loss


@pytest.mark.parametrize("display", [PrinterCallback, ProgressCallback])
def test_a_display_prints_one_rounded_line_without_flos_and_leaves_the_log_alone(display, capsys):
    logs = {"loss": 0.123456, "learning_rate": 4.44444e-05, "rows": 123456, "total_flos": 1.0}
    given = dict(logs)
    display().on_log(TrainingArguments(), TrainerState(), TrainerControl(), logs=given)
    [line] = capsys.readouterr().out.splitlines()
    shown = {key: float(value) for key, value in ast.literal_eval(line).items()}
    assert shown == {"loss": 0.1235, "learning_rate": 4.444e-05, "rows": 123456}
    assert given == logs


@pytest.mark.parametrize("quiet", [False, True])
def test_every_log_is_shown_and_only_the_progress_callback_has_a_bar(quiet, capsys):
    make_trainer(disable_tqdm=quiet, logging_steps=5, eval_strategy="epoch").train()
    out, err = capsys.readouterr()
    assert [type(ast.literal_eval(line)) for line in out.splitlines()] == [dict] * 7
    assert ("15/15" in err) != quiet
