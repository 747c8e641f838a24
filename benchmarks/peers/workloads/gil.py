"""About 1 ms of pure Python a row, in batches of 32, on two worker processes that are already
running.
"""

import itertools
from functools import partial

import numpy as np

from benchmarks.peers import reading
from benchmarks.peers.definitions import Target, Workload

ROWS, BATCH, WORKERS = 1536, 32, 2
X = np.random.default_rng(0).standard_normal((ROWS, 32), np.float32)
Y = np.arange(ROWS)


def slow(x):
    return x + sum(number * number for number in range(20_000)) % 7


def row(index):
    return slow(X[index]), Y[index]


def rate(epoch):
    return reading.read_rate(epoch, partial(reading.inspect_table, slow(X)))


def with_python(folder):
    def epoch():
        for indices in np.random.permutation(ROWS).reshape(-1, BATCH):
            yield reading.stacked(map(row, indices))

    one_core, work = rate(epoch)
    return WORKERS * one_core, work


def with_orchestra(folder):
    import orchestra.dataset as ds

    rows = ds.NumpySlicesDataset((X, Y)).map(slow, num_parallel_workers=WORKERS)
    return rate(reading.epochs_of(rows.batch(BATCH)))


def with_dataloader(folder):
    from torch.utils.data import DataLoader

    loader = DataLoader(
        reading.Rows(ROWS, row),
        BATCH,
        shuffle=True,
        num_workers=WORKERS,
        persistent_workers=True,
        collate_fn=reading.stacked,
    )
    return rate(lambda: loader)


def with_grain(folder):
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()  # Grain's workers read flags
    rows = grain.MapDataset.source(reading.Rows(ROWS, row)).shuffle(0).repeat()
    inline = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)
    batches = rows.batch(BATCH, batch_fn=reading.stacked).to_iter_dataset(inline)
    # One endless iterator, since each new one would start its workers again.
    endless = iter(batches.mp_prefetch(grain.MultiprocessingOptions(num_workers=WORKERS)))
    try:
        return rate(lambda: itertools.islice(endless, ROWS // BATCH))
    finally:
        endless.close()


PEERS = {"DataLoader": with_dataloader, "Grain": with_grain}
WORKLOAD = Workload(
    description=__doc__,
    unit="rows/s",
    work=reading.full_epoch(ROWS, BATCH) | {"right values": True},
    limit={"Twice one process": with_python},
    orchestra={"Orchestra": with_orchestra},
    peers=PEERS,
    targets=[Target("Orchestra", list(PEERS), at_least=0.95)],
)
