"""Where pipelines start."""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import attrs
import numpy as np

from orchestra.dataset import _validation
from orchestra.dataset._dataset import Dataset, Names, OnError, Workers
from orchestra.dataset._items import Layout, default_names
from orchestra.dataset._nested import copied, objects
from orchestra.dataset._permutation import Indices
from orchestra.dataset._plan import Node
from orchestra.dataset._rows import Column, Rows
from orchestra.dataset._stages.indexed import ArraySource, ItemSource, ListSource, is_plain_sequence
from orchestra.dataset._stages.map import Map
from orchestra.dataset._stages.stream import StreamSource
from orchestra.dataset._texts import tightened
from orchestra.dataset._values import as_array, first_leaf
from orchestra.support import checks


class NumpySlicesDataset(Dataset):
    """Rows sliced from arrays along their first axis, shuffled unless `shuffle=False`.

    Args:
        data: A list or an array is one column, a tuple is a column for each item, and a dict is a
            column for each key. Arrays are not copied, so leave them unchanged while in use.
        column_names: The names. By default a dict's keys, or else `column_0`, `column_1` and so on.
        num_samples: End each pass after this many rows.
        num_parallel_workers: Accepted, but slicing needs no workers.
        shuffle: Give the rows in a new order in each pass. This is the default.

    Raises:
        ValueError: The columns differ in length.

    Examples:
        >>> import orchestra.dataset as ds
        >>> rows = ds.NumpySlicesDataset({"x": [[1, 2], [3, 4]], "label": [0, 1]}, shuffle=False)
        >>> [(x.tolist(), int(label)) for x, label in rows]
        [([1, 2], 0), ([3, 4], 1)]
    """

    def __init__(
        self,
        data: Any,
        column_names: Names = None,
        num_samples: int | None = None,
        num_parallel_workers: Workers = 1,
        shuffle: bool | None = None,
    ) -> None:
        _validation.parallelism(num_parallel_workers)
        names, columns = _named_columns(data, _validation.names("column_names", column_names))
        convert = partial(_as_array, may_nest=isinstance(data, Mapping))
        arrays = tuple(map(convert, names, columns))
        if len({len(array) for array in arrays}) > 1:
            lengths = {name: len(array) for name, array in zip(names, arrays, strict=True)}
            raise ValueError(f"All columns must have the same length, but they have {lengths}.")
        fields: dict[str, Any] = {
            "names": names,
            "arrays": arrays,
            "shuffle": _validation.shuffled(shuffle, default=True),
            "limit": _validation.sample_limit(num_samples),
        }
        if any(array.dtype.kind in "UOT" for array in arrays):
            was_list = tuple(isinstance(column, list | tuple) for column in columns)
            super().__init__(_TextAndObjectSource(**fields, was_list=was_list))
        else:
            super().__init__(ArraySource(**fields))


@attrs.frozen(eq=False, slots=False, kw_only=True)
class _TextAndObjectSource(ArraySource):
    was_list: tuple[bool, ...]
    """For each column, whether its dtype is Orchestra's choice."""

    def _gather(self, takes: list[Any], indices: Indices | range, positions: Sequence[int]) -> Rows:
        columns = super()._gather(takes, indices, positions).columns
        return Rows(self.names, list(map(_handed_out, columns, self.was_list)), positions)


def _handed_out(column: Any, was_list: bool) -> Column:
    if column.dtype.kind == "U":  # as a list, it keeps the source's width
        return [column[index, ...] for index in range(len(column))]
    owned = copied(column) if column.dtype.kind == "O" else column
    return tightened(owned) if was_list else owned


class GeneratorDataset(Dataset):
    """Rows from Python code. Each item is a tuple with a value for each column, or a dict.

    Args:
        source: An indexable with a length, an iterable, or a function that returns an iterator and
            is called for every pass. This includes torch's and Hugging Face's datasets.
        column_names: The names. By default a dict's keys, or else `column_0`, `column_1` and so on.
        num_samples: End each pass after this many rows.
        num_parallel_workers: The workers that read an indexable's items. A stream uses none.
        shuffle: Give an indexable's rows in a new order in each pass. This is the default.
        python_multiprocessing: Whether the workers are processes, or else threads.
        on_error: `"skip"` drops an item that cannot be read.

    Raises:
        ValueError: `shuffle=True` is given for a stream. Use `.shuffle(buffer_size)` for that.

    Examples:
        >>> import orchestra.dataset as ds
        >>> squares = ds.GeneratorDataset(lambda: ((n, n * n) for n in range(3)), ["n", "square"])
        >>> [int(square) for n, square in squares]
        [0, 1, 4]
    """

    def __init__(
        self,
        source: Any,
        column_names: Names = None,
        *,
        num_samples: int | None = None,
        num_parallel_workers: Workers = 1,
        shuffle: bool | None = None,
        python_multiprocessing: bool = True,
        on_error: OnError = "raise",
    ) -> None:
        threads = not checks.flag("python_multiprocessing", python_multiprocessing)
        parallelism = _validation.parallelism(num_parallel_workers, threads=threads)
        layout = Layout(_validation.names("column_names", column_names))
        limit = _validation.sample_limit(num_samples)
        shuffled = _validation.shuffled(shuffle, default=is_indexable(source))
        if shuffled and not is_indexable(source):
            raise ValueError(
                "shuffle=True needs a source with __getitem__ and __len__. "
                "Shuffle a stream with .shuffle(buffer_size)."
            )
        plan = source_node("source", source, layout, shuffle=shuffled)
        changes = {"limit": limit, "skips_errors": _validation.skips_errors(on_error)}
        # A stream cannot be shared out, and a plain list leaves workers nothing to do.
        is_shared = isinstance(plan, ItemSource) and not is_plain_sequence(source)
        super().__init__(
            attrs.evolve(plan, **changes, **({"parallelism": parallelism} if is_shared else {}))
        )


