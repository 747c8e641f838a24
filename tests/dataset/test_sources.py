import numpy as np
import pytest
import torch

import orchestra.dataset as ds
from tests.dataset.helpers import first_items, firsts
from tests.support.drawn_pipelines import parts

INDEXABLE = {
    "arrays": lambda **options: ds.NumpySlicesDataset(np.arange(1.0, 51.0), **options),
    "list": lambda **options: ds.GeneratorDataset(list(parts.Iterable(50)), **options),
    "indexable": lambda **options: ds.GeneratorDataset(parts.Indexable(50), **options),
}
STREAMS = {
    "function": lambda **options: ds.GeneratorDataset(parts.generator_function(50), **options),
    "iterable": lambda **options: ds.GeneratorDataset(parts.Iterable(50), **options),
}
ALL = {**INDEXABLE, **STREAMS}
IN_ORDER = list(range(1, 51))


def each(sources):
    return pytest.mark.parametrize("make", sources.values(), ids=sources)


@pytest.mark.parametrize(
    ("data", "names", "expected"),
    [
        ([1, 2], None, [("column_0", 1)]),
        ([[1, 2], [3, 4]], None, [("column_0", [1, 2])]),
        (np.array([[1, 2], [3, 4]]), ["a"], [("a", [1, 2])]),
        (([1, 2], [3, 4]), None, [("column_0", 1), ("column_1", 3)]),
        (([1, 2], ["p", "q"]), ["a", "b"], [("a", 1), ("b", "p")]),
        ({"z": [1, 2], "a": [[3], [4]]}, None, [("z", 1), ("a", [3])]),
    ],
)
def test_numpy_slices_make_columns_by_the_type_of_the_data(data, names, expected):
    assert first_items(ds.NumpySlicesDataset(data, names, shuffle=False)) == expected


@each(ALL)
def test_scalars_reach_functions_and_the_consumer_as_0d_arrays(make):
    seen = []

    def to_scalar(value):
        seen.append(value)
        return float(value)

    seen += [*next(iter(make())), *next(iter(make().map([to_scalar, to_scalar]).shuffle(2)))]
    assert {(type(value), value.shape) for value in seen} == {(np.ndarray, ())}


@each(INDEXABLE)
def test_an_indexable_source_is_shuffled_unless_told_otherwise(make):
    shuffled = firsts(make())
    assert shuffled != IN_ORDER
    assert sorted(shuffled) == IN_ORDER == firsts(make(shuffle=False))


@each(STREAMS)
def test_a_stream_keeps_its_order(make):
    assert firsts(make()) == IN_ORDER


def test_a_torch_iterable_dataset_is_a_stream_even_with_a_length():
    class Stream(parts.Iterable, torch.utils.data.IterableDataset):
        def __len__(self):
            return self.count

    assert firsts(ds.GeneratorDataset(Stream(50))) == IN_ORDER


@each(ALL)
@pytest.mark.parametrize("limit", [3, 99])
def test_num_samples_limits_each_pass(make, limit):
    assert firsts(make(num_samples=limit, shuffle=False).repeat(2)) == IN_ORDER[:limit] * 2


@each(INDEXABLE)
def test_num_samples_draws_from_the_whole_shuffled_source(make):
    ds.config.set_seed(0)
    assert firsts(make(num_samples=5)) == firsts(make())[:5]


@each(ALL)
def test_more_workers_than_cores_change_nothing(make):
    ds.config.set_seed(0)
    assert firsts(make(num_parallel_workers=4)) == firsts(make())


def test_a_callable_source_is_called_afresh_for_every_pass():
    calls = []

    def generate():
        calls.append(None)
        return iter([(len(calls),)])

    iterator = ds.GeneratorDataset(generate, ["a"]).repeat(2).create_tuple_iterator()
    assert [firsts(iterator), firsts(iterator)] == [[1, 2], [3, 4]]


def test_a_generator_may_reuse_its_buffer():
    def generate():
        buffer = np.zeros(1)
        for buffer[0] in range(3):
            yield (buffer,)

    assert firsts(ds.GeneratorDataset(generate, ["a"]).batch(3)) == [[[0], [1], [2]]]


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("source", [ds.NumpySlicesDataset, ds.GeneratorDataset])
def test_working_in_place_leaves_the_users_data_alone(source, shuffle):
    data = np.zeros((4, 2))
    dataset = source(data, ["a"], shuffle=shuffle).map(lambda row: np.add(row, 1, out=row))
    assert firsts(dataset.repeat(2)) == [[1, 1]] * 8
    assert not data.any()


@pytest.mark.parametrize(
    ("make", "error", "text"),
    [
        (lambda: ds.NumpySlicesDataset(([1, 2], [1])), ValueError, "same length"),
        (lambda: ds.NumpySlicesDataset({"a": [1, 2], "b": [1]}), ValueError, "same length"),
        (lambda: ds.NumpySlicesDataset([[1, 2], [1]]), ValueError, "differ in shape"),
        (lambda: ds.NumpySlicesDataset({}), ValueError, "data"),
        (lambda: ds.NumpySlicesDataset(3), TypeError, "list or an array"),
        (lambda: ds.NumpySlicesDataset([1], ["a", "b"]), ValueError, "column_names"),
        (lambda: ds.NumpySlicesDataset(([1], [2]), ["a", "a"]), ValueError, "column_names"),
        (lambda: ds.GeneratorDataset(3), TypeError, "source"),
        (lambda: ds.GeneratorDataset("text"), TypeError, "source"),
        (lambda: ds.GeneratorDataset({"a": [1]}), TypeError, "NumpySlicesDataset"),
        (lambda: STREAMS["function"](shuffle=True), ValueError, "buffer_size"),
    ],
)
def test_bad_data_is_refused_at_once(make, error, text):
    with pytest.raises(error, match=text):
        make()


@pytest.mark.parametrize("make", [ALL["arrays"], ALL["function"]])
@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("column_names", [1], TypeError),
        ("num_samples", -1, ValueError),
        ("num_samples", 1.5, TypeError),
        ("num_parallel_workers", -1, ValueError),
        ("num_parallel_workers", "many", TypeError),
        ("shuffle", 1, TypeError),
    ],
)
def test_a_bad_option_is_refused_by_name(make, name, value, error):
    with pytest.raises(error, match=name):
        make(**{name: value})


def test_an_item_with_the_wrong_number_of_values_is_an_error_that_names_its_row():
    dataset = ds.GeneratorDataset([(0, 0), (1, 1), (2,)], ["a", "b"], shuffle=False)
    with pytest.raises(RuntimeError, match=r"row 2.*1 value.*\['a', 'b'\]"):
        list(dataset)
