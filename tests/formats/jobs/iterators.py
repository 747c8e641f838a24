"""Not a run: iterators without a Trainer, whose states have the place of each kind of stage."""

import random
from pathlib import Path

import numpy as np

import orchestra.dataset as ds


class Counting:
    """A stream with a state of its own, so that the rows held behind it are stored."""

    def __init__(self):
        self.count = 0

    def __iter__(self):
        while self.count < 12:
            self.count += 1
            yield np.arange(self.count % 4 + 1) + 100 * self.count
        self.count = 0

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def jitter(ids, *, rng):
    return ids * 1000 + int(rng.random() * 10) * 100 + int(random.random() * 100)


def numbers(count, name="ids"):
    return ds.NumpySlicesDataset({name: np.arange(count)})


def stream():
    return ds.GeneratorDataset(lambda: (int(np.random.random() * 1000) for _ in range(12)), "ids")


def own_state():
    return ds.GeneratorDataset(Counting(), "ids")


def files():
    for file in range(2):
        lines = (f'{{"ids": {100 * file + line}}}\n' for line in range(4))
        Path(f"ids-{file}.jsonl").write_text("".join(lines))
    return ds.JSONLinesDataset("ids-*.jsonl")


class Noisy:
    def __init__(self):
        self.rng, self.other = np.random.default_rng(0), random.Random(1)

    def __call__(self, ids):
        return ids * 100 + int(self.rng.random() * 10) * 10 + int(self.other.random() * 10)


def refuse_some(ids):
    if ids % 5 == 1:
        raise ValueError("bad")
    return ids


PLANS = {
    "files": files,
    "stream": stream,
    "own_state": lambda: own_state().shuffle(3),
    "draws": lambda: numbers(12).map(jitter).filter(lambda ids: ids % 5 > 0),
    "pack": lambda: own_state().pack(4).repeat(2),
    "bucket": lambda: own_state().bucket_batch_by_length("ids", [2], [2, 2]),
    "mix": lambda: numbers(6).mix(files(), [1, 2]).padded_batch(2),
    "concat": lambda: (numbers(3) + stream()).skip(1).take(9),
    "zip": lambda: numbers(8).zip(numbers(8, "more").map_batches(np.negative, batch_size=3)),
    "split": lambda: stream().split([0.8, 0.2], randomize=True)[0],
    "cache": lambda: numbers(8).cache().shuffle(4),
    "own_generators": lambda: numbers(12).map(Noisy()),
    "skips": lambda: numbers(12).map(refuse_some, on_error="skip").shuffle(4),
}


def iterator(name):
    return PLANS[name]().create_tuple_iterator()


def rest_of(rows):
    """Return what is left of this epoch, and the next one."""
    return [[[column.tolist() for column in row] for row in rows] for _ in range(2)]
