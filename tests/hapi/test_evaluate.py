"""`Model.evaluate` and `Model.predict`."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from orchestra import hapi
from tests.hapi.parts import Recorder, Scale, Seen, numpy_line, pipeline, prepared, rows


def test_evaluate_fires_only_its_hooks_and_returns_the_last_batch_s_values():
    recorder = Recorder()
    result = prepared(metrics=Seen()).evaluate(rows(3), 2, verbose=0, callbacks=recorder)

    last = {"loss": [4.0], "seen": 3, "batch_size": 1, "step": 1}
    assert result == {"loss": [4.0], "seen": 3}
    assert recorder.calls == [
        ("eval_begin", {"steps": 2, "metrics": ["loss", "seen"]}),
        ("eval_batch_begin", 0, {}),
        ("eval_batch_end", 0, {"loss": [1.0], "seen": 2, "batch_size": 2, "step": 0}),
        ("eval_batch_begin", 1, {}),
        ("eval_batch_end", 1, last),
        ("eval_end", last),
    ]
    common = {"batch_size": 2, "epochs": None, "steps": None, "verbose": 0}
    assert recorder.params == {**common, "metrics": ["loss", "seen"]}


def test_evaluate_needs_no_loss_or_optimiser_and_resets_the_metrics():
    model = hapi.Model(Scale())
    assert model.evaluate(rows(2)) == {}
    model.prepare(metrics=Seen())
    assert model.evaluate(rows(3)) == model.evaluate(rows(3)) == {"seen": 3}


def test_predict_fires_only_its_hooks():
    recorder = Recorder()
    prepared(metrics=Seen()).predict(rows(3), 2, callbacks=[recorder])

    assert recorder.calls == [
        ("test_begin", {"steps": 2}),
        ("test_batch_begin", 0, {}),
        ("test_batch_end", 0, {"batch_size": 2, "step": 0}),
        ("test_batch_begin", 1, {}),
        ("test_batch_end", 1, {"batch_size": 1, "step": 1}),
        ("test_end", {"batch_size": 1, "step": 1}),
    ]
    expected = {"batch_size": 2, "epochs": None, "steps": None, "verbose": 1, "metrics": []}
    assert recorder.params == expected


def test_predict_prints_every_second_step_and_the_last_once(capsys):
    prepared().predict(rows(4), verbose=2)
    lines = [line.split(" - ")[0] for line in capsys.readouterr().out.splitlines()]
    assert lines == ["Predict begin...", "step 2/4", "step 4/4", "Predict samples: 4"]

    prepared().predict(iter(rows(4)))
    assert capsys.readouterr().out.count("step   4") == 1


def test_predict_gives_an_entry_for_each_output_by_batch_or_stacked():
    class Two(nn.Module):
        def forward(self, x):
            return x, -x[:, 0]

    first, second = hapi.Model(Two()).predict(rows(3), 2)
    assert [batch.tolist() for batch in first] == [[[0], [1]], [[2]]]
    assert [type(batch) for batch in second] == [np.ndarray] * 2

    stacked = hapi.Model(Two()).predict(rows(3), 2, stack_outputs=True)
    assert [each.tolist() for each in stacked] == [[[0], [1], [2]], [0, -1, -2]]


def test_predictions_do_not_change_when_the_network_reuses_its_output():
    class Reusing(nn.Module):
        buffer = torch.zeros(1, 1)

        def forward(self, x):
            return self.buffer.copy_(x)

    [outputs] = hapi.Model(Reusing()).predict(rows(3), stack_outputs=True)
    assert outputs.tolist() == [[0], [1], [2]]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    "data",
    [
        rows(3),
        [row[:1] for row in rows(3)],
        np.float32([[0], [1], [2]]),
        torch.arange(3.0)[:, None],
        pipeline(3),
        DataLoader(rows(3), batch_size=2),
    ],
    ids=["labelled", "unlabelled", "array", "tensor", "pipeline", "loader"],
)
def test_predict_takes_each_kind_of_data_and_ignores_labels(data, workers):
    [outputs] = prepared().predict(data, 2, workers, stack_outputs=True)
    assert outputs.tolist() == [[0], [1], [2]]


@pytest.mark.parametrize("call", ["evaluate", "predict"])
def test_inference_has_eval_mode_and_no_gradients_and_leaves_no_trace(call, tmp_path):
    model, random_state = prepared(), torch.get_rng_state()
    getattr(model, call)(DataLoader(rows(2)))

    assert model.network.calls == [(False, False)] * 2
    assert model.network.training
    assert torch.equal(torch.get_rng_state(), random_state)
    assert not list(tmp_path.iterdir())


def test_a_numpy_model_evaluates_and_predicts():
    model = numpy_line(Seen())
    assert model.evaluate(rows(4), 2) == {"loss": [6.5], "seen": 4}
    assert model.predict(rows(3), 2, stack_outputs=True)[0].tolist() == [[0], [1], [2]]


@pytest.mark.parametrize("call", ["evaluate", "predict"])
@pytest.mark.parametrize(
    ("data", "keywords", "text"),
    [
        (None, {}, "is None"),
        ([], {}, "empty"),
        (iter([]), {}, "empty"),
        (pipeline(2).repeat(), {}, "_data"),
        (rows(1), {"batch_size": 0}, "batch_size"),
        (rows(1), {"num_workers": -1}, "num_workers"),
        (rows(1), {"callbacks": hapi.RunCallback()}, "RunCallback"),
    ],
)
def test_bad_input_is_refused(call, data, keywords, text):
    with pytest.raises((TypeError, ValueError), match=text):
        getattr(prepared(), call)(data, **keywords)
