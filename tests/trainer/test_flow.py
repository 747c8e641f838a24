"""How long a run is, when it logs, evaluates and saves, and how it stops."""

import pytest

from orchestra import DefaultFlowCallback, TrainerControl, TrainerState, TrainingArguments
from tests.support.toys import make_trainer, rows
from tests.trainer.parts import FLAGS, Recorder, checkpoints, logged, recorded, setting, weights


@pytest.mark.parametrize(
    ("arguments", "max_steps", "epochs"),
    [
        ({}, 15, 3),
        ({"num_train_epochs": 1.3}, 7, 2),
        ({"num_train_epochs": 0.1}, 1, 1),
        ({"gradient_accumulation_steps": 2}, 9, 3),
        ({"gradient_accumulation_steps": 8}, 3, 3),
        ({"max_steps": 11, "num_train_epochs": 1}, 11, 3),
        ({"max_steps": 4, "gradient_accumulation_steps": 2}, 4, 2),
        ({"max_steps": 0}, 15, 3),
    ],
    ids=str,
)
def test_the_length_follows_from_the_arguments(arguments, max_steps, epochs):
    trainer = make_trainer(**arguments)
    output = trainer.train()
    lengths = (trainer.state.max_steps, trainer.state.num_train_epochs)
    assert lengths == (max_steps, epochs)
    assert list(map(type, lengths)) == [int, int]
    assert output.global_step == max_steps


def test_an_epochs_last_step_takes_the_remaining_batches_and_borrows_none():
    recorder = recorded(gradient_accumulation_steps=3, num_train_epochs=2)
    assert recorder.steps("on_substep_end") == [0, 0, 1, 2, 2, 3]
    assert [call.epoch for call in recorder.of("on_step_end")] == pytest.approx([0.6, 1, 1.6, 2])


def test_a_second_train_starts_from_a_fresh_state():
    recorder = Recorder()
    trainer = make_trainer(callbacks=[recorder], max_steps=2, logging_steps=1)
    trainer.train()
    trainer.train()
    assert recorder.steps("on_step_end") == [1, 2, 1, 2]
    assert [log["step"] for log in trainer.state.log_history] == [1, 2, 2]


@pytest.mark.parametrize(
    ("arguments", "steps"),
    [
        ({"logging_steps": 4}, [4, 8, 12]),
        ({"logging_steps": 6, "logging_first_step": True}, [1, 6, 12]),
        ({"logging_strategy": "epoch", "logging_steps": 1}, [5, 10, 15]),
        ({"logging_strategy": "epoch", "logging_first_step": True}, [1, 5, 10, 15]),
        ({"logging_strategy": "no", "logging_steps": 1}, []),
        ({"logging_strategy": "no", "logging_first_step": True}, [1]),
    ],
    ids=str,
)
def test_logs_come_when_the_strategy_says(arguments, steps):
    trainer = make_trainer(**arguments)
    trainer.train()
    assert list(logged(trainer, "loss")) == steps


@pytest.mark.parametrize(
    ("arguments", "steps"),
    [
        ({"eval_strategy": "steps", "eval_steps": 4}, [4, 8, 12]),  # and none at the last step
        ({"eval_strategy": "steps", "eval_steps": 4, "eval_delay": 8}, [8, 12]),
        ({"eval_strategy": "steps", "eval_steps": 4, "eval_delay": 9}, [12]),
        ({"eval_strategy": "epoch"}, [5, 10, 15]),
        ({"eval_strategy": "epoch", "eval_delay": 2}, [10, 15]),
        ({"eval_strategy": "epoch", "eval_delay": 2.5}, [15]),
        ({"eval_strategy": "no", "eval_steps": 1}, []),
        ({"eval_on_start": True}, [0]),
    ],
    ids=str,
)
def test_evaluations_come_when_the_strategy_says(arguments, steps):
    assert recorded(**arguments).steps("on_evaluate") == steps


@pytest.mark.parametrize(
    ("arguments", "steps"),
    [
        ({}, [15]),
        ({"save_steps": 6}, [6, 12, 15]),
        ({"save_steps": 5}, [5, 10, 15]),
        ({"save_strategy": "epoch", "max_steps": 7}, [5, 7]),
        ({"save_strategy": "no", "save_steps": 1}, []),
    ],
    ids=str,
)
def test_saves_come_when_the_strategy_says(arguments, steps):
    assert recorded(**arguments).steps("on_save") == checkpoints() == steps


def test_saving_by_epoch_shows_its_flag_once_in_a_run_that_ends_inside_an_epoch():
    calls = recorded(max_steps=2, save_strategy="epoch").calls
    assert [call.hook for call in calls if "should_save" in call.flags] == ["on_epoch_end"]


