import numpy as np
import pytest

from tests.support.toys import make_trainer, on, rows
from tests.trainer.parts import Recorder, logged, numbered, spy_model, untimed, weights


def evaluator(compute_metrics=None, **arguments):
    """Return a trainer with the evaluation batches [0, 1], [2, 3] and [4]."""
    parts = {
        "model": spy_model([]),
        "eval_dataset": numbered(5),
        "compute_metrics": compute_metrics,
    }
    return make_trainer(trainer=parts, per_device_eval_batch_size=2, **arguments)


def test_the_evaluation_loss_is_a_mean_weighted_by_batch_size():
    assert evaluator().evaluate()["eval_loss"] == pytest.approx(2)


def test_evaluate_takes_another_dataset_and_another_prefix():
    metrics = evaluator(lambda p: {"rows": len(p.label_ids)}).evaluate(numbered(2), "held")
    assert untimed([metrics]) == [{"held_loss": 0.5, "held_rows": 2, "epoch": 0}]
    assert {"held_runtime", "held_samples_per_second", "held_steps_per_second"} < metrics.keys()


def test_compute_metrics_is_called_once_with_every_row_in_order():
    calls = []
    evaluator(lambda p: calls.append(p) or {}).evaluate()
    [given] = calls
    assert (type(given.predictions), type(given.label_ids)) == (np.ndarray, np.ndarray)
    assert given.predictions.tolist() == [0, 10, 20, 30, 40]
    assert given.label_ids.tolist() == [0, 1, 2, 3, 4]


def test_a_metric_gets_the_prefix_unless_it_has_it():
    metrics = evaluator(lambda _: {"a": 1, "eval_b": 2, "evaluated": 3}).evaluate()
    assert untimed([metrics]) == [
        {"eval_loss": 2, "eval_a": 1, "eval_b": 2, "eval_evaluated": 3, "epoch": 0}
    ]


def test_evaluate_steps_through_the_batches_then_logs_and_announces_what_it_returns():
    recorder = Recorder()
    trainer = evaluator(callbacks=[recorder])
    metrics = trainer.evaluate()
    assert recorder.hooks()[1:] == [*["on_prediction_step"] * 3, "on_log", "on_evaluate"]
    assert recorder.calls[-2].keywords["logs"] == recorder.calls[-1].keywords["metrics"] == metrics
    assert trainer.state.log_history == [{**metrics, "step": 0}]


def test_predict_steps_through_the_batches_and_announces_but_does_not_log():
    recorder = Recorder()
    trainer = evaluator(callbacks=[recorder])
    metrics = trainer.predict(numbered(3)).metrics
    assert recorder.hooks()[1:] == ["on_prediction_step", "on_prediction_step", "on_predict"]
    assert recorder.calls[-1].keywords["metrics"] == metrics
    assert trainer.state.log_history == []


@pytest.mark.parametrize(("given", "prefix"), [({}, "test"), ({"metric_key_prefix": "new"}, "new")])
def test_predict_returns_predictions_labels_and_metrics(given, prefix):
    trainer = evaluator(lambda p: {"top": p.predictions.max()})
    predictions, label_ids, metrics = trainer.predict(numbered(3), **given)
    assert (predictions.tolist(), label_ids.tolist()) == ([0, 10, 20], [0, 1, 2])
    assert untimed([metrics]) == [{f"{prefix}_loss": 1, f"{prefix}_top": 20}]


def test_evaluating_does_not_change_what_training_does():
    plain, evaluated = make_trainer("a"), make_trainer("b", eval_strategy="steps", eval_steps=1)
    plain.train()
    evaluated.train()
    assert weights(plain) == weights(evaluated)


def test_a_callback_can_evaluate_in_the_middle_of_training():
    def evaluate(state, control, **_):
        trainer.evaluate(rows(4), metric_key_prefix="extra")

    trainer = make_trainer(callbacks=[on("on_epoch_end", evaluate)])
    trainer.train()
    assert list(logged(trainer, "extra_loss")) == [5, 10, 15]


def test_evaluate_without_any_dataset_says_so():
    with pytest.raises(ValueError, match="eval_dataset"):
        make_trainer(trainer={"eval_dataset": None}).evaluate()
