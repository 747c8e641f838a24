"""Promises that hold for every pipeline."""

import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import orchestra
from orchestra import events
from tests.dataset import parts, reference
from tests.dataset.helpers import END, listed, read, stored
from tests.dataset.strategies import SOURCES, batch_sizes, build, iterate, pipelines


def answers(spec, epoch_count):
    return [each for rows in reference.epochs(spec, epoch_count) for each in [*rows, END]]


def seed_globals(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


@given(spec=pipelines())
def test_a_pipeline_equals_the_serial_reference(spec):
    iterator = iterate(spec)
    assert [list(map(listed, iterator)) for _ in range(3)] == reference.epochs(spec, 3)


@pytest.mark.parametrize("kind", SOURCES)
@given(data=st.data())
def test_a_resume_after_any_rows_gives_the_rest_of_the_unbroken_sequence(kind, data):
    spec = data.draw(pipelines(kinds=[kind]), label="spec")
    expected = answers(spec, 2)
    ends = [index for index, answer in enumerate(expected) if answer is END]
    places = st.integers(0, len(expected)) | st.sampled_from([*ends, ends[0] + 1])
    cuts = sorted(data.draw(st.lists(places, min_size=1, max_size=3), label="cuts"))

    iterator, found = iterate(spec), []
    for cut in cuts:
        found += read(iterator, cut - len(found))
        state = stored(iterator)
        iterator = iterate({**spec, "seed": 7})  # the state carries the seed
        iterator.load_state_dict(state)

    assert found + read(iterator, len(expected) - len(found)) == expected


@given(spec=pipelines(), data=st.data())
def test_a_used_iterator_goes_back_to_a_saved_place(spec, data):
    expected = answers(spec, 2)
    cut = data.draw(st.integers(0, len(expected)), label="cut")
    iterator = iterate(spec)
    read(iterator, cut)
    state = iterator.state_dict()

    for _ in range(2):
        assert read(iterator, len(expected) - cut) == expected[cut:]
        iterator.load_state_dict(state)


@given(spec=pipelines(operations=["shuffle", "map", "repeat"]), size=batch_sizes)
def test_draws_do_not_depend_on_a_later_batch_size(spec, size):
    batch = {"op": "batch", "size": size, "drop": False, "per_batch": None}
    batches = iterate({**spec, "ops": [*spec["ops"], batch]})
    assert [x for row in batches for x in row["x"]] == [row["x"] for row in iterate(spec)]


@given(spec=pipelines())
def test_a_pipeline_and_its_caller_do_not_disturb_each_others_draws(spec):
    def draw():
        return random.gauss(), np.random.random(), torch.rand(()).item()

    expected = answers(spec, 1)[:70]
    seed_globals(1)
    alone = [draw() for _ in expected]

    seed_globals(1)
    iterator, found, drawn = iterate(spec), [], []
    for index in range(len(expected)):
        if index == len(expected) // 2:
            iterator.load_state_dict(stored(iterator))
        found += read(iterator, 1)
        drawn.append(draw())

    assert drawn == alone
    assert found == expected


# Not "normal": NumPy's cached second Gaussian is dropped with each row, as documented.
@pytest.mark.parametrize("name", sorted(parts.GLOBAL_DRAWS.keys() - {"normal"}))
def test_the_caller_draws_the_same_with_and_without_a_map_in_between(name):
    draw = parts.GLOBAL_DRAWS[name]
    seed_globals(1)
    alone = [draw() for _ in range(4)]
    seed_globals(1)
    dataset = orchestra.dataset.NumpySlicesDataset([0, 1, 2, 3]).map(lambda x: x + draw())
    assert [draw() for _ in dataset] == alone


@given(spec=pipelines())
def test_events_name_the_source_rows_of_each_delivery(spec):
    bus, seen = orchestra.EventBus(), []
    bus.subscribe(events.DataEvent, seen.append)
    iterator = iterate(spec, bus=bus)

    for _ in range(2):
        for row in iterator:
            assert seen[-1].count == row["id"].size
            assert reference.delivered_rows(seen[0], seen[-1]) == row["id"].ravel().tolist()


@given(spec=pipelines())
def test_the_dataset_size_is_the_length_of_the_first_epoch(spec):
    orchestra.dataset.config.set_seed(spec["seed"])
    assert build(spec).get_dataset_size() == len(reference.epochs(spec, 1)[0])
