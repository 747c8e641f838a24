"""The user's own generators are keyed by position, as the global ones are."""

import multiprocessing
import random
from functools import partial

import numpy as np
import pytest
import torch

import orchestra.dataset as ds
from tests.dataset.helpers import firsts, numbers, read, stored

MODULES_OWN = np.random.default_rng(0)
KINDS = {
    "default_rng": np.random.default_rng,
    "RandomState": np.random.RandomState,
    "RandomState on PCG64": lambda seed: np.random.RandomState(np.random.PCG64(seed)),
    "Random": random.Random,
    "torch": lambda seed: torch.Generator().manual_seed(seed),
}


def draw(generator, a=None):
    if isinstance(generator, torch.Generator):
        return torch.randn((), generator=generator).item()
    return generator.gauss(0, 1) if isinstance(generator, random.Random) else generator.normal()


def from_the_module(a):
    return draw(MODULES_OWN)


class Noise:
    def __init__(self, generator):
        self.parts = {"inner": [generator]}

    def __call__(self, a):
        return draw(self.parts["inner"][0])

    __getitem__ = __call__

    def __len__(self):
        return 100


class Slotted:
    __slots__ = ("normal",)

    def __init__(self, generator):
        self.normal = generator.normal

    def __call__(self, a):
        return self.normal()


class Lazy:
    rng = None

    def __call__(self, a):
        self.rng = self.rng or random.Random(0)
        return self.rng.random()


def mapped(function, workers):
    return numbers(100).map(function, num_parallel_workers=workers)


PLANS = {
    "attribute": lambda g, n: mapped(Noise(g), n),
    "slot": lambda g, n: mapped(Slotted(g), n),
    "closure": lambda g, n: mapped(lambda a: draw(g), n),
    "default": lambda g, n: mapped(lambda a, g=g: draw(g), n),
    "partial": lambda g, n: mapped(partial(draw, g), n),
    "method": lambda g, n: mapped(Noise(g).__call__, n),
    "global": lambda g, n: mapped(lambda a: -from_the_module(a), n),
    "source": lambda g, n: ds.GeneratorDataset(Noise(g), num_parallel_workers=n).shuffle(20),
    "stream": lambda g, n: ds.GeneratorDataset(lambda: (draw(g) for _ in range(100))),
    "per_batch_map": lambda g, n: numbers(100).batch(
        1, per_batch_map=lambda a, info: [draw(g)], num_parallel_workers=n
    ),
    "filter": lambda g, n: mapped(Noise(g), n).filter(lambda a: draw(g) < 1),
}


@pytest.fixture
def seeded():
    ds.config.set_seed(0)


def assert_keyed(make):
    expected = read(make(1).create_dict_iterator(), 170)
    assert len(set(map(str, expected))) >= 169
    for workers, stop in ((1, 70), (2, 105)):
        with (
            make(workers).create_dict_iterator() as first,
            make(3 - workers).create_dict_iterator() as second,
        ):
            assert read(first, stop) == expected[:stop]
            second.load_state_dict(stored(first))
            assert read(second, 170 - stop) == expected[stop:]


@pytest.mark.parametrize("plan", PLANS)
def test_draws_are_the_same_under_workers_and_after_a_resume(plan, seeded, warnings_logged):
    assert_keyed(lambda workers: PLANS[plan](np.random.default_rng(0), workers))
    assert not warnings_logged()


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_is_keyed_by_its_own_seed_and_left_as_it_was(kind, seeded):
    assert_keyed(lambda workers: mapped(Noise(KINDS[kind](0)), workers))
    generator, untouched = KINDS[kind](1), KINDS[kind](1)
    rows = []
    for [row] in mapped(Noise(generator), 1):
        rows.append(row.item())
        assert draw(generator) == draw(untouched)  # as a model that shares it would

    assert rows == firsts(mapped(Noise(KINDS[kind](1)), 1))
    assert rows != firsts(mapped(Noise(KINDS[kind](2)), 1))


