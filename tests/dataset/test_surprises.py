"""Natural calls that could silently give the wrong rows."""

import pickle
import random
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import orchestra.dataset as ds
from orchestra import ResumeError
from orchestra.errors import PipelineError
from tests.support.dataset_internals import pickled
from tests.support.drawn_pipelines import parts


def firsts(rows):
    return [row[0].tolist() for row in rows]


def numbers(count=10, name="x", **options):
    return ds.NumpySlicesDataset({name: np.arange(count)}, **options)


def csv_of(values, **options):
    Path("numbers.csv").write_text("".join(f"{value}\n" for value in ["x", *values]))
    return ds.CSVDataset("numbers.csv", **options)


def shuffles_itself():
    order = list(range(200))
    random.shuffle(order)
    yield from order


@pytest.mark.parametrize(
    ("make", "randomize"),
    [
        (lambda: csv_of(range(200), shuffle=True), None),
        (lambda: csv_of(range(200)).shuffle(8), True),
        (lambda: csv_of(range(200)).cache(), True),
        (lambda: ds.GeneratorDataset(shuffles_itself), None),
        (lambda: ds.GeneratorDataset(lambda: range(200)), True),
        (lambda: numbers(200).map_batches(np.abs), None),
        (lambda: numbers(200, shuffle=False).shuffle(8), True),
    ],
)
def test_a_random_split_has_the_same_parts_in_every_epoch_and_iterator(make, randomize):
    train, held_out = make().split([0.75, 0.25], randomize)
    first, second = held_out.split([0.5, 0.5], randomize)

    [kept, held, *halves] = (sorted(firsts(part)) for part in (train, held_out, first, second))

    assert sorted(kept + held) == list(range(200))
    assert sorted(halves[0] + halves[1]) == held
    assert 30 < len(held) < 70
    assert min(held) < 50
    assert min(map(len, halves)) > 10
    iterator = held_out.create_tuple_iterator()
    assert [sorted(firsts(iterator)) for _ in range(3)] == [held] * 3


def test_a_random_part_of_a_file_resumes():
    ds.config.set_seed(0)
    part = csv_of(range(200), shuffle=True).split([0.5, 0.5])[1]
    iterator, resumed = part.create_tuple_iterator(), part.create_tuple_iterator()
    next(iterator)

    resumed.load_state_dict(iterator.state_dict())

    assert firsts(resumed) == firsts(iterator)


def test_a_second_iterator_over_a_stream_with_its_own_place_stops_the_first():
    dataset = ds.GeneratorDataset(parts.ResetsAtItsEnd(9))
    iterator = dataset.create_tuple_iterator()
    next(iterator)
    assert len(list(dataset)) == 9

    with pytest.raises(PipelineError, match="Another iterator has moved this ResetsAtItsEnd"):
        next(iterator)


@pytest.mark.parametrize("predicate", [np.isfinite, lambda x, limit=9: x < limit])
def test_a_column_never_goes_into_an_optional_parameter(predicate):
    dataset = ds.NumpySlicesDataset(([1, np.nan, 3], [0.0, 8, 2]), shuffle=False)
    assert [[x.item(), y.item()] for x, y in dataset.filter(predicate)] == [[1, 0], [3, 2]]


@pytest.mark.parametrize(
    ("other", "is_aligned"),
    [
        (lambda: numbers(name="y").map(abs), True),
        (lambda: numbers(name="y", shuffle=False), False),
        (lambda: numbers(name="y").shuffle(4), False),
        (lambda: numbers(name="y").cache(), False),
        (lambda: numbers(11, "y"), False),
    ],
)
def test_zip_warns_exactly_when_rows_lose_their_partners(other, is_aligned, warnings_logged):
    ds.config.set_seed(1)
    pairs = list(numbers().zip(other()))

    assert all(x == y for x, y in pairs) == is_aligned
    assert ("zip them in order" in "".join(warnings_logged())) != is_aligned


@pytest.mark.parametrize("view", [lambda a: a, lambda a: np.asarray(a)[::-3, 5:]])
def test_a_spawned_worker_maps_a_file_again_and_gets_no_copy(view):
    np.save("large.npy", np.arange(100_000).reshape(1000, 100))
    array = view(np.load("large.npy", mmap_mode="r"))

    sent = pickled(array)

    assert len(sent) < 1000
    assert np.array_equal(pickle.loads(sent), array)


def test_a_file_that_was_rewritten_to_the_same_size_is_not_resumed():
    iterator = csv_of([1, 2, 3, 4]).create_tuple_iterator()
    next(iterator)
    state = iterator.state_dict()

    with pytest.raises(ResumeError, match=r"numbers\.csv has changed"):
        csv_of([4, 3, 2, 1]).create_tuple_iterator().load_state_dict(state)


def test_lengths_that_need_no_reading_are_known():
    pq.write_table(pa.table({"x": range(7)}), "rows.parquet")

    assert len(ds.ParquetDataset(Path().glob("*.parquet")).batch(2)) == 4
    assert list(map(len, csv_of(range(10)).split([8, 2]))) == [8, 2]


def test_a_cache_is_kept_by_a_consumer_that_stops_at_its_last_row():
    calls = []
    dataset = numbers().map(lambda x: calls.append(x) or x).cache().take(10)

    assert firsts(dataset) == firsts(dataset)
    assert len(calls) == 10


def test_hundreds_of_datasets_can_be_added_up():
    assert len(list(sum((numbers(1) for _ in range(600)), numbers(1)))) == 601


@pytest.mark.parametrize(
    ("misuse", "remedy"),
    [
        (lambda: ds.NumpySlicesDataset([(1, "a"), (2, "b")]), "use GeneratorDataset"),
        (lambda: ds.NumpySlicesDataset([{"x": 1}]), "use GeneratorDataset"),
        (lambda: numbers().padded_batch(2, True), "pad_values must be a number"),
        (lambda: numbers().map(lambda x: {"x": x}), "returned a dict.*output_columns"),
        (lambda: numbers().map(lambda x, y: x), "input_columns"),
        (lambda: ds.GeneratorDataset([{"a": 1}], "b"), r"lacks \['b'\]"),
        (lambda: ds.GeneratorDataset(["a b"]).map(lambda text: text.split()), r"item\(\)"),
    ],
)
def test_a_misuse_is_refused_with_its_remedy(misuse, remedy):
    with pytest.raises((TypeError, PipelineError), match=remedy):
        list(misuse())
