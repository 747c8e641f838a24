"""Long curves become short ones that keep what matters."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestra.runs import outliers_of
from tests.support.internals import Sample, Series, thinned


@given(st.lists(st.floats(), min_size=1, max_size=200), st.integers(3, 50))
def test_thinning_keeps_the_ends_the_extremes_and_a_gap(values, points):
    values = np.array(values)
    steps, kept = thinned(np.arange(len(values), dtype=float), values, points)
    assert len(steps) <= points + 2
    assert (steps[0], steps[-1]) == (0, len(values) - 1)
    np.testing.assert_equal(kept, values[steps.astype(int)])
    assert np.isfinite(kept).all() == np.isfinite(values).all()
    if len(finite := values[np.isfinite(values)]):
        assert {finite.min(), finite.max()} <= set(kept)


def test_a_series_stays_small_and_keeps_each_spike():
    values = np.random.default_rng(0).random(200_000)
    values[spikes := [7, 50_001, 120_345, 199_998]] = 5
    series = Series()
    for start in range(0, len(values), 1000):
        series.extend(list(range(start, start + 1000)), values[start : start + 1000].tolist())
    steps, kept = series.points()
    assert len(steps) < 20_000
    assert steps[kept == 5].tolist() == spikes


@given(st.lists(st.integers(0, 30)), st.integers(1, 10))
def test_a_sample_is_evenly_spaced(lengths, size):
    sample = Sample(size)
    for length in lengths:
        sample.extend(list(range(sample.total, sample.total + length)))
    assert min(sample.total, size // 2) <= len(sample.items) <= size
    assert len(set(np.diff(sample.items))) <= 1


@pytest.mark.parametrize("count", [0, 1, 2, 5, 40, 5000])
def test_the_first_steps_of_a_falling_loss_are_no_spikes(count):
    assert outliers_of(10 / np.arange(1, count + 1), 10) == []


def test_spikes_are_judged_by_their_neighbourhood():
    losses = 10 / np.arange(1, 5001) ** 0.5 + np.random.default_rng(0).normal(0, 0.01, 5000)
    losses[[3000, 4999]] += [1, 0.5]
    assert [spike.at for spike in outliers_of(losses, 10)] == [3000, 4999]


def test_a_jump_that_lasts_is_found_where_it_began():
    assert [spike.at for spike in outliers_of(np.repeat([1.0, 4.0], 100), 10)] == [100]


@given(st.lists(st.floats(), max_size=60))
def test_any_losses_give_distinct_steps_and_no_warning(losses):
    found = [spike.at for spike in outliers_of(np.array(losses, float), 4)]
    assert len(set(found)) == len(found) <= 4
