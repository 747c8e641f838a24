"""Rows that hang, workers that die, and errors and values that have to cross between processes."""

import os
import signal
import threading

import numpy as np
import psutil
import pytest

import orchestra.dataset as ds
from tests.dataset.helpers import firsts, numbers, resumed
from tests.workers.helpers import PATIENCE, hang, worker_pids


def at_row_7(act):
    def risky(x):
        if x == 7:
            act()
        return x

    return risky


def rows_and_error(dataset):
    found = []
    with pytest.raises(RuntimeError) as caught:
        found.extend(row[0].tolist() for row in dataset)
    return found, caught.value


def fail():
    raise KeyError("no such thing")


@pytest.mark.parametrize(
    ("act", "warning", "error"),
    [
        (hang, "has spent 1 s", "hangs in map 1 (risky) at row 7"),
        (
            lambda: os.kill(os.getpid(), signal.SIGKILL),
            "SIGKILL",
            "SIGKILL in map 1 (risky) at row 7",
        ),
        (lambda: os._exit(3), "code 3", "exited with code 3 in map 1 (risky) at row 7"),
    ],
    ids=["hangs", "is killed", "exits"],
)
@pytest.mark.parametrize("depth", [None, 2], ids=["direct", "prefetched"])
def test_a_lost_row_is_named_by_a_warning_and_an_error_and_the_workers_are_reaped(
    act, warning, error, depth, warnings_logged, tmp_path
):
    ds.config.set_worker_timeout(2)
    os.mkfifo(gate := tmp_path / "gate")

    def once_counted():
        os.open(gate, os.O_RDONLY)  # waits for a writer
        act()

    dataset = numbers(20).map(at_row_7(once_counted), num_parallel_workers=2)
    others = worker_pids()
    iterator = iter(dataset.prefetch(depth) if depth else dataset)
    next(iterator)
    pids = worker_pids() - others

    with gate.open("r+b", buffering=0):
        _, raised = rows_and_error(iterator)

    assert error in str(raised)
    assert [text for text in warnings_logged() if warning in text and "row 7" in text]
    assert len(pids) == 2
    assert not any(map(psutil.pid_exists, pids))


def test_a_row_that_hangs_in_a_thread_is_named():
    ds.config.set_worker_timeout(1)
    release = threading.Event()
    dataset = numbers(20).map(
        at_row_7(release.wait), num_parallel_workers=2, python_multiprocessing=False
    )
    try:
        assert "hangs in map 1 (risky) at row 7" in str(rows_and_error(dataset)[1])
    finally:
        release.set()


def test_stop_does_not_wait_for_a_row_that_hangs_behind_a_prefetch(warnings_logged):
    ds.config.set_worker_timeout(4 * PATIENCE)
    dataset = numbers(4).map(lambda x: hang() if x else x, num_parallel_workers=2).prefetch()
    iterator = iter(dataset)
    next(iterator)

    stopping = threading.Thread(target=iterator.stop, daemon=True)
    stopping.start()
    stopping.join(PATIENCE / 3)

    assert not stopping.is_alive()
    assert warnings_logged() == []


@pytest.mark.parametrize("processes", [True, False], ids=["processes", "threads"])
@pytest.mark.parametrize(
    "after",
    [
        lambda dataset: dataset,
        lambda dataset: dataset.prefetch(100),
        lambda dataset: dataset.map(lambda x: x, num_parallel_workers=3),
        lambda dataset: dataset.rename("a", "b").map(lambda x: x, num_parallel_workers=3),
    ],
    ids=["alone", "prefetch", "other workers", "rename and other workers"],
)
def test_an_error_is_chained_and_comes_after_the_rows_before_it(processes, after):
    dataset = numbers(200).map(
        at_row_7(fail), num_parallel_workers=2, python_multiprocessing=processes
    )
    found, error = rows_and_error(after(dataset))

    assert found == list(range(7))
    assert "map 1 (risky) failed at row 7: KeyError: 'no such thing'" in str(error)
    assert type(error.__cause__) is KeyError


