"""Builds the pipeline that a spec describes.

A spec is `{"source": {...}, "ops": [{"op": ..., ...}, ...]}`. An operation that combines two
datasets has the second one's spec as its field "other".
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from orchestra.dataset import (
    Dataset,
    GeneratorDataset,
    JSONLinesDataset,
    NumpySlicesDataset,
    TarDataset,
)
from orchestra.testing._drawn_pipelines import files, parts

Spec = dict[str, Any]

_PADDING = {"id": -1}
_KEEPING_ROWS = ("shuffle", "map", "failing_map", "lengthen", "reorder", "prefetch", "cache")


class Workers(NamedTuple):
    """Where the stages of one run go. Those of the kinds in *inline* get no workers."""

    number: int = 1
    threads: bool = False
    inline: frozenset[str] = frozenset()

    def count_for(self, kind: str) -> int:
        return 1 if kind in self.inline else self.number

    def options(self, kind: str, draw: str = "pure") -> dict[str, Any]:
        in_threads = self.threads and draw in ("pure", "rng")
        return {
            "num_parallel_workers": self.count_for(kind),
            "python_multiprocessing": not in_threads,
        }


SERIAL = Workers()


def build(spec: Spec, workers: Workers = SERIAL) -> Dataset:
    """Return a new dataset, over a new source object."""
    source, ops = spec["source"], list(spec["ops"])
    dataset = _source(source, workers)
    if source["part"] is not None:
        # A split of later stages has to equal one of the source, so make it as late as can be.
        while ops and ops[0]["op"] in _KEEPING_ROWS:
            dataset = _applied(dataset, ops.pop(0), workers)
        dataset = dataset.split([0.6, 0.4])[source["part"]]
    for op in ops:
        dataset = _applied(dataset, op, workers)
    return dataset


_ITEMS: dict[str, Callable[[int, str, bool], Any]] = {
    "list": lambda *arguments: list(parts.Iterable(*arguments)),
    "indexable": parts.Indexable,
    "generator": parts.generator_function,
    "iterable": parts.Iterable,
    "resets_at_its_end": parts.ResetsAtItsEnd,
    "loads_for_next_iter": parts.LoadsForNextIter,
}
SOURCES = ("arrays", *files.KINDS, *_ITEMS)


def _source(source: Spec, workers: Workers) -> Dataset:
    order = {"shuffle": source["shuffle"], "num_samples": source["num_samples"]}
    if source["kind"] == "arrays":
        ids = np.arange(source["rows"])
        return NumpySlicesDataset({"x": ids + 1.0, "id": ids}, **order)
    order["on_error"] = "skip" if source["has_bad"] else "raise"
    if source["kind"] in files.KINDS:
        paths = list(files.written(source["kind"], source["rows"], source["has_bad"]))
        if source["kind"] == "tar":
            return TarDataset(paths, **order).rename(files.TAR_COLUMNS)
        return JSONLinesDataset(paths, **order)
    return GeneratorDataset(
        _ITEMS[source["kind"]](source["rows"], source["draw"], source["has_bad"]),
        parts.COLUMNS,
        **order,
        **workers.options("source", source["draw"]),
    )


def _applied(dataset: Dataset, op: Spec, workers: Workers) -> Dataset:
    return _OPERATIONS[op["op"]](dataset, op, workers)


def _map(dataset: Dataset, op: Spec, workers: Workers) -> Dataset:
    return dataset.map(parts.map_function(op["draw"]), **workers.options("map", op["draw"]))


def _failing_map(dataset: Dataset, op: Spec, workers: Workers) -> Dataset:
    function = parts.failing_function(op["draw"], op["modulus"])
    options = workers.options("failing_map", op["draw"])
    return dataset.map(function, parts.COLUMNS, on_error="skip", **options)


def _map_batches(dataset: Dataset, op: Spec, workers: Workers) -> Dataset:
    options = workers.options("map", op["draw"])
    function = parts.map_function(op["draw"])
    return dataset.map_batches(function, "x", batch_size=op["size"], **options)


def _filter(dataset: Dataset, op: Spec, workers: Workers) -> Dataset:
    keeps = parts.predicate(op["draw"], op["modulus"])
    return dataset.filter(keeps, "id", workers.count_for("filter"))


def _batch(dataset: Dataset, op: Spec, workers: Workers) -> Dataset:
    options: dict[str, Any] = {}
    if op["per_batch"]:
        options = {"per_batch_map": parts.per_batch_function(op["per_batch"]), "input_columns": "x"}
    size: Any = parts.BATCH_SIZES.get(op["size"], op["size"])
    return dataset.batch(size, op["drop"], workers.count_for("batch"), **options)


def _bucket(dataset: Dataset, op: Spec, workers: Workers) -> Dataset:
    return dataset.bucket_batch_by_length(
        "x", parts.BOUNDARIES, op["sizes"], pad_values=_PADDING, drop_remainder=op["drop"]
    )


def _reorder(dataset: Dataset, op: Spec, workers: Workers) -> Dataset:
    swapped = dataset.project(["id", "x"]).rename({"id": "x", "x": "id"})
    return swapped.project(["id", "x"]).rename(["id", "x"], ["x", "id"])


def _zip(dataset: Dataset, op: Spec, workers: Workers) -> Dataset:
    both = dataset.zip(build(op["other"], workers).project("x").rename("x", "beside"))
    return both.map(parts.absorb, ["x", "beside"], "x", **workers.options("map"))


def _mix(dataset: Dataset, op: Spec, workers: Workers) -> Dataset:
    return dataset.mix(build(op["other"], workers), [1, op["weight"]], until=op["until"])


def _mixture(dataset: Dataset, op: Spec, workers: Workers) -> Dataset:
    return dataset.mix(build(op["other"], workers), [1, op["weight"]], num_samples=op["count"])


def _sample(dataset: Dataset, op: Spec, workers: Workers) -> Dataset:
    return dataset.sample(parts.row_weights(op["rows"]), op["count"], op["replacement"])


def _pack_whole(dataset: Dataset, op: Spec, workers: Workers) -> Dataset:
    packs = dataset.pack(op["length"], whole=True, window=op["window"])
    columns = ["x", "position_ids", "segment_ids"]
    return packs.map(parts.absorb_numbering, columns, "x", **workers.options("map"))


def _token_batch(dataset: Dataset, op: Spec, workers: Workers) -> Dataset:
    return dataset.batch_by_tokens(op["tokens"], "x", _PADDING, sorted_batches=op["batches"])


def _lengthen(dataset: Dataset, op: Spec, workers: Workers) -> Dataset:
    return dataset.map(parts.lengthen, parts.COLUMNS, **workers.options("map"))


_OPERATIONS: dict[str, Callable[[Dataset, Spec, Workers], Dataset]] = {
    "shuffle": lambda dataset, op, _: dataset.shuffle(op["buffer_size"]),
    "sample": _sample,
    "repeat": lambda dataset, op, _: dataset.repeat(op["count"]),
    "cycle": lambda dataset, op, _: dataset.repeat().take(op["count"]),
    "map": _map,
    "failing_map": _failing_map,
    "lengthen": _lengthen,
    "map_batches": _map_batches,
    "filter": _filter,
    "batch": _batch,
    "padded_batch": lambda dataset, op, _: dataset.padded_batch(op["size"], _PADDING, op["drop"]),
    "bucket": _bucket,
    "pack": lambda dataset, op, _: dataset.pack(op["length"], op["drop"]),
    "pack_whole": _pack_whole,
    "token_batch": _token_batch,
    "take": lambda dataset, op, _: dataset.take(op["count"]),
    "skip": lambda dataset, op, _: dataset.skip(op["count"]),
    "shard": lambda dataset, op, _: dataset.shard(op["count"], op["index"]),
    "reorder": _reorder,
    "prefetch": lambda dataset, op, _: dataset.prefetch(
        op["depth"], inline=op.get("inline", False)
    ),
    "cache": lambda dataset, op, _: dataset.cache(),
    "concat": lambda dataset, op, workers: dataset + build(op["other"], workers),
    "zip": _zip,
    "mix": _mix,
    "mixture": _mixture,
}
OPERATIONS = tuple(_OPERATIONS)