def test_user_callbacks_see_the_flow_flags_in_the_same_hook():
    recorder = recorded(max_steps=3, logging_steps=2, eval_strategy="steps", eval_steps=1)
    assert [call.flags for call in recorder.of("on_step_end")] == [
        {"should_evaluate"},
        {"should_evaluate", "should_log"},
        {"should_evaluate", "should_save", "should_training_stop"},
    ]


@pytest.mark.parametrize("hook", ["on_step_end", "on_epoch_end"])
def test_the_flow_callback_never_clears_a_flag(hook):
    control = TrainerControl(**dict.fromkeys(FLAGS, True))
    state = TrainerState(global_step=3, max_steps=9)
    getattr(DefaultFlowCallback(), hook)(TrainingArguments(), state, control)
    assert all(getattr(control, flag) for flag in FLAGS)


def test_evaluation_on_start_comes_between_train_begin_and_the_first_epoch():
    hooks = recorded(eval_on_start=True).hooks()[1:6]
    assert hooks == [
        "on_train_begin",
        "on_prediction_step",
        "on_log",
        "on_evaluate",
        "on_epoch_begin",
    ]


def test_a_log_needs_a_step_since_the_last_one():
    trainer = make_trainer(
        callbacks=[setting("should_log", "on_epoch_end")], logging_steps=5, max_steps=7
    )
    trainer.train()
    assert [log["step"] for log in trainer.state.log_history if "loss" in log] == [5, 7]


def test_a_log_can_ask_for_an_evaluation_and_that_for_a_save_of_the_same_step():
    chain = [setting("should_evaluate", "on_log", 4), setting("should_save", "on_evaluate")]
    recorder = recorded(callbacks=chain, logging_steps=4, save_strategy="no")
    assert recorder.steps("on_evaluate") == recorder.steps("on_save") == [4]


@pytest.mark.parametrize("hook", ["on_step_end", "on_log", "on_evaluate", "on_save"])
def test_a_stop_is_read_after_the_steps_log_evaluation_and_save(hook):
    recorder = recorded(
        callbacks=[setting("should_training_stop", hook, 2)],
        logging_steps=2,
        save_steps=2,
        eval_strategy="steps",
    )
    assert recorder.steps("on_step_end") == [1, 2]
    assert recorder.hooks()[-4:] == ["on_save", "on_epoch_end", "on_log", "on_train_end"]


@pytest.mark.parametrize(
    ("flag", "epoch_ends"), [("should_training_stop", [2]), ("should_epoch_stop", [2, 7, 12])]
)
def test_a_stopped_epoch_still_ends_and_no_epoch_is_added(flag, epoch_ends):
    recorder = recorded(callbacks=[setting(flag, "on_step_end", 2)], eval_strategy="epoch")
    assert recorder.steps("on_epoch_end") == recorder.steps("on_evaluate") == epoch_ends


def test_the_epoch_after_a_stopped_one_counts_from_its_own_index():
    recorder = recorded(callbacks=[setting("should_epoch_stop", "on_step_end", 2)])
    assert [call.epoch for call in recorder.of("on_step_end")[:3]] == pytest.approx([0.2, 0.4, 1.2])


@pytest.mark.parametrize("flag", ["should_training_stop", "should_epoch_stop"])
def test_a_stop_in_a_substep_leaves_the_step_untaken(flag):
    recorder = Recorder()
    trainer = make_trainer(
        callbacks=[setting(flag, "on_substep_end"), recorder],
        gradient_accumulation_steps=2,
        num_train_epochs=1,
    )
    assert trainer.train().global_step == 0
    assert recorder.hooks()[-4:] == ["on_substep_end", "on_epoch_end", "on_log", "on_train_end"]
    assert weights(trainer) == [0, 0]


@pytest.mark.parametrize("hook", ["on_train_begin", "on_epoch_begin", "on_step_begin"])
def test_a_stop_before_a_step_is_not_read_until_that_step_is_done(hook):
    assert recorded(callbacks=[setting("should_training_stop", hook)]).steps("on_step_end") == [1]


def test_a_stop_at_an_epochs_end_begins_no_other():
    recorder = recorded(callbacks=[setting("should_training_stop", "on_epoch_end")])
    assert recorder.steps("on_epoch_begin") == [0]


def test_stopping_by_callback_does_not_save():
    recorder = recorded(callbacks=[setting("should_training_stop", "on_step_end", 3)], save_steps=2)
    assert recorder.steps("on_save") == checkpoints() == [2]


def test_a_callback_can_ask_for_an_evaluation_that_the_arguments_do_not():
    recorder = recorded(
        callbacks=[setting("should_evaluate", "on_step_end", 3)], trainer={"eval_dataset": rows(9)}
    )
    assert recorder.steps("on_prediction_step") == [3, 3]
