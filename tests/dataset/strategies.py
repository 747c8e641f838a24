"""Draws pipelines as plain data, and builds them.

A spec is `{"seed": ..., "source": {...}, "ops": [{"op": ..., ...}, ...]}`. A new operation needs
an entry in `OPERATIONS` here and one in `reference.OPERATIONS`. One that combines two datasets has
the second one's spec as its field "other".
"""

import math
from typing import NamedTuple

import numpy as np
from hypothesis import strategies as st

import orchestra.dataset as ds
from tests.dataset import parts

_MAX_ROUNDS = 6
_PADDING = {"id": -1}


class Workers(NamedTuple):
    """Where the stages of one run go. Those of the kinds in *inline* get no workers."""

    count: int = 1
    threads: bool = False
    inline: frozenset = frozenset()

    def count_for(self, kind):
        return 1 if kind in self.inline else self.count

    def options(self, kind, draw="pure"):
        in_threads = self.threads and draw in ("pure", "rng")
        return {
            "num_parallel_workers": self.count_for(kind),
            "python_multiprocessing": not in_threads,
        }


SERIAL = Workers()
worker_settings = st.builds(
    Workers,
    st.sampled_from([2, 3, 0, 1, 2]),
    st.booleans(),
    st.frozensets(st.sampled_from(["source", "map", "failing_map", "filter", "batch"]), max_size=2),
)


def _arrays(count, draw, has_bad, *, shuffle, num_samples, **_):
    ids = np.arange(count)
    data = {"x": ids + 1.0, "id": ids}
    return ds.NumpySlicesDataset(data, shuffle=shuffle, num_samples=num_samples)


def _generated(make):
    return lambda count, draw, has_bad, **options: ds.GeneratorDataset(
        make(count, draw, has_bad),
        parts.COLUMNS,
        on_error="skip" if has_bad else "raise",
        **options,
    )


STORED = {
    "arrays": _arrays,
    "list": _generated(lambda *arguments: list(parts.Iterable(*arguments))),
}
INDEXED = {**STORED, "indexable": _generated(parts.Indexable)}
SOURCES = {
    **INDEXED,
    "generator": _generated(parts.generator_function),
    "iterable": _generated(parts.Iterable),
    "resets_at_its_end": _generated(parts.ResetsAtItsEnd),
    "loads_for_next_iter": _generated(parts.LoadsForNextIter),
}

# Some sizes are around and beyond the 64 rows that share one seeding of the global generators.
_row_counts = st.integers(0, 12) | st.sampled_from([63, 64, 65, 70, 128, 131])
batch_sizes = st.integers(1, 7) | st.sampled_from([33, 64, 100])
_function_draws = st.sampled_from([*parts.DRAWS, "rng"])


_counts = st.integers(0, 9) | st.sampled_from([64, 66])
_moduli = st.sampled_from([2, 3, 7, 1])


def _map(dataset, op, workers):
    return dataset.map(parts.map_function(op["draw"]), **workers.options("map", op["draw"]))


def _failing_map(dataset, op, workers):
    function = parts.failing_function(op["draw"], op["modulus"])
    options = workers.options("failing_map", op["draw"])
    return dataset.map(function, parts.COLUMNS, on_error="skip", **options)


def _map_batches(dataset, op, workers):
    options = workers.options("map", op["draw"])
    function = parts.map_function(op["draw"])
    return dataset.map_batches(function, "x", batch_size=op["size"], **options)


def _filter(dataset, op, workers):
    keeps = parts.predicate(op["draw"], op["modulus"])
    return dataset.filter(keeps, "id", workers.count_for("filter"))


def _batch(dataset, op, workers):
    options = {}
    if op["per_batch"]:
        options = {"per_batch_map": parts.per_batch_function(op["per_batch"]), "input_columns": "x"}
    size = parts.BATCH_SIZES.get(op["size"], op["size"])
    return dataset.batch(size, op["drop"], workers.count_for("batch"), **options)


