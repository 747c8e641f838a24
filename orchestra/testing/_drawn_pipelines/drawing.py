"""Draws the specs of pipelines that can be built and read."""

import functools
import math
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from hypothesis import strategies as st

from orchestra.testing._drawn_pipelines import files, parts
from orchestra.testing._drawn_pipelines.building import OPERATIONS, SOURCES, Spec

STORED = ("arrays", "list", *files.KINDS)
INDEXED = (*STORED, "indexable")

_MAX_ROUNDS = 6
_COMBINING = ("concat", "zip", "mix")
_OF_SINGLE_NUMBERS = ("shuffle", "map", "failing_map", "filter", "take", "prefetch", "cache")
_KEEPING_A_LENGTH = (
    *("shuffle", "repeat", "map", "map_batches", "lengthen"),
    *("reorder", "prefetch", "cache", "mixture", "sample"),
)
_BATCHING = ("batch", "padded_batch", "bucket", "token_batch")

# Some sizes are around and beyond the 64 rows that share one seeding of the global generators.
_row_counts = st.integers(0, 12) | st.sampled_from([63, 64, 65, 70, 128, 131])
_counts = st.integers(0, 9) | st.sampled_from([64, 66])
batch_sizes = st.integers(1, 7) | st.sampled_from([33, 64, 100])


class _Menu(NamedTuple):
    kinds: Sequence[str]
    operations: Sequence[str]
    draws: tuple[str, ...]
    bad_rows: bool
    splits: bool


def specs(
    kinds: Sequence[str] = SOURCES,
    operations: Sequence[str] = OPERATIONS,
    *,
    longest: int = 6,
    bad_rows: bool = True,
    splits: bool = True,
) -> st.SearchStrategy[Spec]:
    # The engine seeds torch only if it is loaded before a pipeline is read.
    draws = tuple(name for name in parts.DRAWS if name != "torch" or "torch" in sys.modules)
    return _specs(_Menu(kinds, operations, draws, bad_rows, splits), longest)


@st.composite
def _specs(draw: st.DrawFn, menu: _Menu, longest: int) -> Spec:
    spec: Spec = {"source": draw(_sources(menu)), "ops": []}
    offered = [name for name in menu.operations if menu.bad_rows or name != "failing_map"]
    for _ in range(draw(st.integers(0, longest))):
        name = draw(st.sampled_from([name for name in offered if _may_follow(name, spec)]))
        op = {"op": name, **draw(st.fixed_dictionaries(_fields(menu.draws).get(name, {})))}
        if name in _COMBINING:
            op["other"] = draw(_specs(menu._replace(operations=_OF_SINGLE_NUMBERS), 2))
        elif name == "mixture":
            op["other"] = draw(_specs_with_a_length(menu))
        elif name == "sample":
            op.update(rows=spec["source"]["rows"], count=op["count"] if op["replacement"] else None)
        if "other" in op and _shape(spec)[0] == 1:
            op["other"]["ops"].append({"op": "lengthen"})
        spec["ops"].append(op)
    return spec


@st.composite
def _specs_with_a_length(draw: st.DrawFn, menu: _Menu) -> Spec:
    operations = [name for name in _OF_SINGLE_NUMBERS if name in _KEEPING_A_LENGTH]
    spec = draw(_specs(menu._replace(kinds=INDEXED, operations=operations, bad_rows=False), 2))
    spec["source"]["rows"] = max(1, spec["source"]["rows"])
    return spec


@st.composite
def _sources(draw: st.DrawFn, menu: _Menu) -> Spec:
    kind = draw(st.sampled_from(menu.kinds))
    rows, limit = draw(_row_counts), draw(st.sampled_from([None, None, None, 1, 5, 64, 66]))
    shuffle = kind in INDEXED and draw(st.booleans())
    may_split = menu.splits and min(rows, limit or rows) >= 4
    if kind in files.KINDS and shuffle:  # they are dealt by a hash, so few might all go one way
        may_split &= rows > 60 and limit is None
    return {
        "kind": kind,
        "rows": rows,
        "draw": "pure" if kind in STORED else draw(st.sampled_from(menu.draws)),
        "shuffle": shuffle,
        "num_samples": limit,
        "has_bad": menu.bad_rows and kind != "arrays" and draw(st.booleans()),
        "part": draw(st.sampled_from([None, None, None, 0, 1])) if may_split else None,
    }


