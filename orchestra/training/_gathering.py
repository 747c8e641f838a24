"""Joins what a model returned for each batch into what it would have returned for one."""

from typing import Any

import numpy as np

from orchestra.backends import IGNORED_LABEL


def gathered(parts: list[Any], sizes: list[int], path: str) -> Any:
    """Join the batches' arrays, in dicts and tuples of any depth. *sizes* count their rows.

    Axes whose lengths differ are padded with -100, and so are the rows of a batch that has None.
    """
    present = [part for part in parts if part is not None]
    if not present:
        return None
    if _are_lists_of_rows(parts, sizes):
        rows = [row for part in parts for row in part]
        return _joined([np.asarray(row)[None] for row in rows], [1] * len(rows), path)
    if all(isinstance(part, dict) for part in present):
        return {
            name: gathered([(part or {}).get(name) for part in parts], sizes, f"{path}[{name!r}]")
            for name in dict.fromkeys(name for part in present for name in part)
        }
    if all(isinstance(part, tuple | list) for part in present):
        if len(lengths := {len(part) for part in present}) > 1:
            raise _unlike(path, f"{min(lengths)} items in one batch and {max(lengths)} in another")
        return tuple(
            gathered([part and part[index] for part in parts], sizes, f"{path}[{index}]")
            for index in range(len(present[0]))
        )
    if any(isinstance(part, dict | tuple | list) for part in present):
        raise _unlike(path, " and ".join(sorted({f"a {type(part).__name__}" for part in present})))
    return _joined([None if part is None else np.atleast_1d(part) for part in parts], sizes, path)


def _are_lists_of_rows(parts: list[Any], sizes: list[int]) -> bool:
    """A list may instead have an array for each layer, whose first axis is then the batch's."""
    kinds = set(map(type, parts))  # a list whose rows happen to be alike has become an array
    if list not in kinds or kinds - {list, np.ndarray} or list(map(len, parts)) != sizes:
        return False
    arrays = [(each, len(part)) for part in parts for each in part]
    return all(isinstance(each, np.ndarray | np.generic) for each, _ in arrays) and (
        len(set(sizes)) > 1 or any(each.shape[:1] != (size,) for each, size in arrays)
    )


def _joined(arrays: list[Any], sizes: list[int], path: str) -> Any:
    axes = max(array.ndim for array in arrays if array is not None)
    # squeeze() takes the first axis of a batch with one row.
    arrays = [
        array[None] if array is not None and size == 1 and array.ndim < axes else array
        for array, size in zip(arrays, sizes, strict=True)
    ]
    present = [array for array in arrays if array is not None]
    if (fewest := min(array.ndim for array in present)) < axes:
        raise _unlike(path, f"{fewest} axes in one batch and {axes} in another")
    shapes = {array.shape[1:] for array in present}
    if len(shapes) == 1 and len(present) == len(arrays):
        return np.concatenate(arrays)
    lengths = [size if a is None else len(a) for a, size in zip(arrays, sizes, strict=True)]
    shape = (sum(lengths), *map(max, zip(*shapes, strict=True)))
    joined = np.full(shape, IGNORED_LABEL, np.result_type(np.int8, *{a.dtype for a in present}))
    start = 0
    for array, length in zip(arrays, lengths, strict=True):
        if array is not None:
            joined[(slice(start, start + length), *map(slice, array.shape[1:]))] = array
        start += length
    return joined


def _unlike(path: str, found: str) -> ValueError:
    return ValueError(
        f"The batches' {path} cannot be joined: there are {found}. Return the same structure for "
        "every batch, or choose the outputs in preprocess_logits_for_metrics."
    )
