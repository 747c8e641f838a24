"""A source that can only be read from its start, unless it keeps a state of its own."""

import sys
from collections.abc import Iterator, Sized
from itertools import chain, islice
from types import GeneratorType
from typing import Any

import attrs

from orchestra.codec.arrays import fingerprint
from orchestra.codec.packing import pack, unpack
from orchestra.dataset._context import Context
from orchestra.dataset._items import ItemReader, Layout
from orchestra.dataset._order import STREAM_STRIDE, SourceOrder
from orchestra.dataset._plan import Cursor, Node
from orchestra.dataset._replay_buffer import stream_changed
from orchestra.dataset._rows import NO_ROWS, Rows
from orchestra.dataset._step_cursor import StepCursor
from orchestra.dataset._steps import Step, Task
from orchestra.errors import PipelineError
from orchestra.rng.rng_keys import derive_int
from orchestra.support import logger


@attrs.define
class _Use:
    """Who is reading a stream that keeps its own place, which all its iterators share."""

    reader: object = None
    rewind: Any = None
    """In the middle of a pass: the state that undoes it."""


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
    use: _Use = attrs.Factory(_Use)

    def size(self) -> int | None:
        if self.skips_errors or not isinstance(self.stream, Sized):
            return None
        try:
            length = len(self.stream)
        except TypeError:  # how a DataLoader over a stream says that it has no length
            return None
        return min(length, self.limit or length)

    def settings(self) -> dict[str, Any]:
        return {"rows": self.size(), "num_samples": self.limit}

    def has_own_state(self) -> bool:
        # Hugging Face's state leaves out its shuffle buffer, so resuming from it loses rows.
        if isinstance(self.stream, getattr(sys.modules.get("datasets"), "IterableDataset", ())):
            return False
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
        cursor_class = _StatefulCursor if self.has_own_state() else _ReplayedCursor
        if not self.skips_errors:
            return cursor_class(self, context)
        items = cursor_class(attrs.evolve(self, layout=Layout(opaque=True)), context)
        step = _Unpack(
            title="The source", global_rng=None, skips_errors=True, reader=ItemReader(self.layout)
        )
        return StepCursor(items, context, [step], may_drop=True)


def _rewind_loader(loader: Any, pass_index: int) -> None:
    """Keep a torch DataLoader's pass from depending on those before it, which a resume skips."""
    torch = sys.modules.get("torch")
    if not (torch and isinstance(loader, torch.utils.data.DataLoader)):
        return
    if loader.persistent_workers:
        loader._iterator = None
    holders = (loader, loader.sampler, getattr(loader.batch_sampler, "sampler", None))
    own = [
        g for each in holders if isinstance(g := getattr(each, "generator", None), torch.Generator)
    ]
    seeds = vars(loader).setdefault("_first_seeds", [each.initial_seed() for each in own])
    for generator, seed in zip(own, seeds, strict=True):
        generator.manual_seed(
            derive_int(seed, "loader", pass_index, bits=63) if pass_index else seed
        )


@attrs.frozen
class _BadItem:
    error: Exception


def _surviving_errors(iterator: Iterator[Any]) -> Iterator[Any]:
    """Yield an iterator's errors as items. A generator is dead after one, so it is left alone."""
    if isinstance(iterator, GeneratorType):
        yield from iterator
    while True:
        try:
            item = next(iterator)
        except StopIteration:
            return
        except Exception as error:
            item = _BadItem(error)
        yield item


@attrs.define(kw_only=True, slots=False)
class _Unpack(Step):
    reader: ItemReader

    def arguments(self, task: Task, rows: Rows) -> Any:
        return rows.columns[0]

    def call(self, argument: Any, rng: Any) -> Any:
        if isinstance(argument, _BadItem):
            raise argument.error
        return self.reader.row(argument)

    def assemble(self, rows: Rows, results: list[Any]) -> Rows:
        return self.reader.rows(results, rows.positions)


