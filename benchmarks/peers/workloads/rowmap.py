"""The rows of `arrays`, with a cheap Python function on each. All run it inline, since workers
are slower here, and the peers collate with `np.array`. The `rng`, the callback's two step hooks and
the knob do no work, so their rows show the cost of having them.
"""

from functools import partial

import numpy as np

from benchmarks.peers import reading
from benchmarks.peers.definitions import Target, Workload
from benchmarks.peers.workloads.arrays import BATCH, ROWS, X, Y, shuffled_indices


def double(x):
    return x * 2


class Doubled:
    def __len__(self):
        return ROWS

    def __getitem__(self, index):
        return double(X[index]), Y[index]


def rate(epoch):
    return reading.read_rate(epoch, partial(reading.inspect_table, double(X)))


def whole_batch(indices):
    return np.array([double(x) for x in X.take(indices, 0)]), Y.take(indices)


def with_numpy(folder):
    return rate(lambda: map(whole_batch, shuffled_indices()))


def with_orchestra(folder, function=double, **options):
    import orchestra.dataset as ds

    rows = ds.NumpySlicesDataset((X, Y)).map(function, **options)
    return rate(reading.epochs_of(rows.batch(BATCH)))


def with_rng(folder):
    return with_orchestra(folder, lambda x, *, rng: x * 2)


def with_callback(folder):
    import orchestra.dataset as ds

    class Idle(ds.DSCallback):
        def ds_step_begin(self, context):
            pass

        def ds_step_end(self, context):
            pass

    return with_orchestra(folder, callbacks=Idle())


def with_knob(folder):
    import orchestra.dataset as ds

    return with_orchestra(folder, lambda x, *, factor: x * factor, knobs=[ds.Knob("factor", 2)])


def with_dataloader(folder):
    from torch.utils.data import DataLoader

    loader = DataLoader(Doubled(), BATCH, shuffle=True, collate_fn=reading.stacked)
    return rate(lambda: loader)


def with_getitems(folder):
    from torch.utils.data import DataLoader

    class InBatches(Doubled):
        __getitems__ = staticmethod(whole_batch)

    loader = DataLoader(InBatches(), BATCH, shuffle=True, collate_fn=lambda batch: batch)
    return rate(lambda: loader)


def with_grain(folder):
    import grain

    batches = grain.MapDataset.source(Doubled()).shuffle(0).batch(BATCH, batch_fn=reading.stacked)
    inline = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)
    return rate(lambda: batches.to_iter_dataset(inline))


BY_HAND = "DataLoader, batches made by hand"
WORKLOAD = Workload(
    description=__doc__,
    unit="rows/s",
    work=reading.full_epoch(ROWS, BATCH) | {"right values": True},
    limit={"A list comprehension": with_numpy},
    orchestra={
        "Orchestra": with_orchestra,
        "Orchestra with rng": with_rng,
        "Orchestra with a dataset callback": with_callback,
        "Orchestra with a knob": with_knob,
    },
    peers={"DataLoader": with_dataloader, BY_HAND: with_getitems, "Grain": with_grain},
    targets=[
        Target("Orchestra", ["DataLoader"], at_least=1.2),
        Target("Orchestra", [BY_HAND], at_least=1.2),
    ],
)
