"""The two halves of every stage: an immutable `Node` of the plan, and the `Cursor` that runs it.

Cursors pull. Each asks its input for exactly the rows that it was asked for, so a batch over
arrays is one gather, nothing is read ahead, and the cursors' state is that of the delivered row.
"""

import inspect
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

import attrs

from orchestra.core import _checks, _keys
from orchestra.dataset._draws import ROW_BLOCK, Draws
from orchestra.dataset._order import SourceOrder
from orchestra.dataset._rows import Position, Rows, first_position, source_positions
from orchestra.errors import PipelineError

_SKIP_CHUNK = 64
_ROWS_NAMED = 8


class Node(ABC):
    """A stage of a plan, with the stages before it."""

    op: ClassVar[str]

    @abstractmethod
    def open(self, context: "Context") -> "Cursor":
        """Return a new cursor for this stage, over new cursors for those before it."""

    @abstractmethod
    def size(self) -> int | None:
        """Return the number of rows in each pass, if it is finite and known without reading."""

    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """Return, as plain data, what decides this stage's rows. A resume compares it."""

    def stages(self) -> list["Node"]:
        return [self]

    def describe(self) -> list[dict[str, Any]]:
        return [{"op": stage.op, **stage.settings()} for stage in self.stages()]

    def is_endless(self) -> bool:
        return False

    def is_batched(self) -> bool:
        return False


@attrs.frozen(eq=False, slots=False)
class Operation(Node):
    """A stage that has an input."""

    input: Node

    def size(self) -> int | None:
        return self.input.size()

    def stages(self) -> list[Node]:
        return [*self.input.stages(), self]

    def is_endless(self) -> bool:
        return self.input.is_endless()

    def is_batched(self) -> bool:
        return self.input.is_batched()


class Cursor(ABC):
    """A stage's place in one pass over its rows."""

    @abstractmethod
    def begin(self, pass_index: int) -> None:
        """Go to the start of a pass. What the pass holds depends on its index alone."""

    @abstractmethod
    def take(self, count: int) -> Rows:
        """Return the next *count* rows; fewer only at the end of the pass."""

    def skip(self, count: int) -> int:
        """Pass over *count* rows, with as little work as possible. Return how many there were."""
        skipped = 0
        while skipped < count and (rows := self.take(min(count - skipped, _SKIP_CHUNK))):
            skipped += len(rows)
        return skipped

    @abstractmethod
    def state(self) -> dict[str, Any]:
        """Return the place in the pass as JSON data."""

    @abstractmethod
    def restore(self, pass_index: int, state: dict[str, Any]) -> None:
        """Go to the place in that pass at which `state` was called."""

    def close(self) -> None:  # noqa: B027
        """Let go of whatever is open."""


class OperationCursor(Cursor):
    def __init__(self, node: Operation, context: "Context") -> None:
        self._input = node.input.open(context)
        self._context = context

    def close(self) -> None:
        self._input.close()


class Context:
    """What the cursors of one iterator share."""

    order: SourceOrder
    """Set by the source."""

    def __init__(self, seed: int) -> None:
        self.seed = seed
        self.runs_user_code = False
        self.replays_cheaply = True
        """False if the source keeps its own state, and so is not to be read twice."""
        self._counts: Counter[str] = Counter()

    def name_stage(self, op: str) -> str:
        """Number stages within their kind, so that adding a shuffle leaves a map's draws alone."""
        self._counts[op] += 1
        return f"{op} {self._counts[op]}"

    def draws(self, stage: str, *, batched: bool = False) -> Draws:
        self.runs_user_code = True
        return Draws(self.seed, stage, 1 if batched else ROW_BLOCK)

    def generators(self, stage: str, positions: Sequence[Position]) -> Iterator[Any]:
        """Yield each row's `rng`. A batch's depends on its first row."""
        if not isinstance(positions, range):
            positions = [first_position(position) for position in positions]
        for pass_index, row in self.order.locate(positions):
            yield _keys.generator(self.seed, "rng", stage, pass_index, row)

    def name_rows(self, position: Position) -> str:
        rows = [str(row) for _, row in self.order.locate(source_positions(position))]
        more = ", ..." if len(rows) > _ROWS_NAMED else ""
        return f"row{'s' * (len(rows) > 1)} {', '.join(rows[:_ROWS_NAMED])}{more}"

    def failure(self, stage: str, position: Position, error: Exception) -> PipelineError:
        """Return the error that stands for one that user code raised."""
        where = self.name_rows(position)
        return PipelineError(f"{stage} failed at {where}: {type(error).__name__}: {error}")


def takes_rng(function: Callable[..., Any]) -> bool:
    try:
        parameter = inspect.signature(function).parameters.get("rng")
    except (TypeError, ValueError):  # many built-ins have no signature
        return False
    return parameter is not None and parameter.kind is parameter.KEYWORD_ONLY


def column_indices(stage: str, wanted: Sequence[str], names: tuple[str, ...]) -> list[int]:
    for name in wanted:
        if name not in names:
            raise PipelineError(
                f"{stage} asks for the column {name!r}, but its input has {list(names)}."
                f"{_checks.suggestion(name, names)}"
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
