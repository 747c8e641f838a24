"""Sources whose length is wrong, or whose rows never come, and seeds that change nothing."""

import itertools

import numpy as np
import pytest
from torch.utils.data import DataLoader

import orchestra
import orchestra.dataset as ds
from orchestra.dataset import _drought
from orchestra.dataset.internal import Executor, Share
from orchestra.errors import PipelineError
from tests.support.toys import Crash, make_trainer, rows


class Claiming:
    def __init__(self, claimed, counts):
        self.claimed, self.counts, self.epoch = claimed, counts, 0

    def __len__(self):
        return self.claimed or self.counts[self.epoch]

    def __iter__(self):
        return iter(range(self.counts[self.epoch]))

    def set_epoch(self, epoch):
        self.epoch = epoch


@pytest.mark.parametrize("tells", [False, True])
@pytest.mark.parametrize("wrap", [lambda s: s, lambda s: DataLoader(range(9), None, sampler=s)])
@pytest.mark.parametrize("claimed", [2, 9, None])
def test_an_own_loop_gets_every_row_whatever_the_length(claimed, wrap, tells, warnings_logged):
    def attempt(crash=None):
        parts, source = {"seen": []}, Claiming(claimed, [4, 6, 3])
        data = wrap(source)
        with orchestra.LiveRun("run", parts, save_steps=1, disable_tqdm=True) as run:
            for epoch in run.epochs(3):
                if tells:
                    source.set_epoch(epoch)
                for row in run.batches(data):
                    parts["seen"].append(row)
                    if run.state.global_step == crash:
                        raise Crash
        return parts["seen"], run.state.epoch

    for crash in (3, 9, 11):
        with pytest.raises(Crash):
            attempt(crash)
    assert attempt() == ([*range(4), *range(6), *range(3)], 3)
    assert warnings_logged() == []


@pytest.mark.parametrize("claimed", [4, 8])
def test_a_pipeline_reads_every_row_and_names_a_wrong_length(claimed, warnings_logged):
    source = ds.GeneratorDataset(Claiming(claimed, [6, 6]), "x")
    assert [int(x) for [x] in source.cache().repeat(2)] == [*range(6)] * 2
    [warning] = warnings_logged()
    assert f"len() is {claimed}, but it gives {'more' if claimed < 6 else 6} rows" in warning
    assert [int(x) for part in source.split([0.5, 0.5]) for [x] in part] == [*range(6)]


@pytest.mark.parametrize("claimed", [3, 9])
def test_ranks_refuse_to_share_out_a_repeat_by_a_wrong_length(claimed):
    def on_a_rank(dataset):
        return Executor(dataset.repeat(2).batch(2)._plan, 0, share=Share(0, 2)).next_rows(9)

    source = ds.GeneratorDataset(Claiming(claimed, [6, 6]), "x")
    assert len(on_a_rank(source.rename("x", "y"))) == 6
    with pytest.raises(PipelineError, match="Correct its __len__"):
        on_a_rank(source.map(abs))


def test_a_right_length_gets_no_warning(warnings_logged):
    for limit in (None, 2, 100):
        list(ds.GeneratorDataset(Claiming(None, [4, 6]), "x", num_samples=limit).repeat(2))
    assert warnings_logged() == []


@pytest.fixture
def slow_rows(monkeypatch):
    """Each read that gives nothing takes an eighth of a second."""
    monkeypatch.setattr(_drought, "monotonic", itertools.count(0, 0.125).__next__)


def numbers(count=4):
    return ds.NumpySlicesDataset(np.arange(count), "x", shuffle=False)


def bad(_):
    raise ValueError("bad")


BARREN = {
    "filter": lambda rows: rows.filter(lambda _: False),
    "threads": lambda rows: rows.map(abs, None, None, 2, python_multiprocessing=False).filter(
        lambda x: x < 0
    ),
    "batches": lambda rows: rows.shuffle(8).batch(2).filter(lambda _: False).prefetch(),
    "skips": lambda rows: rows.map(bad, on_error="skip"),
    "pack": lambda rows: rows.map(lambda _: np.zeros(0)).pack(4),
}


@pytest.mark.parametrize("barren", BARREN.values(), ids=list(BARREN))
def test_an_endless_repeat_that_gives_nothing_warns_and_fails(barren, slow_rows, warnings_logged):
    ds.config.set_max_bad_share(1)
    ds.config.set_worker_timeout(20)
    with pytest.raises(PipelineError, match=r"has given nothing .* endless repeat\(\), in 20 s"):
        next(iter(barren(numbers().repeat())))
    [warning] = warnings_logged()
    assert "may never give a row" in warning


def test_a_stream_that_gives_nothing_warns_once_and_goes_on(slow_rows, warnings_logged):
    late = ds.GeneratorDataset(itertools.count(), "x").filter(lambda x: x >= 3000)
    assert next(iter(late)) == [3000]
    [warning] = warnings_logged()
    assert warning.startswith("filter 1 (<lambda>) has given nothing")


def test_rare_matches_are_no_alarm(slow_rows, warnings_logged):
    one_a_pass = numbers(3000).repeat().filter(lambda x: x == 2999)
    assert list(itertools.islice(one_a_pass, 2)) == [[2999]] * 2
    assert list(numbers(3000).filter(lambda _: False)) == []
    assert warnings_logged() == []


def test_a_draw_that_keeps_a_row_only_after_many_passes_is_no_alarm(warnings_logged):
    ds.config.set_seed(0)
    lucky = numbers(2).repeat().filter(lambda _, *, rng: rng.random() < 0.002)
    assert (len(list(lucky.take(2))), warnings_logged()) == (2, [])


def test_an_endless_repeat_of_nothing_says_why_it_ends(warnings_logged):
    assert list(numbers().filter(lambda _: False).repeat()) == []
    [warning] = warnings_logged()
    assert "a whole pass of its input gave no row" in warning


@pytest.mark.parametrize(
    ("dataset_seed", "seed", "shuffle", "warns"),
    [(0, 1, True, 1), (1, 1, True, 0), (None, 1, True, 0), (0, 42, True, 0), (0, 1, False, 0)],
)
def test_a_seed_that_cannot_reorder_a_pipeline_is_named(
    dataset_seed, seed, shuffle, warns, warnings_logged
):
    if dataset_seed is not None:
        orchestra.set_seed(dataset_seed)
    pipeline = ds.GeneratorDataset(rows(4), shuffle=shuffle)
    make_trainer(seed=seed, max_steps=1, trainer={"train_dataset": pipeline}).train()
    assert ["seed=1 does not reorder" in each for each in warnings_logged()] == [True] * warns


def test_an_order_that_is_fixed_on_purpose_gets_no_warning(warnings_logged):
    orchestra.set_seed(1)
    ds.config.set_seed(0)
    pipeline = ds.GeneratorDataset(rows(4), shuffle=True)
    make_trainer(seed=1, max_steps=1, trainer={"train_dataset": pipeline}).train()
    assert warnings_logged() == []