def _bucket(dataset, op, workers):
    return dataset.bucket_batch_by_length(
        "x", parts.BOUNDARIES, op["sizes"], pad_values=_PADDING, drop_remainder=op["drop"]
    )


def _reorder(dataset, op, workers):
    swapped = dataset.project(["id", "x"]).rename({"id": "x", "x": "id"})
    return swapped.project(["id", "x"]).rename(["id", "x"], ["x", "id"])


def _zip(dataset, op, workers):
    both = dataset.zip(build(op["other"], workers).project("x").rename("x", "beside"))
    return both.map(parts.absorb, ["x", "beside"], "x", **workers.options("map"))


def _mix(dataset, op, workers):
    return dataset.mix(build(op["other"], workers), [1, op["weight"]], until=op["until"])


# For each operation: the strategies of its fields, and how to apply it.
OPERATIONS = {
    "shuffle": (
        {"buffer_size": st.integers(2, 6) | st.sampled_from([40, 200])},
        lambda dataset, op, workers: dataset.shuffle(op["buffer_size"]),
    ),
    "repeat": (
        {"count": st.integers(1, 3)},
        lambda dataset, op, workers: dataset.repeat(op["count"]),
    ),
    "cycle": ({"count": _counts}, lambda dataset, op, workers: dataset.repeat().take(op["count"])),
    "map": ({"draw": _function_draws}, _map),
    "failing_map": ({"draw": _function_draws, "modulus": _moduli}, _failing_map),
    "lengthen": (
        {},
        lambda dataset, op, workers: dataset.map(
            parts.lengthen, parts.COLUMNS, **workers.options("map")
        ),
    ),
    "map_batches": ({"draw": _function_draws, "size": batch_sizes}, _map_batches),
    "filter": ({"draw": _function_draws, "modulus": _moduli}, _filter),
    "batch": (
        {
            "size": batch_sizes | st.sampled_from(list(parts.BATCH_SIZES)),
            "drop": st.booleans(),
            "per_batch": st.none() | _function_draws,
        },
        _batch,
    ),
    "padded_batch": (
        {"size": batch_sizes, "drop": st.booleans()},
        lambda dataset, op, workers: dataset.padded_batch(op["size"], _PADDING, op["drop"]),
    ),
    "bucket": (
        {"sizes": st.lists(st.integers(1, 4), min_size=3, max_size=3), "drop": st.booleans()},
        _bucket,
    ),
    "pack": (
        {"length": st.integers(1, 7), "drop": st.booleans()},
        lambda dataset, op, workers: dataset.pack(op["length"], op["drop"]),
    ),
    "take": ({"count": _counts}, lambda dataset, op, workers: dataset.take(op["count"])),
    "skip": ({"count": _counts}, lambda dataset, op, workers: dataset.skip(op["count"])),
    "shard": (
        {"count": st.integers(2, 3), "index": st.integers(0, 1)},
        lambda dataset, op, workers: dataset.shard(op["count"], op["index"]),
    ),
    "reorder": ({}, _reorder),
    "prefetch": (
        {"depth": st.sampled_from([1, 2, 20, 300])},
        lambda dataset, op, workers: dataset.prefetch(op["depth"]),
    ),
    "cache": ({}, lambda dataset, op, workers: dataset.cache()),
    "concat": ({}, lambda dataset, op, workers: dataset + build(op["other"], workers)),
    "zip": ({}, _zip),
    "mix": (
        {"weight": st.sampled_from([1, 0.25, 3]), "until": st.sampled_from(["all", "first"])},
        _mix,
    ),
}
_COMBINING = ("concat", "zip", "mix")
_OF_SINGLE_NUMBERS = ("shuffle", "map", "failing_map", "filter", "take", "prefetch", "cache")
_KEEPING_ROWS = ("shuffle", "map", "failing_map", "lengthen", "reorder", "prefetch", "cache")


