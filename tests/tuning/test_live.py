"""Autotune on real pipelines and workers. Only the clock is the test's."""

import json
import os
import random
from pathlib import Path

import numpy as np
import pytest
import torch

import orchestra
import orchestra.dataset as ds
from orchestra import Run
from orchestra.events import StageTuned
from tests.support.dataset_internals import tuner
from tests.support.toys import make_trainer
from tests.support.tuning import restless_autotune
from tests.workers.helpers import worker_pids


@pytest.fixture(autouse=True)
def _two_cores(monkeypatch):
    monkeypatch.setattr(tuner, "available_cores", lambda: 2)
    ds.config.set_seed(0)


def read(clock, seconds, workers="auto", rows=150):
    """Return the draws, the processes that made them, and the changes of workers."""

    def stamp(x):
        return clock.spend(seconds, (random.random(), os.getpid()))

    bus, changes = orchestra.EventBus(), []
    bus.subscribe(StageTuned, changes.append)
    data = ds.NumpySlicesDataset(np.arange(rows), "a").map(stamp, "a", ["draw", "pid"], workers)
    draws, places = zip(*data.create_tuple_iterator(num_epochs=1, bus=bus), strict=True)
    return draws, places, [change for change in changes if change.setting == "workers"]


def test_auto_moves_slow_rows_to_workers_says_why_and_changes_no_draw(clock, capfd):
    draws, places, [change, *_] = read(clock, 0.01)
    assert draws == read(clock, 0.01, workers=1)[0]
    assert places[0] == os.getpid() != places[-1]
    assert (change.stage, change.old) == ("map 1 (stamp)", 0)
    assert "a row takes 10 ms" in change.reason
    assert capfd.readouterr().err == ""
    assert not worker_pids()


def test_auto_leaves_cheap_rows_inline(clock):
    _, places, changes = read(clock, 1e-5, rows=30_000)
    assert (set(map(int, places)), changes) == ({os.getpid()}, [])


def test_an_owner_gives_no_workers_to_code_that_is_not_declared_pure(clock):
    ds.config.set_enable_autotune(True)
    ds.config.set_autotune_interval(20)
    _, places, changes = read(clock, 0.01, workers=None)
    assert (set(map(int, places)), changes) == ({os.getpid()}, [])


def test_the_next_run_starts_from_the_saved_result(clock):
    ds.config.set_autotune_file("tuned/results.json")
    *_, [tuned, *_] = read(clock, 0.01)
    _, places, [loaded, *_] = read(clock, 0.01, rows=20)
    assert (loaded.new, loaded.reason) == (tuned.new, "an earlier run saved it")
    assert os.getpid() not in places


def test_a_saved_result_shrinks_to_a_smaller_machine(clock):
    ds.config.set_autotune_file("results.json")
    read(clock, 0.01)
    saved = json.loads(Path("results.json").read_text())
    [entry] = saved["pipelines"].values()
    entry["cores"], entry["stages"]["map 1 (stamp)"]["workers"] = 64, 64
    Path("results.json").write_text(json.dumps(saved))
    assert read(clock, 0.01, rows=5)[2][0].new == 2


@pytest.mark.parametrize("text", ["notes", "[1]", '{"orchestra_autotune": 1, "pipelines": [3]}'])
def test_another_file_is_refused_and_kept(text):
    Path("mine.json").write_text(text)
    with pytest.raises(ValueError, match=r"mine\.json does not hold autotune's results"):
        ds.config.set_autotune_file("mine.json")
    assert (ds.config.get_autotune_file(), Path("mine.json").read_text()) == (None, text)


def test_a_file_that_cannot_be_written_is_one_warning(clock, warnings_logged):
    ds.config.set_autotune_file("results.json")
    Path(f".results.json.{os.getpid()}").mkdir()
    assert len(read(clock, 0.01)[0]) == 150
    [warning] = warnings_logged()
    assert "Cannot save autotune's results" in warning


def test_changes_are_journaled_outside_the_history_and_no_worker_is_left():
    rows = ds.NumpySlicesDataset({"x": np.ones((40, 2)), "labels": np.ones(40)})
    parts = {"train_dataset": rows.map(lambda x: x * random.random(), None, None, 2).prefetch()}
    make_trainer("plain", trainer=parts).train()
    with restless_autotune(0):
        make_trainer("tuned", trainer=parts).train()
    changes = list(Run("tuned").events(StageTuned))
    assert {change.setting for change in changes} == {"workers", "chunk_rows", "depth"}
    assert min(change.new for change in changes) == 1  # never inline on the prefetch thread
    assert list(Run("tuned").events()) == list(Run("plain").events())
    assert not worker_pids()


def test_a_pure_stage_sums_alike_inline_and_in_workers():
    def centred(x):
        image = torch.from_numpy(x)
        return (image - image.mean()).numpy()

    images = ds.NumpySlicesDataset(np.random.default_rng(0).random((8, 150_000), np.float32))
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        inline, in_workers = (list(images.map(centred, None, None, n)) for n in ("auto", 2))
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(before)
    np.testing.assert_array_equal(inline, in_workers)


def test_an_iterator_that_has_failed_gives_up_autotune():
    ds.config.set_enable_autotune(True)
    with pytest.raises(RuntimeError, match="ZeroDivisionError") as _still_held:
        list(ds.NumpySlicesDataset([1]).map(lambda x: 1 // 0))
    ds.profiling_manager().init()
