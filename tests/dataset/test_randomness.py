import itertools
import math
from collections import Counter

import numpy as np
import pytest

import orchestra.dataset as ds
from tests.dataset.helpers import firsts, numbers, stream
from tests.support.dataset_internals import Permutation
from tests.support.drawn_pipelines import parts

SHUFFLED = pytest.mark.parametrize(
    "dataset", [numbers(50, shuffle=True), stream(50).shuffle(10)], ids=["source", "buffer"]
)


def two_epochs(dataset, seed):
    ds.config.set_seed(seed)
    iterator = dataset.create_tuple_iterator()
    return firsts(iterator), firsts(iterator)


def assert_uniform(counts):
    """Allow five standard deviations of the chi-squared statistic, to either side."""
    counts = np.ravel(counts)
    freedom = len(counts) - 1
    statistic = ((counts - counts.mean()) ** 2 / counts.mean()).sum()
    assert abs(statistic - freedom) < 5 * math.sqrt(2 * freedom)


@pytest.mark.parametrize("seed", [0, 2**32 - 1])
def test_the_seed_is_5489_until_it_is_set_silently(seed, capfd, caplog):
    assert ds.config.get_seed() == 5489
    ds.config.set_seed(seed)
    assert ds.config.get_seed() == seed
    assert (*capfd.readouterr(), caplog.records) == ("", "", [])


@pytest.mark.parametrize(
    ("seed", "error"),
    [(1.0, TypeError), (True, TypeError), (None, TypeError), (-1, ValueError), (2**32, ValueError)],
)
def test_a_rejected_seed_changes_nothing(seed, error):
    ds.config.set_seed(3)
    with pytest.raises(error, match="seed"):
        ds.config.set_seed(seed)
    assert ds.config.get_seed() == 3


@SHUFFLED
def test_without_a_seed_every_iterator_has_another_order(dataset):
    assert firsts(dataset) != firsts(dataset)


@SHUFFLED
def test_with_a_seed_iterators_agree_and_epochs_and_seeds_differ(dataset):
    first, second = two_epochs(dataset, 1)
    assert firsts(dataset) == first
    assert len({tuple(order) for order in [first, second, *two_epochs(dataset, 2)]}) == 4


def test_65537_shuffled_rows_are_distinct_and_seeds_do_not_share_epochs():
    dataset = numbers(65_537, shuffle=True).batch(65_537)
    [first], [second] = two_epochs(dataset, 1)
    assert sorted(first) == sorted(second) == list(range(65_537))
    assert second != two_epochs(dataset, 2)[0][0]


@pytest.mark.parametrize("size", [1, 2, 4096, 4097, 8191, 8192, 8193, 20_000])
def test_a_permutation_is_the_same_whole_in_pieces_and_at_single_places(size):
    whole = Permutation(size, 9).slice(0, size).tolist()
    assert sorted(whole) == list(range(size))
    permutation = Permutation(size, 9)
    pieces = [permutation.slice(start, min(size, start + 999)) for start in range(0, size, 999)]
    assert np.concatenate(pieces).tolist() == whole
    assert permutation.at(range(size)[::-7]).tolist() == whole[::-7]


@pytest.mark.parametrize("dataset", [numbers(4, shuffle=True), numbers(4).shuffle(4)])
def test_every_order_of_a_few_rows_is_equally_likely(dataset):
    ds.config.set_seed(0)
    counts = Counter(map(tuple, firsts(dataset.batch(4).repeat(2400))))
    assert_uniform([counts[order] for order in itertools.permutations(range(4))])


@pytest.mark.parametrize("size", [4097, 10_000, 10**9])
def test_in_a_large_permutation_neighbours_land_anywhere_and_independently(size):
    pairs = np.array([Permutation(size, key).at([0, 1]) for key in range(1500)])
    for cells in pairs * 8 // size, pairs % 8:
        assert_uniform(np.bincount(cells[:, 0] * 8 + cells[:, 1], minlength=64))


def test_in_a_large_permutation_a_row_says_nothing_about_its_place_or_successor():
    size = 65_537
    rows = Permutation(size, 0).slice(0, size)
    for other in np.arange(size), np.roll(rows, 1):
        assert_uniform(np.bincount(rows * 32 // size * 32 + other * 32 // size))
        assert_uniform(np.bincount(rows % 32 * 32 + other % 32))


@pytest.mark.parametrize("draw", [*parts.GLOBAL_DRAWS, "rng"])
def test_draws_differ_between_rows_epochs_stages_and_seeds(draw):
    function = parts.map_function(draw)
    dataset = ds.NumpySlicesDataset({"a": np.zeros(70), "b": np.zeros(70)})
    dataset = dataset.map(function, "a").map(function, "b").repeat(2).batch(140)
    drawn = []
    for seed in 1, 2:
        ds.config.set_seed(seed)
        iterator = dataset.create_tuple_iterator()
        drawn += [*iterator, *iterator]
    assert len(np.unique(drawn)) == np.size(drawn) == 2 * 2 * 2 * 140


def test_a_rows_rng_does_not_depend_on_the_order_of_the_rows():
    ds.config.set_seed(0)
    sources = [numbers(70), stream(70), numbers(70, shuffle=True), numbers(70).shuffle(9)]
    drawn = [sorted(firsts(rows.map(lambda a, *, rng: a + rng.random()))) for rows in sources]
    assert drawn == [drawn[0]] * 4


def test_an_rng_parameter_that_is_not_keyword_only_is_left_alone():
    assert firsts(numbers(1).map(lambda a, rng=7: rng)) == [7]
