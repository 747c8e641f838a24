"""The best model, early stopping and rotation."""

from math import nan
from pathlib import Path

import pytest

from orchestra import EarlyStoppingCallback
from tests.support.toys import make_trainer, on
from tests.trainer.parts import Recorder, checkpoints, logged, saved_state, scored, weights


def watching(hook, read):
    """Return a dict by step, and a callback that fills it with `read(state, model)` in *hook*."""
    seen = {}
    return seen, on(
        hook, lambda state, _, model, **__: seen.update({state.global_step: read(state, model)})
    )


def weights_at(hook):
    return watching(hook, lambda _, model: model.params["w"].tolist())


@pytest.mark.parametrize(
    ("values", "greater_is_better", "best_step"),
    [
        ([1, 3, 2], True, 2),
        ([2, 3, 1], False, 3),
        ([2, 2, 2], True, 1),
        ([2, 2, 2], False, 1),
        ([0, -1], True, 1),
        ([nan, 0.9, 0.5], False, 3),
        ([0.5, nan, 0.9], False, 1),
        ([0.5, nan], True, 1),
    ],
    ids=str,
)
def test_the_best_is_the_first_or_a_strictly_better_value(values, greater_is_better, best_step):
    trainer = scored(values, greater_is_better=greater_is_better)
    trainer.train()
    state = trainer.state
    assert (state.best_metric, state.best_global_step) == (values[best_step - 1], best_step)
    assert Path(state.best_model_checkpoint).samefile(f"run/checkpoint-{best_step}")


def test_nan_alone_is_never_the_best():
    trainer = scored([nan, nan], load_best_model_at_end=True)
    trainer.train()
    assert (trainer.state.best_metric, trainer.state.best_model_checkpoint) == (None, None)


@pytest.mark.parametrize("name", ["loss", "eval_loss"])
def test_the_watched_key_gets_the_prefix_unless_it_has_it(name):
    trainer = make_trainer(eval_strategy="epoch", metric_for_best_model=name)
    trainer.train()
    assert trainer.state.best_metric == min(logged(trainer, "eval_loss").values())


def test_the_best_moves_after_on_evaluate_and_before_the_save():
    seen, callback = watching("on_evaluate", lambda state, _: state.best_metric)
    scored([1, 2], callbacks=[callback]).train()
    assert seen == {1: None, 2: 1}
    assert saved_state(2)["best_metric"] == 2


def test_neither_the_evaluation_on_start_nor_a_direct_one_moves_the_best():
    values = [1, 2, 9]  # step 0 reads the last
    trainer = scored(values, max_steps=2, eval_on_start=True)
    trainer.train()
    values[1] = 8
    trainer.evaluate()
    assert logged(trainer, "eval_score") == {0: 9, 1: 1, 2: 8}
    assert trainer.state.best_metric == 2


def test_without_saves_there_is_a_best_value_but_no_best_step():
    trainer = scored([1, 2], save_strategy="no")
    trainer.train()
    assert (trainer.state.best_metric, trainer.state.best_global_step) == (2, None)


def test_a_misspelt_metric_fails_at_the_first_evaluation_and_lists_the_names():
    trainer = scored([1, 2], metric_for_best_model="scroe")
    with pytest.raises(KeyError, match=r"eval_scroe.*eval_loss.*eval_score"):
        trainer.train()
    assert trainer.state.global_step == 1


def test_the_best_strategy_saves_each_new_best_and_nothing_else():
    scored([1, 1, 3, nan, 2, 4, 0], save_strategy="best").train()
    assert checkpoints() == [1, 3, 6]


def test_the_best_strategy_overrules_a_callback_that_asks_for_a_save():
    asking = on("on_evaluate", lambda _, control, **__: setattr(control, "should_save", True))
    scored([2, 1], save_strategy="best", callbacks=[asking]).train()
    assert checkpoints() == [1]


@pytest.mark.parametrize(("load", "step"), [(True, 2), (False, 3)])
def test_the_best_weights_are_loaded_between_the_summary_and_train_end(load, step, warnings_logged):
    hooks = ["on_step_end", "on_log", "on_train_end"]
    (at_step, at_log, at_end), callbacks = zip(*map(weights_at, hooks), strict=True)
    trainer = scored([1, 3, 2], load_best_model_at_end=load, callbacks=callbacks)
    trainer.train()
    assert at_log[3] == at_step[3] != at_step[2]
    assert weights(trainer) == at_end[3] == at_step[step]
    assert warnings_logged() == []


@pytest.mark.parametrize(("values", "kept"), [([5, 1, 2, 3], 4), ([1, 2, 5, 3], 2)], ids=str)
def test_a_best_evaluation_that_was_not_saved_is_warned_of(values, kept, warnings_logged):
    at_step, callback = weights_at("on_step_end")
    trainer = scored(values, save_steps=2, load_best_model_at_end=True, callbacks=[callback])
    trainer.train()
    [warning] = warnings_logged()
    assert f"step {values.index(5) + 1}" in warning
    assert weights(trainer) == at_step[kept]


