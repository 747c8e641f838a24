"""Autotune does not trade memory for speed without bound."""

import os
import sys

import numpy as np
import psutil
import pytest

import orchestra
import orchestra.dataset as ds
from orchestra.events import StageTuned
from tests.support.dataset_internals import tuner
from tests.workers.helpers import worker_pids

ROW_BYTES, BUDGET = 4 << 20, 24 << 20


def memory_held():
    """That of this process and its workers, with the memory files in which rows travel."""
    pids = [os.getpid(), *worker_pids()]
    files = [each for pid in pids for each in os.scandir(f"/proc/{pid}/fd")]
    in_files = (each.stat().st_size for each in files if "memfd" in os.path.realpath(each))
    return sum(psutil.Process(pid).memory_info().rss for pid in pids) + sum(in_files)


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's memory figures")
def test_an_autotuned_map_over_large_rows_is_level_and_within_budget_for_10_epochs(
    clock, monkeypatch
):
    monkeypatch.setattr(tuner, "available_cores", lambda: 2)
    ds.config.set_read_ahead_bytes(BUDGET)
    bus, changes, made, ahead, held = orchestra.EventBus(), [], [], [], []
    bus.subscribe(StageTuned, changes.append)

    def generate():
        for index in range(16):
            made.append(index)
            yield np.full(ROW_BYTES, index, np.uint8)

    data = ds.GeneratorDataset(generate).map(
        lambda row: clock.spend(0.1, row + 1), num_parallel_workers="auto"
    )
    with data.create_tuple_iterator(bus=bus) as iterator:
        for _ in range(10):
            for _ in iterator:
                ahead.append(len(made) - len(ahead) - 1)
            held.append(memory_held())

    assert any(change.setting == "workers" and change.new for change in changes)
    assert (len(ahead), min(ahead)) == (160, 0)
    assert ROW_BYTES <= max(ahead) * ROW_BYTES <= BUDGET
    assert min(held[-3:]) - max(held[:3]) < BUDGET