def test_a_stream_that_fails_before_workers_gives_its_earlier_rows():
    def generate():
        yield from range(7)
        fail()

    found, error = rows_and_error(
        ds.GeneratorDataset(generate).map(lambda x: x, num_parallel_workers=2)
    )
    assert found == list(range(7))
    assert "The source failed at row 7: KeyError" in str(error)


def test_whole_batches_before_an_error_reach_the_consumer_through_later_workers():
    batches = numbers(200).map(at_row_7(fail)).batch(1).map(abs, num_parallel_workers=2)
    assert rows_and_error(batches)[0] == [[index] for index in range(7)]


@pytest.mark.parametrize("workers", [(2, 1), (1, 2), (2, 3)])
@pytest.mark.parametrize("depth", [None, 100], ids=["direct", "prefetched"])
def test_a_state_from_just_before_a_failing_row_resumes_at_that_row(workers, depth):
    def build(act):
        dataset = numbers(200).map(at_row_7(act), num_parallel_workers=workers[0])
        dataset = dataset.map(abs, num_parallel_workers=workers[1])
        return dataset.prefetch(depth) if depth else dataset

    with iter(build(fail)) as iterator:
        firsts(iterator, 7)
        assert firsts(resumed(build(lambda: None), iterator), 193) == list(range(7, 200))


def test_an_error_from_a_process_carries_the_traceback_that_it_had_there():
    _, error = rows_and_error(numbers(9).map(at_row_7(fail), num_parallel_workers=2))
    assert "in fail" in error.__cause__.__notes__[0]


class NeedsTwoArguments(Exception):
    def __init__(self, one, other):
        super().__init__(f"{one} and {other}")


class HoldsLock(Exception):
    def __init__(self, one, other):
        super().__init__(f"{one} and {other}")
        self.lock = threading.Lock()


@pytest.mark.parametrize("kind", [NeedsTwoArguments, HoldsLock])
def test_an_error_that_cannot_be_pickled_keeps_its_type_name_and_text(kind):
    def act():
        raise kind("this", "that")

    _, error = rows_and_error(numbers(9).map(at_row_7(act), num_parallel_workers=2))
    assert f"at row 7: {kind.__name__}: this and that" in str(error)


class RefusesPickling:
    def __reduce__(self):
        raise NotImplementedError("not me")


@pytest.mark.parametrize(
    "make",
    [threading.Lock, lambda: lambda: 0, RefusesPickling, lambda: NeedsTwoArguments(1, 2)],
    ids=["lock", "lambda", "refuses", "cannot be loaded"],
)
def test_a_result_that_cannot_be_pickled_is_an_error_that_names_the_stage(make):
    _, error = rows_and_error(numbers(3).map(lambda x: make(), num_parallel_workers=2))
    assert "map 1 (<lambda>)" in str(error)
    assert "Return arrays, numbers or strings" in str(error)


def test_an_input_that_cannot_be_pickled_is_an_error_that_names_the_stage():
    locks = numbers(3).map(lambda x: np.array(threading.Lock()))
    _, error = rows_and_error(locks.map(lambda lock: 0, num_parallel_workers=2))
    assert "map 2 (<lambda>)" in str(error)
    assert "cannot pickle" in str(error)


def test_a_function_that_cannot_be_sent_to_a_spawned_worker_says_what_to_do(start_with):
    start_with("spawn")
    lock = threading.Lock()
    _, error = rows_and_error(numbers(3).map(lambda x: lock.locked(), num_parallel_workers=2))
    assert "cannot be sent to a worker process" in str(error)


def test_a_state_from_before_a_workers_death_revives_the_iterator(tmp_path):
    def die_once():
        if not (mark := tmp_path / "died").exists():
            mark.touch()
            os._exit(1)

    iterator = iter(numbers(12).map(at_row_7(die_once), num_parallel_workers=2))
    state = iterator.state_dict()
    rows_and_error(iterator)

    iterator.load_state_dict(state)
    assert firsts(iterator) == list(range(12))
