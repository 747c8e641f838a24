"""`prefetch(inline=True)` takes other paths through the stages before it, to the same rows."""

import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import orchestra
import orchestra.dataset as ds
from orchestra.errors import PipelineError
from tests.dataset.helpers import firsts, resumed

ITEMS = {
    "reused": lambda n, buffer=np.zeros(2): np.add(n, np.random.random(2), out=buffer),  # noqa: B008
    "scalar": lambda n: np.array(n + random.random(), np.float32),
    "transposed": lambda n: np.arange(n, n + 6).reshape(2, 3).T,
    "two dtypes": lambda n: np.array([n], np.int16 if n % 700 < 500 else np.float32),
    "big-endian": lambda n: np.array([n], ">i4"),
    "text": lambda n: np.array([str(n)]),
    "ragged": lambda n: np.arange(n, n + 1 + (n % 400 == 399)),
    "pair": lambda n: (np.array([n]), n % 3),
}


def described(iterator, count):
    """Ask so many times, also past the end of an epoch."""
    rows = (next(iterator, ()) for _ in range(count))
    return [[(each.dtype, each.shape, each.tobytes()) for each in row] for row in rows]


@given(
    kind=st.sampled_from(sorted(ITEMS)),
    length=st.integers(900, 1500),
    capacity=st.sampled_from([None, 2, 64, 257]),
    size=st.sampled_from([7, 32]),
    drops=st.booleans(),
    ahead=st.sampled_from([3, 20, 80]),
    cut=st.integers(0, 60),
)
def test_the_batches_and_a_resume_are_those_without_it(
    kind, length, capacity, size, drops, ahead, cut
):
    orchestra.set_seed(0)
    rows = ds.GeneratorDataset(lambda: map(ITEMS[kind], range(length)))
    rows = rows.shuffle(capacity) if capacity else rows
    batches = (rows.padded_batch if kind == "ragged" else rows.batch)(size, drop_remainder=drops)
    count = cut + length // size + 3
    expected = described(batches.create_tuple_iterator(), count)

    first = (prefetched := batches.prefetch(ahead, inline=True)).create_tuple_iterator()
    head = described(first, cut)
    assert head + described(resumed(prefetched, first), count - cut) == expected
    assert head + described(first, count - cut) == expected


def counted(made, length=1000):
    def generate():
        for number in range(length):
            made.append(number)
            yield np.full(10, number)

    return ds.GeneratorDataset(generate, "x")


def test_it_runs_ahead_only_as_far_as_it_is_told_and_the_memory_allows():
    def rows_made(dataset_of):
        firsts(dataset_of(counted(made := []).batch(10)), 2)
        return len(made)

    assert rows_made(lambda batches: batches.prefetch(30)) == 20
    assert rows_made(lambda batches: batches.prefetch(30, inline=True)) == 310
    ds.config.set_read_ahead_bytes(3000)
    assert rows_made(lambda batches: batches.prefetch(30, inline=True)) == 40


def test_the_callers_draws_are_those_without_it():
    def draws(dataset):
        orchestra.set_seed(0)
        return [(np.random.normal(), random.random(), torch.rand(1).item()) for _ in dataset]

    batches = counted([], 100).map(lambda x: x + np.random.normal()).batch(4)
    assert draws(batches.prefetch(8, inline=True)) == draws(batches)


def test_an_error_comes_after_the_whole_batches_before_it():
    failing = ds.GeneratorDataset(lambda: (np.array([1 // (25 - n)]) for n in range(99)), "x")
    iterator = failing.batch(4).prefetch(16, inline=True).create_tuple_iterator()

    assert len(firsts(iterator, 6)) == 6
    with pytest.raises(PipelineError, match="row 25"):
        next(iterator)


def test_a_source_with_a_state_of_its_own_does_not_run_ahead(capsys):
    class Endless:
        count = 0

        def __iter__(self):
            while True:
                self.count += 1
                yield self.count

        def state_dict(self):
            return {"count": self.count}

        def load_state_dict(self, state):
            self.count = state["count"]

    rows = ds.GeneratorDataset(source := Endless(), "x").prefetch(50, inline=True)
    assert (firsts(rows, 3), source.count) == ([1, 2, 3], 3)
    rows.explain()
    assert "no effect, since its source has a state of its own" in capsys.readouterr().out
