"""`ModelCheckpoint` and `EarlyStopping`."""

from math import inf, nan
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from orchestra.hapi import EarlyStopping, ModelCheckpoint


class EmptyModel:
    """Falsy, as a container without layers is. It prints its saves, to show their order."""

    def __len__(self):
        return 0

    def save(self, path):
        print(f"saved {path!r}")


@pytest.fixture(autouse=True)
def _no_rank(monkeypatch):
    monkeypatch.delenv("LOCAL_RANK", raising=False)


def train(checkpoint, model, epochs=5):
    checkpoint.set_model(model)
    checkpoint.set_params({"verbose": 0})
    for epoch in range(epochs):
        checkpoint.on_epoch_begin(1)  # only on_epoch_end's argument counts
        checkpoint.on_epoch_end(epoch)
    checkpoint.on_train_end()


def test_the_arguments_of_a_checkpoint_are_attributes():
    assert (ModelCheckpoint().save_freq, ModelCheckpoint().save_dir) == (1, None)
    assert (ModelCheckpoint(2, "a").save_freq, ModelCheckpoint(2, "a").save_dir) == (2, "a")


@pytest.mark.parametrize("folder", ["out", Path("out")])
def test_it_announces_and_saves_every_nth_epoch_and_the_end(capsys, folder):
    train(ModelCheckpoint(2, folder), EmptyModel())
    assert capsys.readouterr().out == "".join(
        f"save checkpoint at out/{name}\nsaved 'out/{name}'\n" for name in (0, 2, 4, "final")
    )


@pytest.mark.parametrize(
    ("folder", "model", "rank"),
    [(None, EmptyModel(), 0), ("", EmptyModel(), 0), ("out", None, 0), ("out", EmptyModel(), 1)],
)
def test_it_needs_a_folder_a_model_and_rank_zero(capsys, monkeypatch, folder, model, rank):
    monkeypatch.setenv("LOCAL_RANK", str(rank))
    train(ModelCheckpoint(save_dir=folder), model)
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize(
    ("kind", "name", "value", "error"),
    [
        (ModelCheckpoint, "save_freq", 0, ValueError),
        (ModelCheckpoint, "save_freq", "out", TypeError),
        (ModelCheckpoint, "save_dir", 3, TypeError),
        (EarlyStopping, "monitor", 3, TypeError),
        (EarlyStopping, "patience", -1, ValueError),
        (EarlyStopping, "min_delta", -0.1, ValueError),
        (EarlyStopping, "mode", "largest", ValueError),
    ],
)
def test_a_bad_argument_is_refused_at_once(kind, name, value, error):
    with pytest.raises(error, match=name):
        kind(**{name: value})


def stops_at(stopper, values):
    """Return the index of the value that stops training, or None."""
    stopper.set_model(SimpleNamespace(stop_training=False))
    for index, value in enumerate(values):
        stopper.on_eval_begin()
        stopper.on_eval_end({stopper.monitor: value})
        if stopper.model.stop_training:
            return index
    return None


@pytest.mark.parametrize(
    ("settings", "values", "stop", "best"),
    [
        ({}, [3, 2, 1], None, 1),
        ({}, [3, 2, 2], 2, 2),
        ({"patience": 1}, [3, 4], 1, 3),
        ({"patience": 2}, [3, 4, 2, 5, 5], 4, 2),
        ({"min_delta": 0.5}, [3, 2.5], 1, 3),
        ({"min_delta": 0.5, "patience": 2}, [3, 2.75, 2.25, 2, 2], 4, 2.25),
        ({"monitor": "acc_top5"}, [0.1, 0.2, 0.15], 2, 0.2),
        ({"monitor": "acc", "mode": "min"}, [0.2, 0.1, 0.15], 2, 0.1),
        ({"monitor": "f1"}, [0.1, 0.2], 1, 0.1),
        ({"monitor": "f1", "mode": "max"}, [np.float32(0.25), [0.5]], None, 0.5),
        ({"patience": 2}, [nan, 0.9, 0.5], None, 0.5),
        ({"patience": 2}, [1, nan, nan], 2, 1),
        ({"patience": 2, "mode": "max"}, [nan, nan], 1, None),
        ({}, [inf], 0, None),
    ],
)
def test_it_stops_when_patience_runs_out(settings, values, stop, best):
    stopper = EarlyStopping(**settings)
    assert (stops_at(stopper, values), stopper.best) == (stop, best)


def test_the_loss_is_the_mean_over_this_evaluations_rows():
    stopper = EarlyStopping()
    stopper.on_eval_batch_end(0, {"loss": [50.0], "batch_size": 9})  # of an abandoned evaluation
    stopper.on_eval_begin()
    stopper.on_eval_batch_end(0, {"loss": [1.0], "batch_size": 3})
    stopper.on_eval_batch_end(1, {"loss": [nan], "batch_size": 0})
    stopper.on_eval_batch_end(2, None)
    stopper.on_eval_batch_end(3, {"loss": [4.0, 1.0], "batch_size": 1})
    stopper.on_eval_end({"loss": [4.0, 1.0]})
    assert stopper.best == 2.0


def test_a_metric_is_taken_as_accumulated():
    stopper = EarlyStopping("acc")
    stopper.on_eval_batch_end(0, {"loss": [9.0], "acc": 1.0, "batch_size": 1})
    stopper.on_eval_end({"loss": [9.0], "acc": 0.5})
    assert stopper.best == 0.5


def test_a_misspelt_name_is_an_error_that_lists_the_names():
    with pytest.raises(ValueError, match=r"'ac'.*\['loss', 'acc'\]\. Did you mean 'acc'"):
        EarlyStopping("ac").on_eval_end({"loss": [1.0], "acc": 0.5, "batch_size": 1, "step": 0})


def test_an_evaluation_without_logs_says_what_is_missing():
    with pytest.raises(ValueError, match="It needs rows"):
        EarlyStopping().on_eval_end()


@pytest.mark.parametrize("value", [[0.1, 0.2], [], "0.5", None])
def test_a_metric_must_be_one_number(value):
    with pytest.raises(TypeError, match="one number as 'f1'"):
        EarlyStopping("f1").on_eval_end({"f1": value})


def test_a_new_training_forgets_the_last():
    stopper = EarlyStopping(patience=2)
    stops_at(stopper, [1, 2])
    stopper.on_train_begin()
    assert stopper.state() == EarlyStopping(patience=2).state()


def test_training_without_evaluations_warns(warnings_logged):
    stopper = EarlyStopping()
    stopper.on_train_end()
    stops_at(stopper, [nan])
    stopper.on_train_end()
    (warning,) = warnings_logged()
    assert "eval_data" in warning


def test_the_exported_state_carries_on_the_count():
    stopper = EarlyStopping("f1", patience=3, min_delta=0.1, mode="max")
    stops_at(stopper, [0.5, 0.55])
    state = stopper.state()
    assert all(getattr(stopper, k) == v for part in state.values() for k, v in part.items())
    assert stops_at(EarlyStopping.from_state(state), [0.55, 0.55, 0.55]) == 1
