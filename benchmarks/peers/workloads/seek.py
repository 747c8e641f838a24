"""The time from making an iterator to its first batch of 32, restored at 90% of a million shuffled
rows. "The same at a billion rows" allows 15% for noise. tf.data is left out: it saves its whole
shuffle buffer, and one restore would take longer than all other turns together.
"""

import statistics
import time
from functools import partial

import numpy as np

from benchmarks.peers import reading
from benchmarks.peers.definitions import Target, Workload

ROWS, BATCH = 10**6, 32


def restore_time(restored, state, expected):
    """Time `restored(state)` and its first batch, which should be the *expected* one."""
    times, deadline = [], time.perf_counter() + 0.5
    while (started := time.perf_counter()) < deadline:
        iterator = restored(state)
        batch = np.ravel(next(iterator))
        times.append(time.perf_counter() - started)
    right = np.array_equal(batch, np.ravel(expected))
    return statistics.median(times) * 1e3, {"rows": len(batch), "the batch that was due": right}


def batches_before(rows):
    return rows // 10 * 9 // BATCH


def with_orchestra(folder, rows=ROWS):
    import orchestra.dataset as ds

    source = ds.GeneratorDataset(range(rows))
    batches = source.batch(BATCH)

    def restored(state):
        iterator = batches.create_tuple_iterator()
        iterator.load_state_dict(state)
        return iterator

    first = reading.epochs_of(batches)()
    next(first)
    offset = batches_before(rows) * BATCH
    due = next(iter(source.skip(offset).batch(BATCH)))
    return restore_time(restored, at_offset(first.state_dict(), offset), due)


def at_offset(state, offset):
    """Return the state of an iterator that got that far, which would take too long to make."""
    if not isinstance(state, dict):
        return state
    return {k: offset if k == "offset" else at_offset(v, offset) for k, v in state.items()}


def with_grain(folder):
    import grain

    batches = grain.MapDataset.range(ROWS).shuffle(0).batch(BATCH, batch_fn=np.array)
    inline = batches.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))

    def restored(state):
        iterator = iter(inline)
        iterator.set_state(state)
        return iterator

    index = batches_before(ROWS)
    return restore_time(restored, {"next_index": index}, batches[index])


def with_torchdata(folder):
    import torch
    from torchdata.stateful_dataloader import StatefulDataLoader

    def new_loader():
        order = {"shuffle": True, "generator": torch.Generator().manual_seed(0)}
        return StatefulDataLoader(range(ROWS), BATCH, collate_fn=np.array, **order)

    def restored(state):
        loader = new_loader()
        loader.load_state_dict(state)
        return iter(loader)

    first = iter(loader := new_loader())
    for _ in range(batches_before(ROWS)):
        next(first)
    return restore_time(restored, loader.state_dict(), next(first))


WORKLOAD = Workload(
    description=__doc__,
    unit="ms",
    work={"rows": BATCH, "the batch that was due": True},
    orchestra={
        "Orchestra": with_orchestra,
        "Orchestra, a billion rows": partial(with_orchestra, rows=10**9),
    },
    peers={"Grain": with_grain, "torchdata": with_torchdata},
    targets=[
        Target("Orchestra", ["Grain"], at_most=1),
        Target("Orchestra, a billion rows", ["Orchestra"], at_most=1.15),
    ],
)