def builtin_items_plan(
    items: Any,
    names: tuple[str, ...],
    *,
    then: Callable[..., Any] | None,
    shuffle: bool | None,
    num_samples: int | None,
    num_parallel_workers: Workers,
    on_error: OnError,
) -> Node:
    """Return the plan of one of Orchestra's own indexables, whose first column *then* decodes."""
    shared: dict[str, Any] = {
        "parallelism": _validation.parallelism(num_parallel_workers, threads=True),
        "skips_errors": _validation.skips_errors(on_error),
    }
    source = ItemSource(
        items=items,
        layout=Layout(names),
        shuffle=_validation.shuffled(shuffle, default=True),
        limit=_validation.sample_limit(num_samples),
        is_ours=True,
        **shared,
    )
    if then is None:
        return source
    return Map(source, functions=(then,), input_columns=names[:1], kinds=("decode",), **shared)


def is_indexable(source: Any) -> bool:
    # torch's IterableDataset inherits a __getitem__ that only raises.
    torch = sys.modules.get("torch")
    if torch and isinstance(source, torch.utils.data.IterableDataset):
        return False
    return hasattr(type(source), "__getitem__") and hasattr(type(source), "__len__")


def source_node(argument: str, source: Any, layout: Layout, *, shuffle: bool) -> Any:
    """Return the first stage for a user's object. A stream cannot be shuffled, and is not."""
    is_table = isinstance(source, Mapping) and not all(isinstance(key, int) for key in source)
    if is_table or isinstance(source, str | bytes | set | frozenset):
        raise TypeError(
            f"{argument} is a {type(source).__name__}, not a sequence of rows. Give a list of "
            "rows; for a dict of columns, use orchestra.dataset.NumpySlicesDataset."
        )
    if layout.opaque and is_plain_sequence(source):
        return ListSource(items=source, shuffle=shuffle)
    if is_indexable(source):
        return ItemSource(items=source, layout=layout, shuffle=shuffle)
    if isinstance(source, Iterable) or callable(source):
        return StreamSource(stream=source, layout=layout)
    raise TypeError(
        f"{argument} must be an indexable with a length, an iterable, or a callable that returns "
        f"an iterator, but it is a {type(source).__name__}."
    )


def _named_columns(data: Any, names: tuple[str, ...] | None) -> tuple[tuple[str, ...], list[Any]]:
    if isinstance(data, Mapping):
        columns = list(data.values())
        names = names or _validation.names("The keys of data", list(data) or None)
    else:
        columns = list(data) if isinstance(data, tuple) else [data]
    if not columns:
        raise ValueError("data has no columns. Give at least one array.")
    if names is not None and len(names) != len(columns):
        raise ValueError(
            f"column_names has {len(names)} name(s), but data has {len(columns)} column(s). "
            "A tuple or a dict is several columns; a list or an array is one."
        )
    return names or default_names(len(columns)), columns


def _is_nested(column: list[Any]) -> bool:
    leaves = (
        leaf for leaf in map(first_leaf, column) if leaf is not None and type(leaf) is not list
    )
    return isinstance(next(leaves, None), Mapping)


def _all_text(values: Any) -> bool:
    if isinstance(values, list | tuple):
        return all(map(_all_text, values))
    return isinstance(values, str) or np.asarray(values).dtype.kind == "U"


def _as_array(name: str, column: Any, *, may_nest: bool) -> np.ndarray[Any, Any]:
    if may_nest and isinstance(column, list) and _is_nested(column):
        return objects(column)
    try:
        array = as_array(column)
    except ValueError as error:
        raise ValueError(
            f"The rows of the column {name!r} differ in shape. Use GeneratorDataset for such rows."
        ) from error
    is_textified = array.dtype.kind == "U" and isinstance(column, list) and not _all_text(column)
    has_rows = array.dtype.hasobject and isinstance(next(array.flat, None), Mapping)
    if is_textified or (has_rows and not may_nest):
        raise TypeError(
            f"The column {name!r} holds whole rows, or both text and numbers. Give a tuple or a "
            "dict of columns, or use GeneratorDataset for a list of rows."
        )
    if array.ndim == 0:
        raise TypeError(f"The column {name!r} must be a list or an array, but got {column!r}.")
    return array
