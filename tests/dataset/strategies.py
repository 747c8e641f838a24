"""Draws pipelines as plain data, and builds them.

A spec is `{"seed": ..., "source": {...}, "ops": [{"op": ..., ...}, ...]}`. A new operation needs
an entry in `OPERATIONS` here and one in `reference.OPERATIONS`.
"""

import numpy as np
from hypothesis import strategies as st

import orchestra.dataset as ds
from tests.dataset import parts

_MAX_ROUNDS = 6


def _arrays(count, draw, **options):
    ids = np.arange(count)
    return ds.NumpySlicesDataset({"x": ids + 1.0, "id": ids}, **options)


def _generated(make):
    return lambda count, draw, **options: ds.GeneratorDataset(
        make(count, draw), parts.COLUMNS, **options
    )


STORED = {
    "arrays": _arrays,
    "list": _generated(lambda count, draw: list(parts.Iterable(count))),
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


def _map(dataset, op, workers):
    return dataset.map(parts.map_function(op["draw"]), num_parallel_workers=workers)


def _batch(dataset, op, workers):
    options = {}
    if op["per_batch"]:
        options = {"per_batch_map": parts.per_batch_function(op["per_batch"]), "input_columns": "x"}
    size = parts.BATCH_SIZES.get(op["size"], op["size"])
    return dataset.batch(size, op["drop"], workers, **options)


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
    "map": ({"draw": _function_draws}, _map),
    "batch": (
        {
            "size": batch_sizes | st.sampled_from(list(parts.BATCH_SIZES)),
            "drop": st.booleans(),
            "per_batch": st.none() | _function_draws,
        },
        _batch,
    ),
}


@st.composite
def sources(draw, kinds=tuple(SOURCES)):
    kind = draw(st.sampled_from(kinds))
    return {
        "kind": kind,
        "rows": draw(_row_counts),
        "draw": "pure" if kind in STORED else draw(st.sampled_from(list(parts.DRAWS))),
        "shuffle": kind in INDEXED and draw(st.booleans()),
        "num_samples": draw(st.sampled_from([None, None, None, 1, 5, 64, 66])),
    }


@st.composite
def pipelines(draw, kinds=tuple(SOURCES), operations=tuple(OPERATIONS)):
    spec = {"seed": draw(st.integers(0, 2**32 - 1)), "source": draw(sources(kinds)), "ops": []}
    for _ in range(draw(st.integers(0, 5))):
        name = draw(st.sampled_from([name for name in operations if _may_follow(name, spec)]))
        spec["ops"].append(
            draw(st.fixed_dictionaries({"op": st.just(name), **OPERATIONS[name][0]}))
        )
    return spec


def _may_follow(name, spec):
    earlier = [op for op in spec["ops"] if op["op"] == name]
    if name == "batch":  # only batches of one shape can be stacked again
        return all(op["drop"] and isinstance(op["size"], int) for op in earlier)
    return name != "repeat" or np.prod([op["count"] for op in earlier]) * 3 <= _MAX_ROUNDS


def build(spec, workers=1):
    """Return a new dataset, over a new source object."""
    source = spec["source"]
    dataset = SOURCES[source["kind"]](
        source["rows"],
        source["draw"],
        shuffle=source["shuffle"],
        num_samples=source["num_samples"],
        num_parallel_workers=workers,
    )
    for op in spec["ops"]:
        dataset = OPERATIONS[op["op"]][1](dataset, op, workers)
    return dataset


def iterate(spec, workers=1, **options):
    """Return a new dict iterator, under the spec's seed."""
    ds.config.set_seed(spec["seed"])
    return build(spec, workers).create_dict_iterator(**options)
