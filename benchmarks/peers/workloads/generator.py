"""100,000 one-element rows from a Python generator, through a shuffle buffer of 64, in batches of
32. The peers get a hand-written buffer, and collate with `np.array`. Orchestra is measured as it
comes, and with `prefetch(128, inline=True)`, which lets the generator run ahead.
"""

import itertools
import random

import numpy as np

from benchmarks.peers import reading
from benchmarks.peers.definitions import Target, Workload

ROWS, BUFFER, BATCH, AHEAD = 100_000, 64, 32, 128


def generate():
    for number in range(ROWS):
        yield np.array([number])


def shuffled():
    rows = generate()
    buffer = list(itertools.islice(rows, BUFFER))
    for row in rows:
        slot = int(random.random() * BUFFER)
        yield buffer[slot]
        buffer[slot] = row
    random.shuffle(buffer)
    yield from buffer


def collate(rows):
    return (np.array(rows),)


def rate(epoch):
    return reading.read_rate(epoch, lambda batches: reading.order_of([x for [x] in batches]))


def with_python(folder):
    def epoch():
        rows = shuffled()
        while batch := list(itertools.islice(rows, BATCH)):
            yield collate(batch)

    return rate(epoch)


def with_orchestra(folder):
    import orchestra.dataset as ds

    return rate(reading.epochs_of(ds.GeneratorDataset(generate, "x").shuffle(BUFFER).batch(BATCH)))


def with_orchestra_ahead(folder):
    import orchestra.dataset as ds

    batches = ds.GeneratorDataset(generate, "x").shuffle(BUFFER).batch(BATCH)
    return rate(reading.epochs_of(batches.prefetch(AHEAD, inline=True)))


def with_dataloader(folder):
    from torch.utils.data import DataLoader, IterableDataset

    class Stream(IterableDataset):
        def __iter__(self):
            return shuffled()

    return rate(lambda: DataLoader(Stream(), BATCH, collate_fn=collate))


def with_grain(folder):
    import grain

    class Reader(grain.DatasetIterator):
        def __init__(self):
            super().__init__()
            self.rows = shuffled()

        def __next__(self):
            return next(self.rows)

        def get_state(self):
            return {}

        def set_state(self, state):
            raise NotImplementedError

    class Stream(grain.IterDataset):
        def __iter__(self):
            return Reader()

    return rate(lambda: Stream().batch(BATCH, batch_fn=collate))


READING_AHEAD = "Orchestra with an inline prefetch"
PEERS = {"DataLoader": with_dataloader, "Grain": with_grain}
WORKLOAD = Workload(
    description=__doc__,
    unit="rows/s",
    work=reading.full_epoch(ROWS, BATCH),
    limit={"Plain generators": with_python},
    orchestra={"Orchestra": with_orchestra, READING_AHEAD: with_orchestra_ahead},
    peers=PEERS,
    targets=[Target(name, list(PEERS), at_least=1) for name in ("Orchestra", READING_AHEAD)],
)
