"""A source that streams the rows of files, block by block. A position holds a file and a line."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import attrs

from orchestra.codec.arrays import fingerprint
from orchestra.dataset import _validation
from orchestra.dataset._context import Context
from orchestra.dataset._listing import Listing
from orchestra.dataset._order import FILE_STRIDE, FileNames, SourceOrder
from orchestra.dataset._permutation import Permutation
from orchestra.dataset._plan import Cursor, Node
from orchestra.dataset._rows import NO_ROWS, Rows, joined, values
from orchestra.dataset._skips import Skips
from orchestra.dataset._stages.select import Slice
from orchestra.dataset._stages.shuffle import Shuffle
from orchestra.errors import PipelineError, ResumeError
from orchestra.events import RowSkipped
from orchestra.rng.rng_keys import derive_int

if TYPE_CHECKING:
    from orchestra.dataset._files._protocol import Block, Reader

_SHUFFLE_BUFFER = 10_000
_PASS_STRIDE = 1 << 60


def file_plan(
    paths: Sequence[Path],
    reader: "Reader",
    num_samples: int | None,
    num_parallel_workers: Any,
    shuffle: bool | None,
    on_error: str,
) -> Node:
    _validation.parallelism(num_parallel_workers)
    shuffled = _validation.shuffled(shuffle, default=False)
    plan: Node = FileSource(tuple(paths), reader, shuffled, _validation.skips_errors(on_error))
    plan = Shuffle(plan, _SHUFFLE_BUFFER) if shuffled else plan
    limit = _validation.sample_limit(num_samples)
    return plan if limit is None else Slice(plan, 0, limit)


@attrs.frozen(eq=False, slots=False)
class FileSource(Node):
    op = "files"
    paths: tuple[Path, ...]
    reader: "Reader"
    shuffle: bool
    skips_errors: bool

    def size(self) -> int | None:
        count_rows = None if self.skips_errors else getattr(self.reader, "count_rows", None)
        return count_rows() if count_rows else None

    def settings(self) -> dict[str, Any]:
        try:
            listing = [(path.name, path.stat().st_size) for path in self.paths]
        except OSError as error:
            raise PipelineError(f"Cannot read {error.filename}: {error.strerror}.") from error
        return {
            "files": len(listing),
            "bytes": sum(size for _, size in listing),
            "listing": fingerprint(listing),
            "shuffle": self.shuffle,
            **self.reader.settings(),
        }

    def listing(self) -> Listing:
        names = [path.name for path in self.paths]
        return Listing(list(map(str, self.paths)), names, len(names))

    def is_shuffled(self) -> bool:
        return self.shuffle

    def resume_cost(self) -> str:
        return "reads its current block again, after any survey of types; gzip unpacks up to it"

    def name_row(self, row: int) -> str:
        file, line = divmod(row, FILE_STRIDE)
        return f"{self.paths[file]}, {self.reader.unit} {line}"

    def open(self, context: Context) -> Cursor:
        return _FileCursor(self, context)


class _FileCursor(Cursor):
    _used: int
    """How many of the block's lines are read, bad ones included."""

    def __init__(self, node: FileSource, context: Context) -> None:
        self._node = node
        self._context = context
        self._seed = context.seed
        files = FileNames(lambda: list(map(str, node.paths)), node.reader.unit)
        self._first_position = context.add_source(
            SourceOrder(0, _PASS_STRIDE, None, name_row=node.name_row, files=files)
        )
        context.may_skip_rows |= node.skips_errors
        self._blocks: Iterator[Block] | None = None
        self.begin(0)

    def begin(self, pass_index: int) -> None:
        self.close()
        count = len(self._node.paths)
        self._order: Sequence[int] = range(count)
        if self._node.shuffle:
            key = derive_int(self._seed, "files", pass_index)
            self._order = Permutation(count, key).slice(0, count).tolist()
        self._pass, self._file_number = pass_index, 0
        self._skips = Skips()
        self._hold(None)

    def take(self, count: int) -> Rows:
        parts = []
        while count and self._has_lines():
            parts.append(self._next_rows(count))
            count -= len(parts[-1])
        if count:
            self._skips.end_pass()
        return joined(parts).copy()

    def skip(self, count: int) -> int:
        left = count
        while left and self._has_lines():
            left -= len(self._next_rows(left))
        return count - left

    def state(self) -> dict[str, Any]:
        state = {"file": self._file_number, "skips": self._skips.state()}
        if self._block:
            state.update(block=[self._block.start], used=self._used, last_row=self._last_row())
        return state

    def restore(self, pass_index: int, state: dict[str, Any]) -> None:
        self.begin(pass_index)
        self._file_number, self._skips = state["file"], Skips.restored(state["skips"])
        if "block" in state:
            self._blocks = self._node.reader.blocks(self._path(), *state["block"])
            self._hold(next(self._blocks, None))
            self._used = state["used"]
            self._good_used = sum(line not in self._bad for line in self._lines[: self._used])
            if self._last_row() != state["last_row"]:
                raise ResumeError(
                    f"Cannot resume: {self._path()} has changed since its rows were read. Put the "
                    "file back, or start the epoch afresh (under a Trainer, ignore_data_skip=True)."
                )

    def trailing_skips(self) -> list[RowSkipped]:
        return list(self._skips.waiting)

    def close(self) -> None:
        self._blocks = None

    def _last_row(self) -> str:
        span = slice(max(0, self._good_used - 1), self._good_used)
        columns = self._block.columns if self._block else []
        return fingerprint([[value.tolist() for value in values(each[span])] for each in columns])

    def _path(self) -> Path:
        return self._node.paths[self._order[self._file_number]]

    def _hold(self, block: "Block | None") -> None:
        self._block = block
        self._bad = dict(block.bad) if block else {}
        lines = [int(line) for line in block.lines] if block else []
        self._lines = sorted([*lines, *self._bad]) if self._bad else lines
        self._used = self._good_used = 0

    def _has_lines(self) -> bool:
        while self._used >= len(self._lines) and self._file_number < len(self._order):
            self._blocks = self._blocks or self._node.reader.blocks(self._path())
            self._hold(next(self._blocks, None))
            if self._block is None:
                self._blocks = None
                self._file_number += 1
        return self._used < len(self._lines)

    def _next_rows(self, count: int) -> Rows:
        """Return the good rows among the next *count* of the block. They share its memory."""
        assert self._block is not None
        file = self._order[self._file_number] * FILE_STRIDE
        first = self._first_position + self._pass * _PASS_STRIDE + file
        lines = self._lines[self._used : self._used + count]
        dropped = {
            index: self._skip_or_raise(file + line, self._bad[line])
            for index, line in enumerate(lines if self._bad else ())
            if line in self._bad
        }
        positions = self._skips.survivors([first + line for line in lines], dropped)
        span = slice(self._good_used, self._good_used + len(positions))
        self._used, self._good_used = self._used + len(lines), span.stop
        columns = [column[span] for column in self._block.columns]
        return Rows(self._block.names, columns, positions) if positions else NO_ROWS

    def _skip_or_raise(self, row: int, reason: str) -> RowSkipped:
        where = self._node.name_row(row)
        if not self._node.skips_errors:
            raise PipelineError(
                f"The source failed at {where}: {reason.rstrip('.')}. "
                "To leave such rows out, pass on_error='skip'."
            )
        return RowSkipped(stage="The source", row=where, error=reason)
