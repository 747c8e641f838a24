import numpy as np
import pytest

import orchestra.dataset as ds
from tests.dataset.helpers import first_items, firsts, numbers, stream, table


def ragged():
    return ds.GeneratorDataset([([1],), ([2, 3],)], ["a"], shuffle=False)


def numbers_of(info):
    return info.get_epoch_num(), info.get_batch_num()


@pytest.mark.parametrize("source", [numbers, stream])
@pytest.mark.parametrize(
    ("rows", "plan", "sizes"),
    [
        (2, lambda rows: rows.repeat(4).batch(7), [7, 1]),
        (5, lambda rows: rows.batch(4).repeat(2), [4, 1, 4, 1]),
        (5, lambda rows: rows.batch(4, drop_remainder=True).repeat(2), [4, 4]),
        (3, lambda rows: rows.batch(4, drop_remainder=True), []),
        (8, lambda rows: rows.batch(lambda info: info.get_batch_num() + 1), [1, 2, 3, 2]),
        (8, lambda rows: rows.batch(lambda info: info.get_batch_num() + 1, True), [1, 2, 3]),
        (4, lambda rows: rows.batch(lambda info: np.int64(3)), [3, 1]),
    ],
)
def test_a_batch_never_spans_two_passes(source, rows, plan, sizes):
    assert list(map(len, firsts(plan(source(rows))))) == sizes


def test_rows_are_stacked_on_a_new_first_axis_and_keep_their_type():
    data = np.arange(24, dtype=np.uint8).reshape(4, 2, 3)
    for source in ds.NumpySlicesDataset, ds.GeneratorDataset:
        (batch,) = next(iter(source(data, ["a"], shuffle=False).batch(3)))
        np.testing.assert_array_equal(batch, data[:3], strict=True)


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        (1, 1, [(0, 0), (0, 1), (1, 0), (1, 1)]),
        (2, 1, [(0, 0), (0, 1), (0, 2), (0, 3), (1, 0), (1, 1), (1, 2), (1, 3)]),
        (1, 2, [(0, 0), (0, 1), (1, 0), (1, 1), (2, 0), (2, 1), (3, 0), (3, 1)]),
    ],
)
def test_batch_info_counts_passes_from_zero_in_each_iterator(before, after, expected):
    asked, mapped = [], []
    batches = numbers(4).repeat(before)
    batches = batches.batch(
        lambda info: asked.append(numbers_of(info)) or 2,
        per_batch_map=lambda a, info: mapped.append(numbers_of(info)) or a,
    )
    for _ in range(2):
        iterator = batches.repeat(after).create_tuple_iterator()
        firsts(iterator)
        firsts(iterator)
    assert asked == mapped == expected * 2


def test_a_dropped_batch_is_sized_but_not_mapped():
    calls = []
    dataset = numbers(3).batch(
        lambda info: calls.append("size") or 2,
        drop_remainder=True,
        per_batch_map=lambda a, info: calls.append("map") or a,
    )
    assert (firsts(dataset), calls) == ([[0, 1]], ["size", "map", "size"])


@pytest.mark.parametrize("answer", [0, -1, 2.0, True, None, "2"])
def test_a_size_that_is_not_a_positive_int_is_an_error(answer):
    with pytest.raises(RuntimeError, match="positive int"):
        list(numbers(4).batch(lambda info: answer))


def test_per_batch_map_gets_lists_of_arrays_in_the_order_of_input_columns():
    seen = []

    def record(c, a, info):
        seen.extend([c, a])
        return c, a

    list(table().batch(2, per_batch_map=record, input_columns=["c", "a"]))
    assert seen == [[100, 200], [1, 2]]
    assert {(type(column), type(column[0])) for column in seen} == {(list, np.ndarray)}


def test_per_batch_map_runs_before_stacking():
    def pad(rows, info):
        return [np.pad(row, (0, 2 - len(row))) for row in rows]

    assert firsts(ragged().batch(2, per_batch_map=pad)) == [[[1, 0], [2, 3]]]


A, B, C = [1, 2], [10, 20], [100, 200]


@pytest.mark.parametrize(
    ("function", "inputs", "outputs", "expected"),
    [
        (lambda a, b, c, _: (c, a, b), None, None, {"a": C, "b": A, "c": B}),
        (lambda c, a, _: (a, c), ["c", "a"], None, {"a": C, "b": B, "c": A}),
        (lambda c, a, _: [a, np.array(c)], ["c", "a"], None, {"a": C, "b": B, "c": A}),
        (lambda b, _: (b[::-1],), ["b"], None, {"a": A, "b": [20, 10], "c": C}),
        (lambda b, _: b[::-1], ["b"], None, {"a": A, "b": [20, 10], "c": C}),
        (lambda b, _: -np.array(b), ["b"], ["z"], {"a": A, "z": [-10, -20], "c": C}),
        (lambda b, _: [b, b], ["b"], ["y", "z"], {"y": B, "z": B, "a": A, "c": C}),
        (lambda b, c, _: c, ["b", "c"], ["z"], {"z": C, "a": A}),
    ],
)
def test_per_batch_map_returns_an_entry_for_each_output(function, inputs, outputs, expected):
    dataset = table().batch(2, False, None, function, inputs, outputs)
    assert first_items(dataset) == list(expected.items())


@pytest.mark.parametrize(
    ("function", "inputs", "text"),
    [
        (lambda z, _: z, ["z"], "column 'z'"),
        (lambda a, _: (a, a), ["a"], "2 column"),
        (lambda a, b, _: (a,), ["a", "b"], "1 column"),
        (lambda a, _: a[:1], ["a"], "given 2 rows"),
        (lambda a, _: np.zeros(3), ["a"], "given 2 rows"),
        (lambda a, _: [np.zeros(1), np.zeros(2)], ["a"], "cannot stack"),
    ],
)
def test_a_per_batch_map_that_does_not_fit_fails_while_iterating(function, inputs, text):
    dataset = table().batch(2, per_batch_map=function, input_columns=inputs)
    with pytest.raises(RuntimeError, match=text):
        list(dataset)


def test_unequal_shapes_are_reported_with_column_and_rows():
    with pytest.raises(RuntimeError, match=r"'a': row 0 has shape \(1,\) and row 1 has shape \(2,"):
        list(ragged().batch(2))