def test_early_stopping_keeps_its_settings_and_a_counter():
    names = [f"early_stopping_{name}" for name in ("patience", "threshold", "patience_counter")]
    assert [getattr(EarlyStoppingCallback(), name) for name in names] == [1, 0.0, 0]
    assert [getattr(EarlyStoppingCallback(3, 0.5), name) for name in names] == [3, 0.5, 0]


@pytest.mark.parametrize("sign", [1, -1], ids=["greater", "smaller"])
@pytest.mark.parametrize(
    ("values", "patience", "threshold", "counters", "best"),
    [
        ([1, 1, 9], 1, 0, [0, 1], 1),
        ([1, 0, 2, 1, 0, 9], 2, 0, [0, 1, 0, 1, 2], 2),
        ([1, 2, 3], 1, 0, [0, 0, 0], 3),
        ([1, 1.5, 9], 1, 0.5, [0, 1], 1.5),
        ([1, 1.75, 2], 2, 0.5, [0, 0, 1], 2),
        ([1, 1.5, 2, 9], 2, 0.75, [0, 1, 2], 2),
        ([1, nan, nan, 9], 2, 0, [0, 1, 2], 1),
        ([nan, 1, 2], 2, 0, [1, 0, 0], 2),
    ],
    ids=str,
)
def test_early_stopping_counts_evaluations_without_enough_gain(
    values, patience, threshold, counters, best, sign
):
    stopper = EarlyStoppingCallback(patience, threshold)
    seen, callback = watching("on_evaluate", lambda *_: stopper.early_stopping_patience_counter)
    signed = [sign * value for value in values]
    trainer = scored(signed, greater_is_better=sign > 0, callbacks=[stopper, callback])
    assert trainer.train().global_step == len(counters)
    assert list(seen.values()) == counters
    assert trainer.state.best_metric == sign * best


def test_early_stopping_follows_evaluations_however_rare_the_saves():
    trainer = scored([2, 1, 0, 0], save_steps=100_000, callbacks=[EarlyStoppingCallback(1)])
    assert trainer.train().global_step == 2


def test_early_stopping_only_warns_of_an_evaluation_without_its_metric(warnings_logged):
    stopper = EarlyStoppingCallback()
    trainer = scored([1], callbacks=[stopper])
    trainer.evaluate(metric_key_prefix="other")
    [warning] = warnings_logged()
    assert "eval_score" in warning
    assert stopper.early_stopping_patience_counter == 0
    assert not trainer.control.should_training_stop


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({"eval_strategy": "epoch"}, "metric_for_best_model"),
        ({"metric_for_best_model": "loss"}, "eval_strategy"),
    ],
)
def test_early_stopping_refuses_to_begin_with_nothing_to_watch(arguments, named):
    recorder = Recorder()
    trainer = make_trainer(callbacks=[recorder, EarlyStoppingCallback], **arguments)
    with pytest.raises(AssertionError, match=named):
        trainer.train()
    assert recorder.hooks() == ["on_init_end", "on_train_begin"]


@pytest.mark.parametrize("load", [False, True])
def test_early_stopping_warns_unless_the_best_model_is_loaded(load, warnings_logged):
    scored([1], callbacks=[EarlyStoppingCallback], load_best_model_at_end=load).train()
    assert ["load_best_model_at_end" in text for text in warnings_logged()] == [True] * (not load)


@pytest.mark.parametrize(
    ("limit", "left"), [(None, [3, 6, 9, 12]), (0, [3, 6, 9, 12]), (1, [12]), (3, [6, 9, 12])]
)
def test_rotation_deletes_the_lowest_numbers(limit, left):
    make_trainer(max_steps=12, save_steps=3, save_total_limit=limit).train()
    assert checkpoints() == left


@pytest.mark.parametrize(
    ("limit", "at_saves", "at_end"),
    [
        (1, [[1], [2], [2, 3], [2, 4], [2, 5]], [2]),
        (2, [[1], [1, 2], [2, 3], [2, 4], [2, 5]], [2, 5]),
        (3, [[1], [1, 2], [1, 2, 3], [2, 3, 4], [2, 4, 5]], [2, 4, 5]),
    ],
)
def test_rotation_comes_before_on_save_and_spares_the_newest_and_the_best(limit, at_saves, at_end):
    seen, callback = watching("on_save", lambda *_: checkpoints())
    scored([1, 5, 2, 3, 4], save_total_limit=limit, callbacks=[callback]).train()
    assert list(seen.values()) == at_saves
    assert checkpoints() == at_end
