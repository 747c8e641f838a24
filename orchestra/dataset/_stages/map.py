"""User functions, applied row by row."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs
import numpy as np

from orchestra.dataset._plan import (
    Context,
    Cursor,
    Operation,
    OperationCursor,
    column_indices,
    takes_rng,
    with_outputs,
)
from orchestra.dataset._rows import Rows, values


@attrs.frozen(eq=False, slots=False)
class Map(Operation):
    op = "map"
    functions: tuple[Callable[..., Any], ...]
    input_columns: tuple[str, ...] | None
    output_columns: tuple[str, ...] | None

    def settings(self) -> dict[str, Any]:
        return {"inputs": listed(self.input_columns), "outputs": listed(self.output_columns)}

    def open(self, context: Context) -> Cursor:
        return _MapCursor(self, context)


def listed(names: Sequence[str] | None) -> list[str] | None:
    return None if names is None else list(names)


class _MapCursor(OperationCursor):
    def __init__(self, node: Map, context: Context) -> None:
        super().__init__(node, context)
        self._node = node
        self._stage = context.name_stage("map")
        names = ", ".join(getattr(f, "__name__", type(f).__name__) for f in node.functions)
        self._title = f"{self._stage} ({names})"
        self._draws = context.draws(self._stage, batched=node.is_batched())
        self._steps = [(function, takes_rng(function)) for function in node.functions]
        self._offset = 0

    def begin(self, pass_index: int) -> None:
        self._input.begin(pass_index)
        self._draws.begin(pass_index)
        self._offset = 0

    def take(self, count: int) -> Rows:
        rows = self._input.take(count)
        if not rows:
            return rows
        wanted = self._node.input_columns
        inputs = column_indices(self._title, wanted, rows.names) if wanted else [0]
        arguments = list(zip(*(values(rows.columns[index]) for index in inputs), strict=True))
        wants_rng = any(wants for _, wants in self._steps)
        generators = self._context.generators(self._stage, rows.positions) if wants_rng else None
        results: list[tuple[Any, ...]] = []
        try:
            for start, stop in self._draws.spans(self._offset, len(rows)):
                self._apply(arguments[start:stop], generators, results)
        except Exception as error:
            raise self._context.failure(self._title, rows.positions[len(results)], error) from error
        self._offset += len(rows)
        outputs = [list(column) for column in zip(*results, strict=True)]
        return with_outputs(self._title, rows, inputs, self._node.output_columns, outputs)

    def skip(self, count: int) -> int:
        # Earlier rows of the last block advance the generators, so those are mapped after all.
        replayed = min(count, (self._offset + count) % self._draws.block)
        skipped = self._input.skip(count - replayed)
        self._offset += skipped
        return skipped + (len(self.take(replayed)) if replayed else 0)

    def state(self) -> dict[str, Any]:
        own = {"offset": self._offset, "draws": self._draws.state(self._offset)}
        return {**own, "input": self._input.state()}

    def restore(self, pass_index: int, state: dict[str, Any]) -> None:
        self._input.restore(pass_index, state["input"])
        self._offset = state["offset"]
        self._draws.begin(pass_index)
        self._draws.restore(state["draws"], self._offset)

    def _apply(
        self,
        arguments: list[tuple[Any, ...]],
        generators: Iterator[Any] | None,
        results: list[tuple[Any, ...]],
    ) -> None:
        for row in arguments:
            rng = generators and next(generators)
            current = row
            for function, wants_rng in self._steps:
                result = function(*current, rng=rng) if wants_rng else function(*current)
                current = (result,) if type(result) is np.ndarray else _as_arrays(result)
            if results and len(current) != len(results[0]):
                raise ValueError(
                    f"it returned {len(current)} value(s), but {len(results[0])} for earlier rows."
                )
            results.append(current)


def _as_arrays(result: Any) -> tuple[Any, ...]:
    if result is None:
        raise TypeError("it returned None. Return the new value, or a tuple of values.")
    return tuple(map(np.asarray, result)) if isinstance(result, tuple) else (np.asarray(result),)
