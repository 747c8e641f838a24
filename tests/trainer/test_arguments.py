import pytest

from orchestra import IntervalStrategy, Trainer, TrainingArguments
from tests.support.toys import linear_model, make_trainer

DEFAULTS = {
    "output_dir": "trainer_output",
    "num_train_epochs": 3.0,
    "max_steps": -1,
    "per_device_train_batch_size": 8,
    "per_device_eval_batch_size": 8,
    "gradient_accumulation_steps": 1,
    "dataloader_drop_last": False,
    "seed": 42,
    "learning_rate": 5e-5,
    "weight_decay": 0.0,
    "adam_beta1": 0.9,
    "adam_beta2": 0.999,
    "adam_epsilon": 1e-8,
    "max_grad_norm": 1.0,
    "lr_scheduler_type": "linear",
    "warmup_steps": 0,
    "logging_strategy": "steps",
    "logging_steps": 500,
    "logging_first_step": False,
    "disable_tqdm": False,
    "report_to": "none",
    "eval_strategy": "no",
    "eval_steps": None,
    "eval_delay": 0,
    "eval_on_start": False,
    "save_strategy": "steps",
    "save_steps": 500,
    "save_total_limit": None,
    "load_best_model_at_end": False,
    "metric_for_best_model": None,
    "greater_is_better": None,
    "ignore_data_skip": False,
    "restore_callback_states_from_checkpoint": None,
}
STRATEGIES = ("logging_strategy", "eval_strategy", "save_strategy")
BEST_BY_STEPS = {"load_best_model_at_end": True, "eval_strategy": "steps"}


def test_defaults_are_those_of_transformers():
    args = TrainingArguments()
    assert {name: getattr(args, name) for name in DEFAULTS} == DEFAULTS


def test_a_trainer_without_arguments_gets_the_defaults():
    assert Trainer(linear_model()).args == TrainingArguments()


def test_only_the_folder_is_positional():
    assert TrainingArguments("elsewhere").output_dir == "elsewhere"
    with pytest.raises(TypeError):
        TrainingArguments("elsewhere", 2)


@pytest.mark.parametrize("report_to", ["none", [], None])
def test_each_way_of_reporting_to_nothing_trains(report_to):
    assert make_trainer(max_steps=1, report_to=report_to).train().global_step == 1


def test_interval_strategy_is_a_string_enum():
    assert {m.name: m for m in IntervalStrategy} == {"NO": "no", "STEPS": "steps", "EPOCH": "epoch"}


@pytest.mark.parametrize("name", STRATEGIES)
@pytest.mark.parametrize("given", ["epoch", IntervalStrategy.EPOCH], ids=["string", "member"])
def test_a_strategy_equals_both_its_string_and_its_member(name, given):
    strategy = getattr(TrainingArguments(**{name: given}), name)
    assert strategy == "epoch"
    assert strategy == IntervalStrategy.EPOCH


def test_the_save_strategy_may_be_best():
    assert TrainingArguments(save_strategy="best").save_strategy == "best"


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"eval_strategy": "steps"}, 7),
        ({"eval_strategy": "steps", "eval_steps": 3}, 3),
        ({"eval_strategy": "epoch"}, None),
    ],
)
def test_evaluation_by_steps_defaults_to_the_logging_interval(given, expected):
    assert TrainingArguments(logging_steps=7, **given).eval_steps == expected


def test_fractional_intervals_resolve_on_the_state_and_stay_on_the_arguments():
    fractions = {"logging_steps": 0.1, "eval_steps": 0.25, "save_steps": 0.6}
    trainer = make_trainer(eval_strategy="steps", **fractions)
    trainer.train()
    assert [getattr(trainer.state, name) for name in fractions] == [2, 4, 9]  # of 15 steps
    assert {name: getattr(trainer.args, name) for name in fractions} == fractions


@pytest.mark.parametrize(
    ("given", "metric", "greater_is_better"),
    [
        (BEST_BY_STEPS, "loss", False),
        ({**BEST_BY_STEPS, "metric_for_best_model": "f1"}, "f1", True),
        ({"metric_for_best_model": "eval_hinge_loss"}, "eval_hinge_loss", False),
        ({"metric_for_best_model": "loss_ratio"}, "loss_ratio", True),
        ({"metric_for_best_model": "wer", "greater_is_better": False}, "wer", False),
        ({"metric_for_best_model": "loss", "greater_is_better": True}, "loss", True),
    ],
)
def test_the_watched_metric_and_its_direction_have_defaults(given, metric, greater_is_better):
    args = TrainingArguments(**given)
    assert (args.metric_for_best_model, args.greater_is_better) == (metric, greater_is_better)


@pytest.mark.parametrize(
    ("given", "named"),
    [
        *[({name: "sometimes"}, name) for name in STRATEGIES],
        ({"logging_strategy": "best"}, "logging_strategy"),
        ({"eval_strategy": "best"}, "eval_strategy"),
        ({"logging_steps": 0}, "logging_steps"),
        ({"logging_steps": 1.5}, "logging_steps"),
        ({"eval_strategy": "steps", "eval_steps": 2.5}, "eval_steps"),
        ({"save_steps": 1.5}, "save_steps"),
        ({"load_best_model_at_end": True}, "eval_strategy"),
        ({**BEST_BY_STEPS, "save_strategy": "epoch"}, "save_strategy"),
        ({**BEST_BY_STEPS, "eval_steps": 2, "save_steps": 3}, "multiple"),
        ({**BEST_BY_STEPS, "eval_steps": 4, "save_steps": 2}, "multiple"),
        ({**BEST_BY_STEPS, "eval_steps": 0.2, "save_steps": 0.3}, "multiple"),
    ],
    ids=str,
)
def test_contradictory_arguments_are_refused(given, named):
    with pytest.raises(ValueError, match=named):
        TrainingArguments(**given)


@pytest.mark.parametrize(
    "given",
    [
        {"logging_strategy": "epoch", "logging_steps": 0},
        {"logging_steps": 2.0},
        {**BEST_BY_STEPS, "save_strategy": "best", "eval_steps": 7},
        {**BEST_BY_STEPS, "eval_steps": 2, "save_steps": 6},
        {**BEST_BY_STEPS, "eval_steps": 0.1, "save_steps": 0.3},
    ],
    ids=str,
)
def test_arguments_close_to_a_contradiction_are_kept(given):
    args = TrainingArguments(**given)
    assert {name: getattr(args, name) for name in given} == given


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({"eval_strategy": "steps", "trainer": {"eval_dataset": None}}, "eval_dataset"),
        ({"eval_strategy": "epoch", "trainer": {"eval_dataset": None}}, "eval_dataset"),
        ({"save_strategy": "best", "eval_strategy": "epoch"}, "metric_for_best_model"),
        ({"trainer": {"train_dataset": iter([{"labels": 0.0}])}}, "max_steps"),
    ],
)
def test_the_constructor_refuses_arguments_that_its_parts_cannot_serve(arguments, named):
    with pytest.raises(ValueError, match=named):
        make_trainer(**arguments)
