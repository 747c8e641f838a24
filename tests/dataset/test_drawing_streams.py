"""A stream with a state of its own resumes with the same draws, whatever its `__iter__` draws."""

import random

import numpy as np
import pytest
import torch

import orchestra.dataset as ds
from tests.dataset.helpers import read, stored

DRAWS = {
    "torch": lambda: torch.randn(()).item(),
    "numpy": np.random.standard_normal,
    "python": lambda: random.gauss(0, 1),
}


class Plain:
    def __init__(self, draw, size=70):
        self.draw, self.size, self.at, self.made = draw, size, 0, 0

    def __iter__(self):
        return self.rows(0)

    def rows(self, shift):
        while self.at < self.size:
            self.at, self.made = self.at + 1, self.made + 1
            yield self.at, shift + self.draw()
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


class Eager(Plain):
    def __iter__(self):
        return self.rows(self.draw())


class Lazy(Plain):
    def __iter__(self):
        yield from self.rows(self.draw())


class Rejecting(Lazy):
    """Its place depends on its draws."""

    def __iter__(self):
        return (row for row in super().__iter__() if random.random() < 0.9)


class Private(Lazy):
    """Its state leaves its generator out."""

    def __init__(self, draw, size=70):
        super().__init__(np.random.default_rng(0).random, size)


class MakesItsGenerator(Plain):
    rng = None

    def __iter__(self):
        self.rng = self.rng or random.Random(0)
        self.draw = self.rng.random
        return self.rows(0)


class SavesItsGenerator(Plain):
    def __init__(self, draw, size=70):
        self.rng, self.loaded = random.Random(0), None
        super().__init__(self.rng.random, size)

    def __iter__(self):
        if self.loaded:
            self.rng.setstate(self.loaded)
        self.loaded = None
        return self.rows(0)

    def state_dict(self):
        return {"at": self.at, "rng": self.loaded or self.rng.getstate()}

    def load_state_dict(self, state):
        self.at, self.loaded = state["at"], state["rng"]


def iterator(stream, then=lambda data: data):
    ds.config.set_seed(0)
    return then(ds.GeneratorDataset(stream, ["at", "noise"])).create_dict_iterator()


def assert_resumes(make, stops, then=lambda data: data):
    expected, first, done = read(iterator(make(), then), max(stops) + 80), iterator(make(), then), 0
    for stop in stops:
        assert read(first, stop - done) == expected[done:stop]
        second, done = iterator(make(), then), stop
        second.load_state_dict(stored(first))
        assert read(second, 80) == expected[stop : stop + 80], stop


@pytest.mark.parametrize("draw", DRAWS)
@pytest.mark.parametrize("kind", [Plain, Eager, Lazy])
def test_it_resumes_at_any_row(kind, draw, warnings_logged):
    assert_resumes(lambda: kind(DRAWS[draw]), [0, 1, 2, 9, 63, 64, 65, 70, 71, 72, 100])
    assert not warnings_logged()


@pytest.mark.parametrize("kind", [Rejecting, Private, MakesItsGenerator, SavesItsGenerator])
def test_other_kinds_of_draws_resume_too(kind, warnings_logged):
    assert_resumes(lambda: kind(DRAWS["torch"]), [0, 1, 2, 9, 63, 64, 65, 70, 71, 72, 100])
    assert not warnings_logged()


@pytest.mark.parametrize("kind", [Lazy, Rejecting, Private])
def test_it_resumes_deep_in_a_pass(kind, warnings_logged):
    assert_resumes(lambda: kind(DRAWS["python"], 1500), [1024, 1088, 1089, 1200])
    assert not warnings_logged()


@pytest.mark.parametrize(
    "then",
    [
        lambda data: data.shuffle(10).batch(3),
        lambda data: data.take(20).repeat(2),
        lambda data: data.map(abs, num_parallel_workers=2),
    ],
    ids=["shuffle", "take", "workers"],
)
def test_it_resumes_under_later_stages(then):
    assert_resumes(lambda: Lazy(DRAWS["torch"]), [1, 22, 45], then)


@pytest.mark.parametrize(("kind", "most"), [(Plain, 30), (Eager, 30), (Lazy, 1200)])
def test_a_resume_does_not_read_the_whole_pass(kind, most):
    first = iterator(kind(random.random, 10**6), lambda data: data.batch(1000))
    read(first, 9)

    second = iterator(stream := kind(random.random, 10**6), lambda data: data.batch(1000))
    second.load_state_dict(stored(first))

    assert stream.made <= most
    assert read(second, 1) == read(first, 1)


def test_a_state_dict_that_draws_leaves_the_models_stream_alone():
    class Starting(Plain):
        def state_dict(self):
            torch.rand(1)
            return super().state_dict()

    before = torch.get_rng_state()
    rows = iterator(Starting(DRAWS["torch"]))
    rows.state_dict()
    read(rows, 3)

    assert torch.get_rng_state().equal(before)
