"""The user's side of a drawn pipeline: the sources and functions that a spec names.

Every row has the columns `x`, which functions change, and `id`, which stays the source row.
"""

import random

import numpy as np
import torch

COLUMNS = ["x", "id"]
BOUNDARIES = [2, 4]

GLOBAL_DRAWS = {
    "random": random.random,
    "gauss": random.gauss,
    "numpy": lambda: np.random.randint(1000) + np.random.random(),
    "normal": np.random.normal,
    "torch": lambda: torch.rand(()).item(),
}
DRAWS = {"pure": lambda: 1.0, **GLOBAL_DRAWS}

BATCH_SIZES = {
    "growing": lambda info: info.get_batch_num() + 1,
    "by_pass": lambda info: info.get_epoch_num() % 3 + 2,
    "random": lambda info: random.randint(1, 9),
}


def _with_noise(function, draw):
    """Return *function* of the columns alone, with its last argument drawn."""
    if draw == "rng":
        return lambda *columns, rng: function(*columns, rng.random())
    return lambda *columns: function(*columns, DRAWS[draw]())


def map_function(draw):
    return _with_noise(lambda x, noise: x / 2 + noise, draw)


def failing_function(draw, modulus):
    def sometimes(x, ids, noise):
        if (ids.sum() + int(noise * 10)) % modulus == 0:
            raise ValueError(f"no use for {ids.sum()}")
        return x + noise, ids

    return _with_noise(sometimes, draw)


def predicate(draw, modulus):
    return _with_noise(lambda ids, noise: (ids.sum() + int(noise * 10)) % modulus > 0, draw)


def lengthen(x, ids):
    steps = np.arange(ids * 7 % 5)
    return x + steps, ids + 0 * steps


def absorb(x, other):
    return x + other.sum() / 8


def per_batch_function(draw):
    def stamped(xs, info, noise):
        return [x + noise + 100 * info.get_batch_num() + 10_000 * info.get_epoch_num() for x in xs]

    if draw == "rng":
        return lambda xs, info, *, rng: stamped(xs, info, rng.random())
    return lambda xs, info: stamped(xs, info, DRAWS[draw]())


def is_bad(index):
    return index % 5 in (1, 2)


class Items:
    def __init__(self, count, draw="pure", has_bad=False):
        self.count, self.draw, self.has_bad = count, draw, has_bad

    def item(self, index):
        item = index + DRAWS[self.draw](), index
        return (*item, "one too many") if self.has_bad and is_bad(index) else item


class Indexable(Items):
    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.item(index)


class Iterable(Items):
    def __iter__(self):
        return map(self.item, range(self.count))


class ResetsAtItsEnd(Items):
    """Every `iter` goes on from the current place, which returns to 0 when the rows run out."""

    place = 0

    def __iter__(self):
        while self.place < self.count:
            self.place += 1
            yield self.item(self.place - 1)
        self.place = 0

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


class LoadsForNextIter(Items):
    """Every `iter` starts over, except the first one after a state was loaded."""

    place = start = 0

    def __iter__(self):
        self.place, self.start = self.start, 0
        return self._rest()

    def _rest(self):
        while self.place < self.count:
            self.place += 1
            yield self.item(self.place - 1)

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = self.start = state["place"]


def generator_function(*arguments):
    def generate():
        yield from Iterable(*arguments)

    return generate
