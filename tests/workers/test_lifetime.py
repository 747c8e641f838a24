"""When workers start, where they run, and when they end."""

import os
import random
import sys
import threading
from pathlib import Path

import numpy as np
import psutil
import pytest

import orchestra.dataset as ds
from tests.dataset.helpers import firsts, numbers, resumed
from tests.workers.helpers import (
    PATIENCE,
    START_METHODS,
    engine_threads,
    have_ended,
    output_of,
    program,
    source_code,
    worker_pids,
)

ENDINGS = {"direct": "", "prefetched": ".prefetch()"}


def pids(count, workers=2):
    return numbers(count).map(lambda x: os.getpid(), num_parallel_workers=workers)


@pytest.mark.parametrize("method", START_METHODS)
def test_lambdas_and_closures_give_the_serial_rows_under_every_start_method(method, start_with):
    start_with(method)
    ds.config.set_seed(1)
    offset = np.float64(100)
    uniform, gamma = random.random, np.random.gamma  # as after `from random import random`

    def rows(workers):
        noisy = numbers(70).map(
            lambda x: x + offset + uniform() + gamma(1) % 1 / 1e6, None, None, workers
        )
        return firsts(noisy.filter(lambda x: x > offset + 5, None, workers))

    assert rows(2) == rows(1)
    assert len(rows(1)) == 65


@pytest.mark.parametrize("method", START_METHODS)
def test_functions_and_classes_of_an_interactive_main_module_work(method):
    typed = source_code(f"""
        multiprocessing.set_start_method({method!r})
        scale = 10
        class Items:
            def __len__(self): return 4
            def __getitem__(self, index): return index * scale

        def shifted(x): return x + 1

        source = ds.GeneratorDataset(Items(), shuffle=False, num_parallel_workers=2)
        print([int(x) for x, in source.map(shifted, num_parallel_workers=2)])
    """)
    with program("-i", "-q") as run:
        output, errors = run.communicate(typed, timeout=PATIENCE)
    assert output.strip() == "[1, 11, 21, 31]", errors


def test_a_script_without_a_main_guard_is_told_of_it_under_spawn():
    Path("script.py").write_text(
        source_code("""
            multiprocessing.set_start_method("spawn", force=True)
            list(numbers(4).map(abs, num_parallel_workers=2))
        """)
    )
    with program("script.py") as run:
        _, errors = run.communicate(timeout=PATIENCE)
    assert 'if __name__ == "__main__":' in errors.splitlines()[-1]


def test_numpy_draws_are_the_same_on_any_workers_and_differ_between_rows_and_epochs():
    ds.config.set_seed(3)

    def draws(workers):
        dataset = numbers(150).map(lambda x: np.random.random(), num_parallel_workers=workers)
        with dataset.create_tuple_iterator() as iterator:
            return firsts(iterator) + firsts(iterator)

    assert draws(0) == draws(1) == draws(4)
    assert len(set(draws(4))) == 300


def test_the_same_workers_serve_every_epoch_and_end_with_the_last():
    others = worker_pids()
    iterator = pids(20).create_tuple_iterator(num_epochs=3)
    assert worker_pids() == others
    seen = firsts(iterator)
    started = worker_pids() - others

    seen += firsts(iterator) + firsts(iterator)

    assert len(started) == 2
    assert set(seen) <= started
    assert not any(map(psutil.pid_exists, started))


@pytest.mark.parametrize("prefetches", [False, True], ids=list(ENDINGS))
@pytest.mark.parametrize("stops", [True, False], ids=["stopped", "dropped"])
def test_stopping_or_dropping_an_iterator_ends_its_processes_and_threads(stops, prefetches):
    other_pids, other_threads = worker_pids(), engine_threads()
    endless = pids(50).repeat()
    iterator = iter(endless.prefetch() if prefetches else endless)
    next(iterator)
    started, threads = worker_pids() - other_pids, engine_threads() - other_threads
    assert (len(started), len(threads)) == (2, 2 + prefetches)

    if stops:
        iterator.stop()
    else:
        del iterator

    assert have_ended(threads)
    assert psutil.wait_procs(still_running(started), PATIENCE)[1] == []


def still_running(pids):
    return [child for child in psutil.Process().children() if child.pid in pids]


def test_a_stopped_iterator_still_knows_the_last_row_that_it_delivered():
    dataset = numbers(5000).map(lambda x: x, num_parallel_workers=2).prefetch(500)
    iterator = iter(dataset)
    firsts(iterator, 200)
    iterator.stop()
    assert firsts(resumed(dataset, iterator), 1) == [200]


@pytest.mark.parametrize("ending", ENDINGS.values(), ids=list(ENDINGS))
def test_unread_half_read_and_hung_iterators_let_a_program_end_in_silence(ending):
    body = f"""
        stuck = lambda x: threading.Event().wait() if x else x
        def start(function, **options):
            return iter(numbers(50).repeat().map(function, None, None, 2, **options){ending})
        unread, *others = [
            start(abs), start(abs), start(stuck), start(stuck, python_multiprocessing=False)
        ]
        print([int(next(iterator)[0]) for iterator in others])
    """
    assert output_of(body) == "[0, 0, 0]"


@pytest.mark.skipif(sys.platform != "linux", reason="looks into /dev/shm")
@pytest.mark.parametrize("method", START_METHODS)
def test_workers_end_with_a_killed_parent_and_leave_no_shared_memory(method):
    body = f"""
        multiprocessing.set_start_method({method!r})
        large = lambda x: threading.Event().wait() if x == 1 else np.ones(20 << 20, np.uint8)
        iterator = iter(numbers(9).map(large, num_parallel_workers=2))
        next(iterator)
        print(*(child.pid for child in multiprocessing.active_children()), flush=True)
        input()
    """
    with program("-c", source_code(body)) as run:
        workers = [psutil.Process(int(pid)) for pid in run.stdout.readline().split()]
        used = {
            each.path
            for process in [*workers, psutil.Process(run.pid)]
            for each in [*process.memory_maps(), *process.open_files()]
        }
        run.kill()
        # The pipes end once every process that inherited them has.
        run.communicate(timeout=PATIENCE)

    assert len(workers) == 2
    assert [path for path in used if path.startswith("/dev/shm") and os.path.exists(path)] == []


def test_threads_run_in_this_process_but_not_on_the_consumers_thread():
    seen = set()

    def note(x):
        seen.add(threading.current_thread())
        return x

    dataset = numbers(9).map(note, num_parallel_workers=2, python_multiprocessing=False)
    assert firsts(dataset) == list(range(9))
    assert {thread.name for thread in seen} == {"orchestra-worker"}


def test_a_prefetch_leaves_user_code_without_workers_on_the_consumers_thread():
    dataset = numbers(9).map(lambda x: threading.get_ident()).prefetch()
    assert set(firsts(dataset)) == {threading.get_ident()}
