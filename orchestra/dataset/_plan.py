"""The two halves of every stage: an immutable `Node` of the plan, and the `Cursor` that runs it.

Cursors pull. Each asks its input for exactly the rows that it was asked for, so a batch over
arrays is one gather, and a cursor's state is that of the delivered row. One that does read ahead
saves its input's state from before that, and how many rows to replay.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Protocol

import attrs
import numpy as np

from orchestra.dataset._context import Context
from orchestra.dataset._feedback.callbacks import DSCallback
from orchestra.dataset._feedback.knob import KnobUse
from orchestra.dataset._listing import Listing
from orchestra.dataset._permutation import Indices
from orchestra.dataset._rows import NO_ROWS, Rows
from orchestra.events import RowSkipped

_SKIP_CHUNK = 64


class RandomAccess(Protocol):
    """A source's rows by their index in its own order, before any shuffle."""

    size: int

    def read(self, pass_index: int, indices: Indices, is_own: bool) -> Rows:
        """They come blank unless they are this rank's *own*."""


@attrs.frozen
class Selection:
    """The rows that later stages keep, where that is known without reading them."""

    filters: tuple[Any, ...] = ()
    """Each has `keeps(indices, rows)`, of their indices and of their files and lines."""
    shard: tuple[int, int] = (1, 0)
    """Of what those keep: one row in so many, from that one on."""

    def keeps(self, indices: Indices, rows: Indices) -> Any:
        return np.logical_and.reduce([each.keeps(indices, rows) for each in self.filters])


class Node(ABC):
    """A stage of a plan, with the stages before it."""

    op: ClassVar[str]

    @abstractmethod
    def open(self, context: Context) -> "Cursor":
        """Return a new cursor for this stage, over new cursors for those before it."""

    @abstractmethod
    def size(self) -> int | None:
        """Return the number of rows in each pass, if it is finite and known without reading."""

    def open_measured(self, context: Context) -> "Cursor":
        """As `open`, under the profiler's eye if this iterator owns that."""
        cursor = self.open(context)
        return context.measure(self, cursor) if context.measure else cursor

    def open_selected(self, context: Context, selection: Selection) -> "Cursor | None":
        """Return a cursor over only those rows, if it need not read the others."""
        return None

    def size_selected(self, selection: Selection) -> int | None:
        return None

    def has_random_access(self) -> bool:
        return False

    def random_access(self, context: Context) -> RandomAccess | None:
        """Open it in place of a cursor."""
        return None

    def access_selected(self, context: Context, selection: Selection) -> RandomAccess | None:
        return None

    def gained_length(self) -> bool:
        """Tell whether it may have a size, and had none in format 1."""
        return any(each.gained_length() for each in self.inputs())

    def settings(self) -> dict[str, Any]:
        """Return, as plain data, what decides this stage's rows. A resume compares it."""
        return {}

    def listing(self) -> Listing | None:
        """Return the files that this stage itself reads. A resume compares them."""
        return None

    def inputs(self) -> tuple["Node", ...]:
        return ()

    def rebuilt(self, change: Callable[["Node"], "Node"]) -> "Node":
        """Return this stage over `change(input)` for each of its inputs."""
        return self

    def walk(self) -> Iterator["Node"]:
        """Yield every stage, each after its inputs."""
        for each in self.inputs():
            yield from each.walk()
        yield self

    def describe(self) -> list[dict[str, Any]]:
        return [{"op": stage.op, **stage.settings()} for stage in self.walk()]

    def is_endless(self) -> bool:
        return any(each.is_endless() for each in self.inputs())

    def may_never_end(self) -> bool:
        """Tell whether this stage itself is a source that does not say where it ends."""
        return False

    def has_stream(self) -> bool:
        """Tell whether a source is a stream, whose `len()` is only a claim."""
        return any(each.has_stream() for each in self.inputs())

    def works_by_place(self) -> bool:
        """Tell whether it keeps its input's rows in place, or as a source, can leave some blank."""
        return False

    def is_batched(self) -> bool:
        return any(each.is_batched() for each in self.inputs())

    def is_shuffled(self) -> bool:
        """Tell whether the order of the rows differs from pass to pass."""
        return any(each.is_shuffled() for each in self.inputs())

    def has_own_state(self) -> bool:
        """Tell whether a source is an object with a state that lasts from pass to pass."""
        return any(each.has_own_state() for each in self.inputs())

    def resumes_from_start(self) -> bool:
        """Tell whether a source can only find its place again by reading up to it."""
        return any(each.resumes_from_start() for each in self.inputs())

    def callbacks(self) -> tuple[DSCallback, ...]:
        return ()

    def knob_uses(self) -> list[KnobUse]:
        return []

    def all_knob_uses(self) -> list[KnobUse]:
        return [use for stage in self.walk() for use in stage.knob_uses()]

    def has_callbacks(self) -> bool:
        """Tell whether a row may depend on what hooks did, so that it cannot be made again."""
        return any(stage.callbacks() for stage in self.walk())

    def has_feedback(self) -> bool:
        return self.has_callbacks() or bool(self.all_knob_uses())

    def runs_user_code_inline(self) -> bool:
        """Tell whether this stage itself has to stay on the consumer's thread."""
        return False

    def placement(self) -> str:
        """Say where this stage runs, if that is not simply on the consumer's thread."""
        return ""

    def resume_cost(self) -> str:
        """Say what this stage has to do again on a resume, if anything."""
        return ""


