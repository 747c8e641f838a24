"""A source that can only be read from its start, unless it keeps a state of its own."""

import sys
from collections.abc import Iterator, Sized
from typing import Any

import attrs

from orchestra.dataset._context import Context
from orchestra.dataset._drought import Drought
from orchestra.dataset._items import ItemReader, Layout
from orchestra.dataset._plan import Cursor, Node
from orchestra.dataset._replay_buffer import stream_changed
from orchestra.dataset._rows import Rows
from orchestra.dataset._stages.stateful_stream import StatefulCursor, Use
from orchestra.dataset._stages.stream_cursor import BadItem, StreamCursor, row_digest
from orchestra.dataset._step_cursor import StepCursor
from orchestra.dataset._steps import Step, Task


@attrs.frozen(eq=False, slots=False, kw_only=True)
class StreamSource(Node):
    op = "stream"
    stream: Any
    """An iterable, or a callable that returns one."""
    layout: Layout
    limit: int | None = None
    skips_errors: bool = False
    is_frozen: bool = False
    """Whether every pass, under any seed, draws as the first does. A split depends on that."""
    is_inert: bool = False
    """Whether reading it runs no code, as for a list, so that the generators need no seeding."""
    use: Use = attrs.Factory(Use)

    def size(self) -> int | None:
        if self.skips_errors or not isinstance(self.stream, Sized):
            return None
        try:
            length = len(self.stream)
        except TypeError:  # how a DataLoader over a stream says that it has no length
            return None
        return min(length, self.limit or length)

    def may_never_end(self) -> bool:
        return self.limit is None and self.size() is None

    def has_stream(self) -> bool:
        return True

    def settings(self) -> dict[str, Any]:
        return {"rows": self.size(), "num_samples": self.limit}

    def has_own_state(self) -> bool:
        # Hugging Face's state leaves out its shuffle buffer, so resuming from it loses rows.
        if isinstance(self.stream, getattr(sys.modules.get("datasets"), "IterableDataset", ())):
            return False
        if getattr(self.stream, "use_stateful_dataloader", None) is False:
            return False  # Accelerate's loaders have the methods, whether or not they work
        return all(hasattr(self.stream, name) for name in ("state_dict", "load_state_dict"))

    def is_read_once(self) -> bool:
        return isinstance(self.stream, Iterator) and not self.has_own_state()

    def resumes_from_start(self) -> bool:
        return not self.has_own_state()

    def runs_user_code_inline(self) -> bool:
        return True

    def resume_cost(self) -> str:
        return "loads its own state" if self.has_own_state() else "reads its pass again so far"

    def open(self, context: Context) -> Cursor:
        cursor_class = StatefulCursor if self.has_own_state() else _ReplayedCursor
        if not self.skips_errors:
            return cursor_class(self, context)
        items = cursor_class(attrs.evolve(self, layout=Layout(opaque=True)), context)
        step = _Unpack(
            title="The source", global_rng=None, skips_errors=True, reader=ItemReader(self.layout)
        )
        return StepCursor(items, context, [step], drought=Drought(step.title, self, context))


@attrs.define(kw_only=True, slots=False)
class _Unpack(Step):
    reader: ItemReader

    def arguments(self, task: Task, rows: Rows) -> Any:
        return rows.columns[0]

    def call(self, argument: Any, rng: Any) -> Any:
        if isinstance(argument, BadItem):
            raise argument.error
        return self.reader.row(argument)

    def assemble(self, rows: Rows, results: list[Any]) -> Rows:
        return self.reader.rows(results, rows.positions)


class _ReplayedCursor(StreamCursor):
    """Resumes by reading the pass again, and checks that it arrives at the same row."""

    _last_row: str | None = None
    _looks = 0

    def begin(self, pass_index: int) -> None:
        super().begin(pass_index)
        self._own.restore({})
        self._last_row = None

    def _read(self, count: int, first: int) -> list[Any]:
        rows = super()._read(count, first)
        if rows:
            self._last_row = row_digest(self._reader.unpacked(rows[-1]))
            if self._offset == len(rows) and self._looks < 2:
                # A generator that each pass makes for itself is made again in a replay.
                self._looks += 1
                self._own.report_lasting()
        return rows

    def state(self) -> dict[str, Any]:
        return {"offset": self._offset, "last_row": self._last_row}

    def restore(self, pass_index: int, state: dict[str, Any]) -> None:
        self.begin(pass_index)
        self.skip(state["offset"])
        short, last_row = self._offset < state["offset"], state.get("last_row", "")
        if short or (self._offset and last_row not in (None, self._last_row)):
            found = f"it now ends after {self._offset}" if short else "the last of them now differs"
            raise stream_changed(f"{state['offset']} rows had been read from it, and {found}")