class _StreamCursor(Cursor):
    def __init__(self, node: StreamSource, context: Context) -> None:
        self._stream = node.stream
        self._limit = node.limit or STREAM_STRIDE
        self._reader = ItemReader(node.layout)
        self._context = context
        self._skips_errors = node.skips_errors
        self._first_position = context.add_source(SourceOrder(0, STREAM_STRIDE, None))
        self._global_rng = context.global_rng(context.name_source(), frozen=node.is_frozen)
        self._is_frozen = node.is_frozen
        self._iterator: Iterator[Any] | None = None
        self._pass = self._offset = 0
        self._ended = False
        self._salvaged = NO_ROWS

    def begin(self, pass_index: int) -> None:
        if self._ended and self._offset and isinstance(self._stream, GeneratorType):
            logger.warning(
                "The source is a generator, which can be read only once, so its later passes "
                "are empty. Give the function that makes it instead."
            )
        self.close()
        self._pass, self._offset, self._ended = pass_index, 0, False
        self._global_rng.begin(pass_index)

    def take(self, count: int) -> Rows:
        first = self._first_position + self._pass * STREAM_STRIDE + self._offset
        rows = self._read(min(count, self._limit - self._offset), first)
        if not rows:
            return NO_ROWS
        return self._reader.rows(rows, range(first, first + len(rows)))

    def salvaged(self) -> Rows:
        return self._salvaged

    def close(self) -> None:
        # Dropping a generator runs its finally blocks, unless the user still holds it.
        self._iterator = None

    def _read(self, count: int, first: int) -> list[Any]:
        rows: list[Any] = []
        if self._ended or not count:
            return rows
        row = self._reader.row
        try:
            for start, stop in self._global_rng.spans(self._offset, count):
                if self._iterator is None:
                    self._iterator = self._start()
                for item in islice(self._iterator, stop - start):
                    rows.append(row(item))
                if len(rows) < stop:
                    self._ended = True
                    break
        except Exception as error:
            self._salvaged = self._reader.rows(rows, range(first, first + len(rows)))
            raise self._context.failure("The source", first + len(rows), error) from error
        if rows and not self._offset:
            self._context.stream_heads.setdefault(self._first_position, fingerprint(rows[0]))
        self._offset += len(rows)
        return rows

    def _start(self) -> Iterator[Any]:
        if hasattr(self._stream, "set_epoch"):
            self._stream.set_epoch(0 if self._is_frozen else self._pass)
        _rewind_loader(self._stream, 0 if self._is_frozen else self._pass)
        is_iterable = hasattr(self._stream, "__iter__") or not callable(self._stream)
        iterator: Iterator[Any] = iter(self._stream if is_iterable else self._stream())
        return _surviving_errors(iterator) if self._skips_errors else iterator


class _ReplayedCursor(_StreamCursor):
    """Resumes by reading the pass again, and checks that it arrives at the same row."""

    _last_row: str | None = None

    def begin(self, pass_index: int) -> None:
        super().begin(pass_index)
        self._last_row = None

    def _read(self, count: int, first: int) -> list[Any]:
        rows = super()._read(count, first)
        if rows:
            # Now, because a later stage may change the row in place.
            self._last_row = fingerprint(rows[-1])
        return rows

    def state(self) -> dict[str, Any]:
        return {"offset": self._offset, "last_row": self._last_row}

    def restore(self, pass_index: int, state: dict[str, Any]) -> None:
        self.begin(pass_index)
        self.skip(state["offset"])
        if self.state() != {"offset": state["offset"], "last_row": state.get("last_row")}:
            short = self._offset < state["offset"]
            found = f"it now ends after {self._offset}" if short else "the last of them now differs"
            raise stream_changed(f"{state['offset']} rows had been read from it, and {found}")


class _StatefulCursor(_StreamCursor):
    """Resumes through the stream's own `state_dict` and `load_state_dict`."""

    def __init__(self, node: StreamSource, context: Context) -> None:
        super().__init__(node, context)
        self._at_pass_start: Any = None
        self._use = node.use
        self._token = object()

    def begin(self, pass_index: int) -> None:
        # Some streams go on from where a pass was left and some start over, and a loaded state
        # blurs the two. Rewinding makes a resumed run and an unbroken one agree for both.
        if self._use.rewind is not None:
            self._stream.load_state_dict(unpack(self._use.rewind))
        super().begin(pass_index)
        self._at_pass_start = self._own_state()
        self._note_use()

    def state(self) -> dict[str, Any]:
        self._check_use()
        # Before its first pass, this cursor's place is not where another one left the stream.
        elsewhere = self._use.rewind if self._at_pass_start is None else None
        return {
            "offset": self._offset,
            "ended": self._ended,
            "draws": {} if self._ended else self._global_rng.state(self._offset),
            "own": self._own_state() if elsewhere is None else elsewhere,
            "own_at_pass_start": self._at_pass_start,
        }

    def restore(self, pass_index: int, state: dict[str, Any]) -> None:
        if "own" not in state:
            raise stream_changed("it had no state_dict() when the position was saved")
        _StreamCursor.begin(self, pass_index)
        self._offset, self._ended = state["offset"], state["ended"]
        self._global_rng.restore(pass_index, state["draws"], self._offset)
        self._at_pass_start = state["own_at_pass_start"]
        self._stream.load_state_dict(unpack(state["own"]))
        self._note_use()

    def _read(self, count: int, first: int) -> list[Any]:
        self._check_use()
        try:
            return super()._read(count, first)
        finally:
            self._note_use()

    def _note_use(self) -> None:
        has_started = self._offset or self._iterator is not None
        self._use.reader = self._token
        self._use.rewind = self._at_pass_start if has_started and not self._ended else None

    def _check_use(self) -> None:
        if self._offset and not self._ended and self._use.reader is not self._token:
            raise PipelineError(
                f"Another iterator has moved this {type(self._stream).__name__}, which keeps its "
                "own place. Give each iterator, or each part of a split, a stream of its own, "
                "or make the source a function that returns a new one."
            )

    def _start(self) -> Iterator[Any]:
        iterator = super()._start()
        if self._offset:
            return iterator
        # A state taken after the last row yields the empty rest of the old pass first.
        head = list(islice(iterator, 1))
        return chain(head, iterator) if head else super()._start()

    def _own_state(self) -> Any:
        return pack(self._stream.state_dict(), f"{type(self._stream).__name__}.state_dict()")
