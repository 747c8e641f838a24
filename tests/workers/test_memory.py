"""What workers cost in memory, and how large rows travel."""

import errno
import os
import sys

import numpy as np
import pytest

import orchestra.dataset as ds
from tests.dataset.helpers import numbers
from tests.workers.helpers import output_of

MB = 1 << 20


def refusing(code):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    return refuse


@pytest.mark.parametrize(
    "broken", [None, "memfd_create", "pwrite"], ids=["shared", "no memory file", "a full one"]
)
def test_rows_of_20_mb_travel_both_ways_and_arrive_writable(broken, monkeypatch, start_with):
    if broken:
        start_with("fork")  # so that the workers inherit the fault
        monkeypatch.setattr(os, broken, refusing(errno.ENOSPC), raising=False)
    ramp = np.arange(5 * MB, dtype=np.int32)
    dataset = numbers(4).map(lambda x: ramp + np.int32(x))

    rows = [row[0] for row in dataset.map(np.negative, num_parallel_workers=2)]

    assert [np.array_equal(row, -ramp - index) for index, row in enumerate(rows)] == [True] * 4
    assert all(row.flags.writeable for row in rows)


@pytest.mark.parametrize(
    "make",
    [
        lambda: np.arange(40_000.0).reshape(200, 200).T,
        lambda: np.arange(40_000.0)[::2],
        lambda: np.arange(9000).astype("datetime64[s]"),
        lambda: np.array(["text"] * 9000),
        lambda: np.zeros((0, 3)),
    ],
    ids=["transposed", "strided", "dates", "text", "empty"],
)
def test_arrays_of_any_layout_cross_unchanged(make):
    [row] = numbers(1).map(lambda x: make(), num_parallel_workers=2)
    np.testing.assert_array_equal(row[0], make(), strict=True)


@pytest.mark.parametrize("processes", [True, False], ids=["processes", "threads"])
def test_rows_read_ahead_for_workers_stay_within_the_bytes_allowed(processes):
    ds.config.set_read_ahead_bytes(8 * MB)
    made = []

    def generate():
        for index in range(60):
            made.append(index)
            yield np.zeros(MB, np.uint8)

    dataset = ds.GeneratorDataset(generate).map(
        np.copy, num_parallel_workers=3, python_multiprocessing=processes
    )
    ahead = [len(made) - count for count, _ in enumerate(dataset, 1)]

    assert len(ahead) == 60
    assert 2 <= max(ahead) <= 8


def test_a_deep_prefetch_stays_within_the_bytes_allowed():
    ds.config.set_read_ahead_bytes(8 * MB)
    made = []

    def large(x):
        made.append(x)
        return np.zeros(MB, np.uint8)

    dataset = numbers(200).map(large, num_parallel_workers=2, python_multiprocessing=False)
    # Hashing makes the consumer the slower side, so that the queue does fill.
    ahead = [
        len(made) - count
        for count, [row] in enumerate(dataset.prefetch(1000), 1)
        if hash(row.tobytes() * 4)
    ]

    assert max(ahead) <= 2 * 8 + 2  # the allowance is for each of the two stages


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork, and Linux's memory figures")
def test_a_million_file_names_are_not_copied_into_each_of_four_workers():
    body = """
        import psutil
        multiprocessing.set_start_method("fork")
        private = lambda pid: psutil.Process(pid).memory_full_info().uss
        names = np.char.add("images/train/some_class/picture_", np.arange(10**6).astype("U7"))
        class Files:
            def __len__(self): return len(names)
            def __getitem__(self, index): return len(names[index])
        iterator = iter(ds.GeneratorDataset(Files(), num_parallel_workers=4).batch(1000))
        for _ in range(50):
            next(iterator)
        workers = [private(child.pid) for child in multiprocessing.active_children()]
        print(len(workers), sum(workers) / names.nbytes)
    """
    count, extra_copies = output_of(body).split()
    assert count == "4"
    assert float(extra_copies) < 0.5