@st.composite
def sources(draw, kinds=tuple(SOURCES), plain=False):
    """A *plain* source has no bad rows, and is not a part of a split."""
    kind = draw(st.sampled_from(kinds))
    rows, limit = draw(_row_counts), draw(st.sampled_from([None, None, None, 1, 5, 64, 66]))
    may_split = not plain and min(rows, limit or rows) >= 4
    return {
        "kind": kind,
        "rows": rows,
        "draw": "pure" if kind in STORED else draw(st.sampled_from(list(parts.DRAWS))),
        "shuffle": kind in INDEXED and draw(st.booleans()),
        "num_samples": limit,
        "has_bad": not plain and kind != "arrays" and draw(st.booleans()),
        "part": draw(st.sampled_from([None, None, None, 0, 1])) if may_split else None,
    }


@st.composite
def pipelines(draw, kinds=tuple(SOURCES), operations=tuple(OPERATIONS), plain=False, longest=6):
    source = draw(sources(kinds, plain))
    spec = {"seed": draw(st.integers(0, 2**32 - 1)), "source": source, "ops": []}
    for _ in range(draw(st.integers(0, longest))):
        name = draw(st.sampled_from([name for name in operations if _may_follow(name, spec)]))
        op = draw(st.fixed_dictionaries({"op": st.just(name), **OPERATIONS[name][0]}))
        if name in _COMBINING:
            op["other"] = draw(pipelines(kinds, _OF_SINGLE_NUMBERS, plain, longest=2))
            if _shape(spec)[0] == 1:
                op["other"]["ops"].append({"op": "lengthen"})
        spec["ops"].append(op)
    return spec


def _shape(spec):
    """Return the rank of the spec's values, and whether they all have one shape."""
    rank, is_even = 0, True
    for op in spec["ops"]:
        rank += op["op"] in ("batch", "padded_batch", "bucket", "lengthen")
        if op["op"] == "batch":
            is_even = op["drop"] and isinstance(op["size"], int)
        elif op["op"] == "pack":
            is_even = op["drop"]
        elif op["op"] in ("padded_batch", "bucket", "lengthen", "concat", "mix"):
            is_even = rank == 0
    return rank, is_even


def _may_follow(name, spec):
    rank, is_even = _shape(spec)
    repeats = [op for op in spec["ops"] if op["op"] in ("repeat", "cycle")]
    rounds = math.prod(op["count"] if op["op"] == "repeat" else 3 for op in repeats)
    return {
        "repeat": rounds * 3 <= _MAX_ROUNDS,
        "cycle": rounds * 3 <= _MAX_ROUNDS,
        "batch": is_even,
        "map_batches": is_even or rank > 1,
        "lengthen": rank == 0,
        "bucket": rank > 0,
        "pack": rank == 1,
        "concat": rank <= 1,
        "mix": rank <= 1,
    }.get(name, True)


def build(spec, workers=SERIAL):
    """Return a new dataset, over a new source object."""
    source = spec["source"]
    dataset = SOURCES[source["kind"]](
        source["rows"],
        source["draw"],
        source["has_bad"],
        shuffle=source["shuffle"],
        num_samples=source["num_samples"],
        **workers.options("source", source["draw"]),
    )
    ops = list(spec["ops"])
    if source["part"] is not None:
        # A split of later stages has to equal one of the source, so make it as late as can be.
        while ops and ops[0]["op"] in _KEEPING_ROWS:
            dataset = _applied(dataset, ops.pop(0), workers)
        dataset = dataset.split([0.6, 0.4])[source["part"]]
    for op in ops:
        dataset = _applied(dataset, op, workers)
    return dataset


def _applied(dataset, op, workers):
    return OPERATIONS[op["op"]][1](dataset, op, workers)


def iterate(spec, workers=SERIAL, **options):
    """Return a new dict iterator, under the spec's seed."""
    ds.config.set_seed(spec["seed"])
    return build(spec, workers).create_dict_iterator(**options)
