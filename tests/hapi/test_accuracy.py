"""`Accuracy`."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from orchestra.hapi import Accuracy
from tests.hapi.parts import crash_before, on, prepared
from tests.support.toys import Crash

SCORES = np.array([[0.7, 0.2, 0.1], [0.1, 0.3, 0.6], [0.2, 0.5, 0.3], [0.3, 0.6, 0.1]])
LABELS = np.array([0, 1, 0, 1])


def accuracy(scores, labels, **settings):
    metric = Accuracy(**settings)
    metric.update(scores, labels)
    return metric.accumulate()


@pytest.mark.parametrize(
    ("settings", "name", "value"),
    [
        ({}, "acc", 0.5),
        ({"name": "hits"}, "hits", 0.5),
        ({"topk": 2}, "acc_top2", 0.75),
        ({"topk": (1, 2)}, ["acc_top1", "acc_top2"], [0.5, 0.75]),
        ({"topk": [2, 1], "name": "hits"}, ["hits_top2", "hits_top1"], [0.75, 0.5]),
    ],
)
def test_names_and_values_are_lists_only_with_several_k(settings, name, value):
    assert Accuracy(**settings).name() == name
    assert accuracy(SCORES, LABELS, **settings) == value


@pytest.mark.parametrize(
    "labels",
    [
        LABELS[:, None],
        LABELS.astype(np.float32),
        LABELS.astype(np.uint8),
        LABELS.astype(bool),
        np.eye(3, dtype=int)[LABELS],
        (np.eye(3)[LABELS] * 0.9 + 0.1 / 3).astype(np.float16),
    ],
)
def test_labels_may_be_indices_or_one_hot(labels):
    assert accuracy(SCORES, labels) == 0.5


@given(rows=array_shapes(min_dims=0, min_side=0, max_side=4), k=st.integers(1, 4), data=st.data())
def test_it_agrees_with_a_stable_sort_whatever_the_shape_and_ties(rows, k, data):
    scores = data.draw(arrays(np.float32, (*rows, 4), elements=st.integers(-1, 1)))
    labels = data.draw(arrays(np.int64, rows, elements=st.sampled_from([-100, 0, 1, 2, 3])))
    hits = [
        label in np.argsort(-row, kind="stable")[:k]
        for row, label in zip(scores.reshape(-1, 4), labels.ravel(), strict=True)
        if label != -100
    ]
    assert accuracy(scores, labels, topk=k) == sum(hits) / max(1, len(hits))


def test_a_one_hot_row_of_minus_100_is_left_out():
    assert accuracy(SCORES[:2], [[1, 0, 0], [-100, -100, -100]]) == 1.0


def test_nan_scores_are_never_right():
    assert accuracy([[np.nan, np.nan], [np.nan, 1.0]], [0, 1]) == 0.0


def test_rows_count_equally_across_batches_until_a_reset():
    metric = Accuracy()
    metric.update(SCORES[:3], LABELS[:3])
    metric.update(SCORES[3:], LABELS[3:])
    assert metric.accumulate() == 0.5
    metric.reset()
    assert metric.accumulate() == 0.0


@pytest.mark.parametrize("scores", [(4,), (4, 1), (1,), (1, 1)])
@pytest.mark.parametrize("labels", [(), (1,)])
def test_one_score_per_row_is_refused(scores, labels):
    with pytest.raises(ValueError, match="output two scores"):
        accuracy(np.ones(scores), np.zeros((scores[0], *labels)))


@pytest.mark.parametrize(
    ("labels", "error", "message"),
    [
        ([0, 1, 2, 3], ValueError, "label 3, but the outputs have the classes 0 to 2"),
        ([0, 1, 2, -1], ValueError, "label -1"),
        ([0, 1, 2, 0.5], ValueError, "label 0.5"),
        ([0, 1, 2, np.nan], ValueError, "label nan"),
        ([0, 1], ValueError, r"shape \(4, 3\) and labels of shape \(2,\)"),
        (np.ones((4, 3)), ValueError, "one-hot"),
        (np.zeros((4, 3)), ValueError, "one-hot"),
        (list("abca"), TypeError, "numbers as labels"),
    ],
)
def test_labels_that_name_no_class_are_refused(labels, error, message):
    with pytest.raises(error, match=message):
        accuracy(SCORES, labels)


@pytest.mark.parametrize("topk", [(), (0,), (1, 1), (1, 5)])
def test_an_impossible_topk_is_refused(topk):
    with pytest.raises(ValueError, match="topk"):
        accuracy(SCORES, LABELS, topk=topk)


def test_the_state_is_plain_ints_and_restores_the_counts():
    metric = Accuracy((1, 2), "hits")
    metric.update(SCORES, LABELS)
    counts = metric.state()["attributes"]
    assert [type(count) for count in (*counts["correct"], counts["total"])] == [int] * 3

    def fit(counter, *callbacks):
        """Two batches of the same rows, with a save between them."""
        data = list(zip(SCORES, LABELS, strict=True)) * 2
        model = prepared(loss=lambda outputs, _: 0 * outputs.sum(), metrics=counter)
        saving = {"output_dir": "run", "resume_from_checkpoint": "auto", "save_steps": 1}
        with pytest.raises(Crash):
            model.fit(data, batch_size=4, shuffle=False, callbacks=list(callbacks), **saving)

    # Renamed during the run, since a resume keeps an argument that the script has changed.
    first = Accuracy((1, 2))
    fit(first, on("begin", lambda _: first.__init__((1, 2), "hits")), crash_before(2))
    fit(in_place := Accuracy((1, 2)), crash_before(2))
    for restored in (in_place, Accuracy.from_state(metric.state())):
        assert (restored.name(), restored.accumulate()) == (metric.name(), [0.5, 0.75])
