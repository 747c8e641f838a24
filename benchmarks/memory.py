"""The memory of a pipeline and its workers over ten epochs, which should not grow."""

import statistics

import numpy as np
import psutil

import orchestra.dataset as ds


def main():
    def private_bytes():
        family = [psutil.Process(), *psutil.Process().children()]
        return sum(process.memory_full_info().uss for process in family)

    source = ds.NumpySlicesDataset(np.arange(2000))
    rows = source.map(lambda i: np.full(1 << 18, i, np.float32), num_parallel_workers=2)
    sizes = []
    with rows.shuffle(32).batch(16).create_tuple_iterator() as iterator:
        for _ in range(10):
            sizes.append(max(private_bytes() for n, _ in enumerate(iterator) if n % 25 == 0))
    ratio = statistics.mean(sizes[-3:]) / statistics.mean(sizes[:3])
    print(f"Peak MB in each epoch, 1 MB rows, 2 workers: {[size >> 20 for size in sizes]}")
    print(f"The last three epochs over the first three: {ratio:.2f}")


if __name__ == "__main__":
    main()
