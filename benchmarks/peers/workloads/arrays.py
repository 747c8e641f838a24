"""200,000 rows of 32 float32 and a label, shuffled in full, in batches of 256. Each peer is tuned
by hand to gather whole batches at once. DataLoader is fastest when it gets NumPy's permutation and
leaves the batches as arrays. Its last row is the usual advice, a `BatchSampler` over tensors.
"""

from functools import partial

import numpy as np

from benchmarks.peers import reading
from benchmarks.peers.definitions import Target, Workload

ROWS, BATCH = 200_000, 256
X = np.random.default_rng(0).standard_normal((ROWS, 32), np.float32)
Y = np.arange(ROWS)
RNG = np.random.default_rng(1)

rate = partial(reading.read_rate, inspect=partial(reading.inspect_table, X))


def shuffled_indices():
    order = RNG.permutation(ROWS)
    return [order[start : start + BATCH] for start in range(0, ROWS, BATCH)]


def gather(indices):
    return X.take(indices, 0), Y.take(indices)


def with_numpy(folder):
    return rate(lambda: map(gather, shuffled_indices()))


def with_orchestra(folder):
    import orchestra.dataset as ds

    return rate(reading.epochs_of(ds.NumpySlicesDataset((X, Y)).batch(BATCH)))


def with_dataloader(folder, collate=lambda batch: batch):
    from torch.utils.data import DataLoader

    loader = partial(DataLoader, reading.Rows(ROWS, gather), None, collate_fn=collate)
    return rate(lambda: loader(sampler=shuffled_indices()))


def with_batch_sampler(folder):
    import torch
    from torch.utils.data import BatchSampler, DataLoader, RandomSampler, TensorDataset

    rows = TensorDataset(torch.from_numpy(X), torch.from_numpy(Y))
    loader = DataLoader(rows, None, sampler=BatchSampler(RandomSampler(rows), BATCH, False))
    return rate(lambda: loader)


def with_grain(folder):
    import grain

    inline = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)
    source = grain.MapDataset.source
    return rate(lambda: source(shuffled_indices()).map(gather).to_iter_dataset(inline))


def with_tf_data(folder):
    import tensorflow as tf

    x, y = tf.constant(X), tf.constant(Y)
    orders = tf.data.Dataset.from_tensors(tf.range(ROWS)).map(tf.random.shuffle)
    # Calls are what costs here, so one gather an epoch beats one a batch.
    batches = orders.map(lambda rows: (tf.gather(x, rows), tf.gather(y, rows))).rebatch(BATCH)
    return rate(lambda: batches)


WORKLOAD = Workload(
    description=__doc__,
    unit="rows/s",
    work=reading.full_epoch(ROWS, BATCH) | {"right values": True},
    limit={"NumPy's permutation and take": with_numpy},
    orchestra={"Orchestra": with_orchestra},
    peers={
        "DataLoader": with_dataloader,
        "DataLoader, converting to tensors": partial(with_dataloader, collate=None),
        "DataLoader with a BatchSampler": with_batch_sampler,
        "Grain": with_grain,
        "tf.data": with_tf_data,
    },
    targets=[
        Target("Orchestra", ["DataLoader"], at_least=3),
        Target("Orchestra", ["DataLoader with a BatchSampler"], at_least=3),
    ],
)
