"""Which columns a user's function gets, and where its results go."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from orchestra.dataset._rows import Rows
from orchestra.errors import PipelineError
from orchestra.support import checks


def listed(names: Sequence[str] | None) -> list[str] | None:
    return None if names is None else list(names)


def _signature(function: Callable[..., Any]) -> inspect.Signature | None:
    try:
        return inspect.signature(function)
    except (TypeError, ValueError):  # many built-ins have none
        return None


def takes_rng(function: Callable[..., Any]) -> bool:
    signature = _signature(function)
    parameter = signature.parameters.get("rng") if signature else None
    return parameter is not None and parameter.kind is parameter.KEYWORD_ONLY


def keywords_taken(function: Callable[..., Any], names: Sequence[str]) -> list[str]:
    """Return those of *names* that it can be given as keywords."""
    signature = _signature(function)
    parameters = signature.parameters.values() if signature else ()
    if any(each.kind is each.VAR_KEYWORD for each in parameters):
        return list(names)
    by_name = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
    taken = {each.name for each in parameters if each.kind in by_name}
    return [name for name in names if name in taken]


def can_take(function: Callable[..., Any], count: int | None) -> bool:
    """Tell whether it takes *count* positional arguments; with None, some number above one."""
    if (signature := _signature(function)) is None:
        return True
    keywords = {"rng": None} if takes_rng(function) else {}
    for each in range(2, len(signature.parameters) + 2) if count is None else [count]:
        try:
            signature.bind(*[None] * each, **keywords)
        except TypeError:
            continue
        return True
    return False


def needs_several(function: Callable[..., Any]) -> bool:
    """Tell whether it asks for more than one argument. Optional ones are not for columns."""
    if isinstance(function, np.ufunc):
        return function.nin > 1
    if (signature := _signature(function)) is None:
        return False
    parameters = signature.parameters.values()
    return any(each.kind is each.VAR_POSITIONAL for each in parameters) or not can_take(function, 1)


def function_names(functions: Sequence[Callable[..., Any]]) -> str:
    return ", ".join(
        repr(each)
        if hasattr(each, "is_builtin")
        else getattr(each, "__name__", type(each).__name__)
        for each in functions
    )


def column_indices(stage: str, wanted: Sequence[str], names: tuple[str, ...]) -> list[int]:
    for name in wanted:
        if name not in names:
            raise PipelineError(
                f"{stage} asks for the column {name!r}, but its input has {list(names)}."
                f"{checks.suggestion(name, names)}"
            )
    return [names.index(name) for name in wanted]


def with_outputs(
    stage: str,
    rows: Rows,
    inputs: list[int],
    output_names: Sequence[str] | None,
    outputs: list[Any],
) -> Rows:
    """Return *rows* with the columns at *inputs* replaced by *outputs*."""
    expected = output_names or [rows.names[index] for index in inputs]
    if len(outputs) != len(expected):
        raise PipelineError(
            f"{stage} returned {len(outputs)} column(s), but its output columns are "
            f"{list(expected)}. Return one value for each, or name them all in output_columns."
        )
    names, columns = list(rows.names), list(rows.columns)
    if len(outputs) == len(inputs):
        for index, name, column in zip(inputs, expected, outputs, strict=True):
            names[index], columns[index] = name, column
    else:
        kept = [index for index in range(len(names)) if index not in inputs]
        names = [*expected, *(names[index] for index in kept)]
        columns = [*outputs, *(columns[index] for index in kept)]
    if output_names and len(set(names)) < len(names):
        raise PipelineError(
            f"{stage} would give two columns one name: {names}. Change its output_columns."
        )
    return Rows(tuple(names), columns, rows.positions)
