"""Turns the data that `Model` is given into batches."""

import sys
from collections.abc import Mapping
from functools import partial
from typing import Any

from orchestra.backends import Backend
from orchestra.dataset import Dataset, config
from orchestra.dataset.internal import Prefetch, is_indexable
from orchestra.training import (
    Batches,
    Batching,
    batches_of,
    ready_batches,
    stack_rows,
    unwrap_columns,
)

_SINK_DEPTH = 2


def batches_from(name: str, data: Any, batching: Batching, seed: int, backend: Backend) -> Batches:
    """An indexable has rows, a pipeline may have either, and any other iterable has batches."""
    if data is None:
        raise TypeError(f"{name} is None. Give a dataset of tuples, or an iterable of batches.")
    torch = sys.modules.get("torch")
    is_loader = torch and isinstance(data, torch.utils.data.DataLoader)
    if is_loader or not (isinstance(data, Dataset) or is_indexable(data)):
        return ready_batches(data, seed, backend, name)
    stack = partial(_stack_fields, single_precision=backend.single_precision)
    return batches_of(name, data, batching, seed, backend, stack)


def steps_from(pipeline: Dataset, seed: int, backend: Backend, *, sink: bool) -> Batches:
    """Each row is a step. The plan is the same in both modes, so a run can resume in the other."""
    plan = Prefetch(pipeline._plan, _SINK_DEPTH if sink else 0)
    return Batches(pipeline, None, plan, config._iterator_seed(seed), backend, unwrap_columns)


def _stack_fields(rows: list[Any], *, single_precision: bool) -> Any:
    if isinstance(rows[0], Mapping):
        return stack_rows(rows, single_precision=single_precision)
    fields = [row if isinstance(row, tuple | list) else (row,) for row in rows]
    if len(counts := set(map(len, fields))) > 1:
        raise ValueError(
            f"one row has {min(counts)} field(s) and another {max(counts)}. Give every row the "
            "same fields: the inputs, and then the labels."
        )
    named = [{f"field {index}": value for index, value in enumerate(row)} for row in fields]
    return tuple(stack_rows(named, single_precision=single_precision).values())
