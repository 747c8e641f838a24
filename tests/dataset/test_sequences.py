"""Padding, bucketing and packing rows of different lengths."""

import numpy as np
import pytest

import orchestra.dataset as ds
from tests.dataset.helpers import first_items, firsts


def sequences(*rows):
    return ds.GeneratorDataset([(row,) for row in rows], ["a"], shuffle=False)


def of_lengths(*lengths):
    return sequences(*([length] * length for length in lengths))


@pytest.mark.parametrize(
    ("rows", "fill", "expected"),
    [
        ([[1], [2, 3]], 0, [[1, 0], [2, 3]]),
        ([[], [2, 3]], -1, [[-1, -1], [2, 3]]),
        ([[[1, 2]], [[3], [4]]], 9, [[[1, 2], [9, 9]], [[3, 9], [4, 9]]]),
        ([["a"], ["b", "c"]], "<pad>", [["a", "<pad>"], ["b", "c"]]),
        ([["a"], ["b", "c"]], 0, [["a", ""], ["b", "c"]]),
        ([1, 2], 7, [1, 2]),
    ],
)
def test_every_axis_is_padded_at_its_end_and_keeps_its_type(rows, fill, expected):
    [[batch]] = sequences(*rows).padded_batch(2, fill)
    np.testing.assert_array_equal(batch, np.array(expected), strict=True)


def test_pad_values_go_by_column_with_0_for_the_others():
    dataset = ds.GeneratorDataset([([1], [1]), ([2, 2], [2, 2])], ["ids", "labels"], shuffle=False)
    assert first_items(dataset.padded_batch(2, {"labels": -100})) == [
        ("ids", [[1, 0], [2, 2]]),
        ("labels", [[1, -100], [2, 2]]),
    ]


@pytest.mark.parametrize(
    ("fill", "text"),
    [
        (-1, "cannot pad the column 'a' with -1"),
        (0.5, "uint8 cannot hold it"),
        (float("nan"), "uint8 cannot hold it"),
        ({"b": 0}, "asks for the column 'b'"),
    ],
)
def test_a_pad_value_that_does_not_fit_is_an_error(fill, text):
    with pytest.raises(RuntimeError, match=text):
        firsts(sequences(np.ones(1, np.uint8), np.ones(2, np.uint8)).padded_batch(2, fill))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [[[3, 3, 3]], [[1, 0], [2, 2]], [[1]]]),
        ({"drop_remainder": True}, [[[3, 3, 3]], [[1, 0], [2, 2]]]),
        ({"pad_to_bucket_boundary": True}, [[[3, 3, 3, 0]], [[1, 0], [2, 2]], [[1, 0]]]),
        ({"element_length_function": lambda a: 3}, [[[1]], [[3, 3, 3]], [[2, 2]], [[1]]]),
    ],
)
def test_a_bucket_is_given_when_it_is_full_and_the_rest_at_the_end(options, expected):
    dataset = of_lengths(1, 3, 2, 1).bucket_batch_by_length("a", [3, 5], [2, 1, 1], **options)
    assert firsts(dataset) == expected


def test_a_row_beyond_the_last_boundary_cannot_be_padded_to_it():
    dataset = of_lengths(1, 3).bucket_batch_by_length("a", [3], [2, 2], pad_to_bucket_boundary=True)
    with pytest.raises(RuntimeError, match=r"bucket 1 failed at row 1: .* length 3"):
        firsts(dataset)


@pytest.mark.parametrize(("drops", "rest"), [(True, []), (False, [[7]])])
def test_pack_cuts_the_joined_sequences_into_rows_of_one_length(drops, rest):
    packed = sequences([1], [], [2, 3, 4, 5, 6], [7]).pack(2, drops)
    assert firsts(packed) == [[1, 2], [3, 4], [5, 6], *rest]
    assert {row.dtype.kind for [row] in packed} == {"i"}