@functools.cache
def _fields(draws: tuple[str, ...]) -> dict[str, dict[str, st.SearchStrategy[Any]]]:
    """Return the strategies of each operation's fields."""
    noise, moduli = st.sampled_from([*draws, "rng"]), st.sampled_from([2, 3, 7, 1])
    drop = st.booleans()
    return {
        "shuffle": {"buffer_size": st.integers(2, 6) | st.sampled_from([40, 200])},
        "sample": {"count": st.sampled_from([None, 1, 5, 66]), "replacement": st.booleans()},
        "repeat": {"count": st.integers(1, 3)},
        "cycle": {"count": _counts},
        "map": {"draw": noise},
        "failing_map": {"draw": noise, "modulus": moduli},
        "map_batches": {"draw": noise, "size": batch_sizes},
        "filter": {"draw": noise, "modulus": moduli},
        "batch": {
            "size": batch_sizes | st.sampled_from(list(parts.BATCH_SIZES)),
            "drop": drop,
            "per_batch": st.none() | noise,
        },
        "padded_batch": {"size": batch_sizes, "drop": drop},
        "bucket": {"sizes": st.lists(st.integers(1, 4), min_size=3, max_size=3), "drop": drop},
        "pack": {"length": st.integers(1, 7), "drop": drop},
        "pack_whole": {"length": st.integers(1, 9), "window": st.sampled_from([1, 3, 20, 1024])},
        # No drawn sequence is longer than 9.
        "token_batch": {"tokens": st.integers(9, 20), "batches": st.sampled_from([1, 3, 100])},
        "take": {"count": _counts},
        "skip": {"count": _counts},
        "shard": {"count": st.integers(2, 3), "index": st.integers(0, 1)},
        "prefetch": {"depth": st.sampled_from([1, 2, 20, 300]), "inline": st.booleans()},
        "mix": {
            "weight": st.sampled_from([1, 0.25, 3]),
            "until": st.sampled_from(["all", "first"]),
        },
        "mixture": {
            "weight": st.sampled_from([1, 0.1, 3]),
            "count": st.integers(1, 12) | st.sampled_from([70, 260]),
        },
    }


def _shape(spec: Spec) -> tuple[int, bool]:
    """Return the rank of the spec's values, and whether they all have one shape."""
    rank, is_even = 0, True
    for op in spec["ops"]:
        rank += op["op"] in (*_BATCHING, "lengthen")
        if op["op"] == "batch":
            is_even = op["drop"] and isinstance(op["size"], int)
        elif op["op"] == "pack":
            is_even = op["drop"]
        elif op["op"] == "pack_whole":
            is_even = True
        elif op["op"] in (*_BATCHING, "lengthen", "concat", "mix", "mixture"):
            is_even = rank == 0
    return rank, is_even


def _may_follow(name: str, spec: Spec) -> bool:
    rank, is_even = _shape(spec)
    repeats = [op for op in spec["ops"] if op["op"] in ("repeat", "cycle")]
    rounds = math.prod(op["count"] if op["op"] == "repeat" else 3 for op in repeats)
    source, names = spec["source"], {op["op"] for op in spec["ops"]}
    is_indexed = source["kind"] in INDEXED and source["rows"] > 0
    # With more rows, a part is sure to have one whose weight is not 0.
    may_be_weighed = source["num_samples"] is None and (
        source["part"] is None or source["rows"] > 60
    )
    may_be_weighed &= not (source["kind"] in files.KINDS and source["has_bad"])
    return {
        "repeat": rounds * 3 <= _MAX_ROUNDS,
        "cycle": rounds * 3 <= _MAX_ROUNDS,
        "batch": is_even,
        "map_batches": is_even or rank > 1,
        "lengthen": rank == 0,
        "bucket": rank > 0,
        "pack": rank == 1,
        "pack_whole": rank == 1,
        "token_batch": rank == 1 and names.isdisjoint(_BATCHING),
        "sample": is_indexed and may_be_weighed and not names,
        "mixture": is_indexed and not source["has_bad"] and names.issubset(_KEEPING_A_LENGTH),
        "concat": rank <= 1,
        "mix": rank <= 1,
    }.get(name, True)
