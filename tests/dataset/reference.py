"""A serial interpreter of specs, one row at a time: what every pipeline has to equal.

A stage is a function that returns the rows of its next pass. Only the permutation and the keys
come from Orchestra.
"""

import itertools
import random
from collections import Counter
from typing import NamedTuple

import numpy as np
import torch

from orchestra.core._keys import derive, derive_int, generator
from orchestra.dataset._permutation import Permutation, splitmix64
from tests.dataset import parts

ROWS_PER_SEEDING = 64
STREAM_STRIDE = 2**40


class Row(NamedTuple):
    x: np.ndarray
    id: np.ndarray
    origin: tuple[int, int]
    """The source's pass and row; for a batch, those of its first row."""


class Place(NamedTuple):
    """A stage during one of its passes."""

    seed: int
    stage: str
    pass_index: int
    batched: bool

    def rng(self, row):
        return generator(self.seed, "rng", self.stage, *row.origin)


class Info(NamedTuple):
    epoch_num: int
    batch_num: int

    def get_epoch_num(self):
        return self.epoch_num

    def get_batch_num(self):
        return self.batch_num


class GlobalStream:
    """Calls a stage's user code on global generators of its own, reseeded every *block* calls."""

    def __init__(self, place, block, suffix=""):
        self._name = (place.seed, "globals", place.stage + suffix, place.pass_index)
        self._block = block
        self._calls = 0

    def call(self, function, *arguments, **keywords):
        block_index, into_block = divmod(self._calls, self._block)
        self._calls += 1
        if into_block:
            random.setstate(self._python)
            np.random.set_state(self._numpy)
            torch.set_rng_state(self._torch)
        else:
            self._seed(block_index)
        result = function(*arguments, **keywords)
        self._python = random.getstate()
        self._numpy = np.random.get_state(legacy=False)
        self._torch = torch.get_rng_state()
        return result

    def _seed(self, block_index):
        high, low = divmod(int.from_bytes(derive(*self._name, block_index), "little"), 2**128)
        random.seed(low >> 64)
        words = {"state": low, "inc": high | 1}
        np.random.set_state(
            {"bit_generator": "PCG64", "state": words, "has_uint32": 0, "uinteger": 0}
        )
        torch.default_generator.manual_seed(high >> 64)


def source_order(count, shuffle, seed, pass_index):
    if not shuffle:
        return list(range(count))
    return Permutation(count, derive_int(seed, "order", pass_index)).slice(0, count).tolist()


def _source(source, place):
    items, stream = (
        parts.Items(source["rows"], source["draw"]),
        GlobalStream(place, ROWS_PER_SEEDING),
    )
    order = source_order(source["rows"], source["shuffle"], place.seed, place.pass_index)
    for index in order[: source["num_samples"]]:
        yield Row(*map(np.asarray, stream.call(items.item, index)), (place.pass_index, index))


def _shuffle(op, upstream, place):
    key, rows = derive_int(place.seed, place.stage, place.pass_index), upstream()
    buffer = []
    for emitted in itertools.count():
        buffer.extend(itertools.islice(rows, op["buffer_size"] - len(buffer)))
        if not buffer:
            return
        slot = int(splitmix64(key, emitted, emitted + 1)[0]) % len(buffer)
        buffer[slot], buffer[-1] = buffer[-1], buffer[slot]
        yield buffer.pop()


def _repeat(op, upstream, place):
    for _ in range(op["count"]):
        yield from upstream()


def _map(op, upstream, place):
    function = parts.map_function(op["draw"])
    stream = GlobalStream(place, 1 if place.batched else ROWS_PER_SEEDING)
    for row in upstream():
        keywords = {"rng": place.rng(row)} if op["draw"] == "rng" else {}
        yield row._replace(x=np.asarray(stream.call(function, row.x, **keywords)))


def _batch(op, upstream, place):
    rows, size = upstream(), op["size"]
    size_stream, map_stream = GlobalStream(place, 1, " size"), GlobalStream(place, 1)
    for number, first in enumerate(rows):
        info = Info(place.pass_index, number)
        if op["size"] in parts.BATCH_SIZES:
            size = size_stream.call(parts.BATCH_SIZES[op["size"]], info)
        batch = [first, *itertools.islice(rows, size - 1)]
        if op["drop"] and len(batch) < size:
            return
        xs = [row.x for row in batch]
        if op["per_batch"]:
            keywords = {"rng": place.rng(first)} if op["per_batch"] == "rng" else {}
            xs = map_stream.call(parts.per_batch_function(op["per_batch"]), xs, info, **keywords)
        yield Row(np.stack(xs), np.stack([row.id for row in batch]), first.origin)


OPERATIONS = {"shuffle": _shuffle, "repeat": _repeat, "map": _map, "batch": _batch}


def _stage(run, arguments, seed, name, batched):
    passes = itertools.count()
    return lambda: run(*arguments, Place(seed, name, next(passes), batched))


def epochs(spec, count):
    """Return the rows of the first *count* epochs, as dicts of nested lists."""
    stage = _stage(_source, [spec["source"]], spec["seed"], "source", False)
    seen = Counter()
    for op in spec["ops"]:
        seen[op["op"]] += 1
        name = f"{op['op']} {seen[op['op']]}"
        stage = _stage(OPERATIONS[op["op"]], [op, stage], spec["seed"], name, seen["batch"] > 0)
    callers = np.random.get_bit_generator()
    np.random.set_bit_generator(np.random.PCG64(0))
    try:
        return [
            [{"x": row.x.tolist(), "id": row.id.tolist()} for row in stage()] for _ in range(count)
        ]
    finally:
        np.random.set_bit_generator(callers)


def delivered_rows(started, delivered):
    """Return the source rows that a `BatchDelivered` names, given the `PipelineStarted` alone."""
    source = started.plan[0]
    positions = delivered.positions or range(delivered.first, delivered.first + delivered.count)
    if source["op"] == "stream":
        return [position % STREAM_STRIDE for position in positions]
    count = source["rows"]
    places = [
        divmod(position, min(count, source["num_samples"] or count)) for position in positions
    ]
    passes = {pass_index for pass_index, _ in places}
    orders = {each: source_order(count, source["shuffle"], started.seed, each) for each in passes}
    return [orders[pass_index][offset] for pass_index, offset in places]