@attrs.frozen(eq=False, slots=False)
class Operation(Node):
    """A stage that has one input."""

    input: Node

    def size(self) -> int | None:
        return self.input.size()

    def inputs(self) -> tuple[Node, ...]:
        return (self.input,)

    def rebuilt(self, change: Callable[[Node], Node]) -> Node:
        return attrs.evolve(self, input=change(self.input))


class Cursor(ABC):
    """A stage's place in one pass over its rows."""

    @abstractmethod
    def begin(self, pass_index: int) -> None:
        """Go to the start of a pass. What the pass holds depends on its index alone."""

    @abstractmethod
    def take(self, count: int) -> Rows:
        """Return the next *count* rows; fewer only at the end of the pass."""

    def has_ready(self, count: int) -> bool:
        """Tell whether the next *count* rows are made already, so that no user code will run."""
        return False

    def salvaged(self) -> Rows:
        """Return what a `take` that has just failed had ready, for a stage that read ahead."""
        return NO_ROWS

    def skip(self, count: int) -> int:
        """Pass over *count* rows, with as little work as possible. Return how many there were."""
        return discard(self, count)

    @abstractmethod
    def state(self) -> dict[str, Any]:
        """Return the place in the pass as JSON data."""

    @abstractmethod
    def restore(self, pass_index: int, state: dict[str, Any]) -> None:
        """Go to the place in that pass at which `state` was called, under any worker count."""

    def trailing_skips(self) -> list[RowSkipped]:
        """Return the skips that came after the last row of a pass that has ended."""
        return []

    def close(self) -> None:  # noqa: B027
        """Let go of whatever is open, workers included. `state` still works afterwards."""


class OperationCursor(Cursor):
    """A cursor over one input. As it stands, it has no state of its own."""

    def __init__(self, source: Cursor, context: Context) -> None:
        self._input = source
        self._context = context

    def begin(self, pass_index: int) -> None:
        self._input.begin(pass_index)

    def state(self) -> dict[str, Any]:
        return self._input.state()

    def restore(self, pass_index: int, state: dict[str, Any]) -> None:
        self._input.restore(pass_index, state)

    def trailing_skips(self) -> list[RowSkipped]:
        return self._input.trailing_skips()

    def close(self) -> None:
        self._input.close()


def one_by_one(next_row: Callable[[], Rows], count: int) -> Iterator[Rows]:
    """Yield *count* runs of one row; fewer if *next_row* returns none."""
    while count and (row := next_row()):
        yield row
        count -= 1


def discard(cursor: Cursor, count: int) -> int:
    """Make *count* rows and throw them away. Return how many there were."""
    done = 0
    while done < count and (rows := cursor.take(min(count - done, _SKIP_CHUNK))):
        done += len(rows)
    return done
