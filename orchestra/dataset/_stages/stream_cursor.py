"""Reads a stream in order, with its draws seeded by place."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from itertools import islice
from types import GeneratorType
from typing import TYPE_CHECKING, Any

import attrs

from orchestra.codec.arrays import fingerprint
from orchestra.dataset._context import Context
from orchestra.dataset._epoch_takers import engine_at_work
from orchestra.dataset._global_rng import NoGlobalRng
from orchestra.dataset._items import ItemReader, PackingReader
from orchestra.dataset._order import STREAM_STRIDE, SourceOrder
from orchestra.dataset._plan import Cursor
from orchestra.dataset._rows import NO_ROWS, Rows
from orchestra.dataset._workers.start_method import failed_start
from orchestra.errors import PipelineError
from orchestra.rng.rng_keys import derive_int
from orchestra.support import logger

if TYPE_CHECKING:
    from orchestra.dataset._stages.stream import StreamSource


def _loaders_generators(loader: Any) -> list[tuple[Any, int]]:
    """Return those by which a torch DataLoader shuffles, each with its first seed."""
    torch = sys.modules.get("torch")
    if not (torch and isinstance(loader, torch.utils.data.DataLoader)):
        return []
    holders = (loader, loader.sampler, getattr(loader.batch_sampler, "sampler", None))
    held = enumerate(getattr(each, "generator", None) for each in holders)
    seeds = vars(loader).setdefault("_first_seeds", {})
    return [
        (each, seeds.setdefault(place, each.initial_seed()))
        for place, each in held
        if isinstance(each, torch.Generator)
    ]


def _rewind_loader(loader: Any, pass_index: int) -> None:
    """Keep a torch DataLoader's pass from depending on those before it, which a resume skips."""
    torch = sys.modules.get("torch")
    if torch and isinstance(loader, torch.utils.data.DataLoader) and loader.persistent_workers:
        getattr(loader, "base_dataloader", loader)._iterator = None  # inside Accelerate's
    for generator, seed in _loaders_generators(loader):
        generator.manual_seed(
            derive_int(seed, "loader", pass_index, bits=63) if pass_index else seed
        )


@attrs.frozen
class BadItem:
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
            item = BadItem(error)
        yield item


def row_digest(row: Any) -> str | None:
    """Take it at once, since a later stage may change the row. A bad one may be good next time."""
    return None if type(row) is BadItem else fingerprint(row)


class StreamCursor(Cursor):
    def __init__(self, node: "StreamSource", context: Context) -> None:
        self._stream = node.stream
        self._limit = node.limit or STREAM_STRIDE
        packs = context.reads_in_bulk and not node.layout.opaque
        self._reader = (PackingReader if packs else ItemReader)(node.layout)
        self._context = context
        self._skips_errors = node.skips_errors
        self._first_position = context.add_source(SourceOrder(0, STREAM_STRIDE, None))
        self._global_rng = (
            NoGlobalRng()
            if node.is_inert
            else context.global_rng(context.name_source(), frozen=node.is_frozen)
        )
        self._teller = context.teller(node.stream, frozen=node.is_frozen)
        self._node = node
        self._checks_length = not node.layout.opaque
        self._claimed: int | None = None
        """Its length as the pass began, until that has proved wrong."""
        rewound = [generator for generator, _ in _loaders_generators(node.stream)]
        self._own = context.own_rng(
            context.name_source(), node.stream, frozen=node.is_frozen, ignored=rewound
        )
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

    def _own_generators(self) -> AbstractContextManager[None]:
        """They are seeded once for a pass, since a stream is only ever read in order."""
        return self._own.at(0 if self._is_frozen else self._pass)

    def take(self, count: int) -> Rows:
        first = self._first_position + self._pass * STREAM_STRIDE + self._offset
        count = min(count, self._limit - self._offset)
        if self._own.keys or self._teller.has_takers:
            with self._own_generators() if self._own.keys else nullcontext(), engine_at_work():
                rows = self._read(count, first)
        else:
            rows = self._read(count, first)
        if self._claimed is not None and (self._ended or self._offset > self._claimed):
            self._check_length(self._claimed)
        if not rows:
            return NO_ROWS
        return self._reader.rows(rows, range(first, first + len(rows)))

    def salvaged(self) -> Rows:
        return self._salvaged

    def close(self) -> None:
        # Dropping a generator runs its finally blocks, unless the user still holds it.
        self._iterator = None

    def _check_length(self, claimed: int) -> None:
        if claimed == self._offset:
            return
        self._checks_length, self._claimed = False, None
        given = self._offset if self._offset < claimed else "more"
        found = f"The source's len() is {claimed}, but it gives {given} rows"
        if id(self._node) in self._context.deals_by_length:
            raise PipelineError(
                f"{found}, and the ranks go by that length to share out a repeat(). Correct its "
                "__len__, or remove it."
            )
        logger.warning(
            f"{found}. All are read, but len(), get_dataset_size() and the sizes of a split go by "
            "that length. Correct its __len__, or remove it."
        )

    def _read(self, count: int, first: int) -> list[Any]:
        rows: list[Any] = []
        if self._ended or not count:
            return rows
        try:
            if self._iterator is None and self._offset:
                # What `__iter__` draws is what it drew for the pass, and no part of this row's.
                self._global_rng.seed_call(self._pass, 0)
                self._iterator = self._start()
            for start, stop in self._spans(count):
                if self._iterator is None:
                    self._iterator = self._start()
                self._reader.read(islice(self._iterator, stop - start), rows)
                if len(rows) < stop:
                    self._ended = True
                    break
        except Exception as error:
            self._salvaged = self._reader.rows(rows, range(first, first + len(rows)))
            text = None if self._offset or rows else failed_start(self._stream, error)
            raise self._context.failure("The source", first + len(rows), text or error) from error
        if rows and not self._offset:
            head = fingerprint(self._reader.unpacked(rows[0]))
            self._context.stream_heads.setdefault(self._first_position, head)
        self._offset += len(rows)
        return rows

    def _spans(self, count: int) -> Iterator[tuple[int, int]]:
        return self._global_rng.spans(self._offset, count)

    def _start(self) -> Iterator[Any]:
        # A stream that has loaded its place was told before that, since being told may reset it.
        if not self._offset or self._context.is_as_in_format_1:
            self._teller.tell(self._pass)
        self._claimed = self._node.size() if self._checks_length else None
        _rewind_loader(self._stream, 0 if self._is_frozen else self._pass)
        is_iterable = hasattr(self._stream, "__iter__") or not callable(self._stream)
        iterable = self._stream if is_iterable else self._stream()
        if not (is_iterable or isinstance(iterable, Iterator)):
            self._teller.tell_made(self._pass, iterable)
        with engine_at_work():
            iterator: Iterator[Any] = iter(iterable)
        return _surviving_errors(iterator) if self._skips_errors else iterator