def test_spawned_workers_find_a_modules_generator(seeded):
    before = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method("spawn", force=True)
    try:
        assert firsts(mapped(from_the_module, 2)) == firsts(mapped(from_the_module, 1))
    finally:
        multiprocessing.set_start_method(before, force=True)


def test_a_generator_without_a_seed_resumes():
    first, second = (mapped(Noise(random.Random()), 1).create_dict_iterator() for _ in range(2))
    read(first, 5)
    second.load_state_dict(stored(first))
    assert read(second, 200) == read(first, 200)


def test_without_a_dataset_seed_each_loop_draws_anew_and_each_script_alike():
    data = mapped(Noise(random.Random(0)), 1)
    assert firsts(data) == firsts(mapped(Noise(random.Random(0)), 1)) != firsts(data)


def test_equal_generators_stay_in_step_and_a_shared_one_does_not_repeat(seeded):
    def pairs(one, other):
        data = ds.NumpySlicesDataset({"a": [0] * 70, "b": [0] * 70})
        return [a == b for a, b in data.map(Noise(one), "a").map(Noise(other), "b")]

    assert all(pairs(random.Random(0), random.Random(0)))
    assert not any(pairs(*[random.Random(0)] * 2))


def test_the_parts_of_a_shuffled_hugging_face_stream_keep_their_rows(seeded):
    datasets = pytest.importorskip("datasets")
    whole = datasets.Dataset.from_dict({"a": range(30)}).to_iterable_dataset()
    part = whole.shuffle(seed=1, buffer_size=30).take(10)
    assert [row["a"] for row in part] == firsts(ds.GeneratorDataset(part))


def test_an_error_leaves_the_generator_as_it_was(seeded):
    generator = random.Random(0)
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        firsts(numbers(3).map(lambda a: generator.random() / 0))
    assert generator.getstate() == random.Random(0).getstate()


def test_only_a_state_with_generators_is_of_format_2(seeded):
    assert mapped(abs, 1).create_dict_iterator().state_dict()["version"] == 1
    assert mapped(from_the_module, 1).create_dict_iterator().state_dict()["version"] == 2


def test_a_state_of_format_1_goes_on_with_its_old_draws(seeded, warnings_logged):
    read(old := mapped(abs, 1).create_dict_iterator(), 5)
    rows, plain = mapped(Noise(random.Random(0)), 1).create_tuple_iterator(), random.Random(0)
    rows.load_state_dict(stored(old))

    assert firsts(rows) + firsts(rows) == [draw(plain) for _ in range(195)]
    assert rows.state_dict()["version"] == 1
    assert "older release" in warnings_logged()[0]


class LazyStream(Lazy):
    def __iter__(self):
        return map(self, range(10))


@pytest.mark.parametrize(
    "make",
    [
        lambda: mapped(Lazy(), 1),
        lambda: mapped(Lazy(), 2),
        lambda: ds.GeneratorDataset(LazyStream()),
        lambda: numbers(100).map(
            Noise(random.Random(0)), num_parallel_workers=2, python_multiprocessing=False
        ),
    ],
    ids=["lazy", "lazy in workers", "lazy in a stream", "threads"],
)
def test_one_that_cannot_be_keyed_is_named_at_the_first_save(make, warnings_logged):
    with make().create_dict_iterator() as rows:
        read(rows, 50)
        assert not warnings_logged()
        rows.state_dict()
        rows.state_dict()
    [warning] = warnings_logged()
    assert "rng in" in warning or "parts['inner'][0] in map 1" in warning


def test_one_that_is_made_for_each_row_or_pass_is_no_cause_for_a_warning(warnings_logged):
    class Fresh:
        def __call__(self, a):
            self.rng = random.Random(int(a))
            return self.rng.random()

        def __iter__(self):
            self.rng = random.Random(0)
            return (self.rng.random() for _ in range(10))

    rows = ds.GeneratorDataset(Fresh()).map(Fresh()).batch(2).create_dict_iterator()
    for _ in range(14):
        read(rows, 1)
        rows.state_dict()
    assert not warnings_logged()
