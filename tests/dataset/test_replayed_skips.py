"""A row that was skipped before a save stays skipped in whatever a resume makes again."""

import json
import random

import numpy as np
import pytest

import orchestra.dataset as ds
from orchestra import events
from orchestra.errors import ResumeError
from tests.dataset.helpers import numbers, read, stored

BAD = {3, 70, 150}


def loader(bad):
    def load(a):
        before = random.random()
        if int(a) in bad:
            raise OSError("the server is away")
        return np.array([a, before, np.random.random()])

    return load


class Items:
    def __init__(self, bad):
        self.load = loader(bad)

    def __len__(self):
        return 400

    def __getitem__(self, index):
        return self.load(index)


class Reader:
    def __init__(self, bad):
        self.bad, self.indices = bad, iter(range(400))

    def __iter__(self):
        return self

    def __next__(self):
        if (index := next(self.indices)) in self.bad:
            raise OSError("the server is away")
        return index


def mapped(bad, **more):
    return numbers(400).map(loader(bad), on_error="skip", **more)


PLANS = {
    "shuffle": lambda bad: mapped(bad).shuffle(100),
    "workers": lambda bad: mapped(bad, num_parallel_workers=2).shuffle(100),
    "later workers": lambda bad: mapped(bad).map(abs, num_parallel_workers=2),
    "prefetch": lambda bad: mapped(bad, num_parallel_workers=2).prefetch(64),
    "two shuffles": lambda bad: mapped(bad).shuffle(50).repeat(2).shuffle(50),
    "concat": lambda bad: (mapped(bad).take(160) + mapped(())).shuffle(100),
    "pack": lambda bad: mapped(bad).pack(2),
    "bucket": lambda bad: mapped(bad).bucket_batch_by_length("a", [9], [2, 2], lambda a: a[0]),
    "map_batches": lambda bad: mapped(bad).map_batches(np.abs, batch_size=256),
    "cache": lambda bad: mapped(bad).cache(),
    "source": lambda bad: ds.GeneratorDataset(Items(bad), shuffle=False, on_error="skip").shuffle(
        100
    ),
    "stream": lambda bad: ds.GeneratorDataset(lambda: Reader(bad), on_error="skip").shuffle(100),
}


@pytest.fixture(autouse=True)
def _seeded():
    ds.config.set_seed(0)


@pytest.mark.parametrize("plan", PLANS)
def test_rows_that_load_in_the_rerun_stay_skipped(plan):
    stop = {"pack": 240, "bucket": 80}.get(plan, 160)
    with (
        PLANS[plan](BAD).create_dict_iterator() as first,
        PLANS[plan](()).create_dict_iterator() as second,
    ):
        read(first, stop)
        second.load_state_dict(stored(first))
        third_state = stored(second)
        expected = read(first, 110)
        assert read(second, 110) == expected
        second.load_state_dict(third_state)
        assert read(second, 110) == expected


def test_a_skip_that_a_held_row_carries_is_published_after_the_resume():
    def iterator(bad):
        bus, heard = events.EventBus(), []
        bus.subscribe(events.RowSkipped, heard.append)
        return mapped(bad).shuffle(400).create_dict_iterator(bus=bus), heard

    (first, expected), (second, heard) = iterator(BAD), iterator(())
    next(first)
    second.load_state_dict(stored(first))

    assert read(second, 397) == read(first, 397)
    assert heard == expected
    assert len(heard) == 3


def test_a_cache_that_another_iterator_filled_keeps_its_skips():
    list(data := mapped(BAD).cache())
    first, second = data.create_dict_iterator(), mapped(()).cache().create_dict_iterator()
    read(first, 420)
    second.load_state_dict(stored(first))
    assert read(second, 400) == read(first, 400)


@pytest.mark.parametrize("plan", ["shuffle", "workers", "cache", "source", "stream"])
def test_a_row_that_was_good_and_fails_in_the_replay_is_refused(plan):
    with PLANS[plan](BAD).create_dict_iterator() as first:
        read(first, 100)
        with pytest.raises(ResumeError, match=r"row 99 again, which was good.*server is away"):
            PLANS[plan]({*BAD, 99}).create_dict_iterator().load_state_dict(stored(first))


def test_a_filter_that_keeps_other_rows_in_the_replay_is_refused():
    def iterator(missing):
        return numbers(400).filter(lambda a: a != missing).shuffle(100).create_dict_iterator()

    read(first := iterator(50), 20)
    with pytest.raises(ResumeError, match="other rows now come"):
        iterator(-1).load_state_dict(stored(first))


def test_a_state_holds_only_the_skips_that_a_resume_comes_to():
    def load(a):
        return a if a % 5 else 1 // 0

    rows = numbers(20_000).map(load, on_error="skip").shuffle(10).batch(100).create_dict_iterator()
    read(rows, 150)
    assert len(json.dumps(rows.state_dict())) < 4000
