"""A forked worker copies each page of a Python list that it reads, so it must read none."""

import sys

import pytest

from tests.workers.helpers import output_of


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork, and Linux's memory figures")
def test_a_list_of_a_million_file_names_stays_near_one_copy_under_four_workers():
    body = """
        import psutil
        multiprocessing.set_start_method("fork")
        names = [f"images/train/some_class/picture_{n}.jpg" for n in range(10**6)]
        dataset = ds.GeneratorDataset(names, ["name"]).map(np.char.str_len, num_parallel_workers=4)
        iterator = iter(dataset.batch(1000))
        for _ in range(20):
            next(iterator)
        workers = [psutil.Process(child.pid) for child in multiprocessing.active_children()]
        private = sum(worker.memory_full_info().uss for worker in workers)
        print(len(workers), private / sum(map(sys.getsizeof, names)))
    """
    count, extra_copies = output_of(body).split()
    assert count == "4"
    assert float(extra_copies) < 0.75
