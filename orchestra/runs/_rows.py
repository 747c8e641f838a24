"""Which source rows made a step, and which steps saw a row."""

from bisect import bisect
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cache, cached_property, lru_cache
from itertools import groupby
from pathlib import Path
from typing import Any, Self

import numpy as np

from orchestra import events
from orchestra.dataset.internal import FILE_STRIDE, SOURCE_STRIDE, SourceOrder
from orchestra.errors import JournalError
from orchestra.journal import Batch, History, JournalReader, Step, file_names, interpreting

_CHUNK = 1 << 16
# A few digits in a line stand for a batch of any size, and its rows cost memory and time.
_MOST_ROWS, _MOST_PASSES = 1 << 22, 1 << 14


class SourceRow(int):
    """A row's index in its source; or in a source of text or table files, its line in `file`."""

    source: int
    """Which of the plan's sources, from 0, in the order in which they were written."""
    file: str | None
    unit: str
    """What is counted: "row" or "line"; or "batch", if the data came in ready batches."""

    def __new__(
        cls, index: int, source: int = 0, file: str | None = None, unit: str = "row"
    ) -> Self:
        row = super().__new__(cls, index)
        row.source, row.file, row.unit = source, file, unit
        return row


class _Source:
    def __init__(self, folder: Path, number: int, described: dict[str, Any]) -> None:
        self.number = number
        self._folder = folder
        self._described = described
        self._stride: int = described["stride"]
        self._has_lines = described["names"] is not None and not described["rows_are_files"]

    def rows(self, positions: Sequence[int]) -> list[SourceRow]:
        stride = self._stride
        self._check_passes(len(positions))
        passes = (list(each) for _, each in groupby(positions, lambda at: at // stride))
        return [self._row(index) for each in passes for _, index in self._order.locate(each)]

    def finder(self, row: int, file: str | None) -> Any:
        """Return a function that tells whether a run of positions has the row."""
        stride = self._stride
        # A shard's chunk is picked from among the rows of all shards.
        width = max(1, _CHUNK // self._described["shard"][0])

        @lru_cache(maxsize=4096)
        def offsets_in(pass_index: int, chunk: int) -> list[int]:
            start = chunk * width
            indices = self._order.indices(pass_index, start, min(start + width, stride))
            if isinstance(indices, range):
                indices = np.arange(indices.start, indices.stop, indices.step)
            found = np.flatnonzero((indices % FILE_STRIDE if self._has_lines else indices) == row)
            return [start + int(at) for at in found if self._is_in(int(indices[at]), file)]

        def has_row(first: int, count: int) -> bool:
            self._check_passes(count)
            while count:
                pass_index, offset = divmod(first, stride)
                length = min(count, stride - offset, width - offset % width)
                for at in offsets_in(pass_index, offset // width):
                    if offset <= at < offset + length:
                        return True
                first, count = first + length, count - length
            return False

        return has_row

    def _check_passes(self, count: int) -> None:
        if count > _MOST_PASSES * self._stride:
            raise _too_many(self._folder, count)

    @cached_property
    def _order(self) -> SourceOrder:
        """Not asked for by a source without rows, whose one place lies beyond them."""
        _check_places(self._described)
        return SourceOrder.described_by(self._described)

    @cached_property
    def _files(self) -> list[str]:
        return file_names.load(self._folder, self._described["names"])

    def _row(self, index: int) -> SourceRow:
        file, unit = None, self._described["unit"]
        if self._has_lines:
            number, index = divmod(index, FILE_STRIDE)
            file = self._files[number]
        elif self._described["names"] is not None:
            file = self._files[index]
        return SourceRow(index, self.number, file, unit)

    def _is_in(self, index: int, file: str | None) -> bool:
        return file is None or _ends_like(self._row(index).file, file)


class RowTracer:
    def __init__(self, history: History) -> None:
        self._history = history
        self._descriptions = cache(self._read_descriptions)
        self._sources = cache(self._open_sources)

    def rows_of_step(self, number: int) -> list[SourceRow]:
        step = self._history.until(number).last_step()
        if step is None or step.number != number:
            reason = f"only reached step {step.number}" if step else "no finished step up to there"
            raise ValueError(
                f"There are no rows of step {number}: {self._history.folder} has {reason}."
            )
        return self.rows_of(step)

    def rows_of(self, step: Step) -> list[SourceRow]:
        with interpreting(self._history.folder):
            sources = self._sources(self._place(step)) if step.batches else []
            if (count := sum(batch.count for batch in step.batches)) > _MOST_ROWS:
                raise _too_many(self._history.folder, count)
            return [
                row
                for batch in step.batches
                for number, positions in groupby(_positions(batch), lambda p: p // SOURCE_STRIDE)
                for row in sources[number].rows([each % SOURCE_STRIDE for each in positions])
            ]

    def steps_with(
        self, row: int, source: int | None, file: str | None, within: History | None = None
    ) -> list[int]:
        @cache
        def finders(place: tuple[int, int]) -> dict[int, Any]:
            sources = self._sources(place)
            source_counts.add(len(sources))
            return {s.number: s.finder(row, file) for s in sources if source in (None, s.number)}

        source_counts: set[int] = set()
        with interpreting(self._history.folder):
            with_data = (step for step in (within or self._history).steps() if step.batches)
            steps = [s.number for s in with_data if self._has(s, finders(self._place(s)))]
        if source is not None and source_counts and source >= min(source_counts):
            raise ValueError(f"There is no source {source}: the data has {min(source_counts)}.")
        return steps

    def _has(self, step: Step, finders: dict[int, Any]) -> bool:
        for first, count in (run for batch in step.batches for run in _runs(batch)):
            if count > _MOST_ROWS:
                raise _too_many(self._history.folder, count)
            number, position = divmod(first, SOURCE_STRIDE)
            if number in finders and finders[number](position, count):
                return True
        return False

    def described(self, step: Step) -> list[dict[str, Any]]:
        segment, index = self._place(step)
        return self._descriptions(segment)[1][index]

    def _place(self, step: Step) -> tuple[int, int]:
        """Find the latest description before the step. A loop of one's own may change its data."""
        return step.segment, max(0, bisect(self._descriptions(step.segment)[0], step.seq) - 1)

    def _read_descriptions(self, segment: int) -> tuple[list[int], list[list[dict[str, Any]]]]:
        [part] = [each for each in self._history.segments if each.number == segment]
        if lines := list(part.skim(events.SourcesDescribed.kind)):
            return [line.seq for line in lines], [line.data["sources"] for line in lines]
        raise JournalError(f"{part.path} does not describe its sources, so its rows are not known.")

    def _open_sources(self, place: tuple[int, int]) -> list[_Source]:
        described = self._descriptions(place[0])[1][place[1]]
        return [_Source(self._history.folder, *each) for each in enumerate(described)]


def rolled_back_steps_with(
    journal: JournalReader, row: int, source: int | None, file: str | None
) -> list[int]:
    """Return the steps that saw a row and that a rollback took out of the history."""
    steps = set()
    with interpreting(journal.folder):
        # A rejected step never ended, so only this event has its rows.
        for line in journal.history().skim(events.RolledBack.kind):
            seen = zip(line.data["rows"], line.data["sources"], line.data["files"], strict=True)
            if any(
                index == row and source in (None, number) and (not file or _ends_like(path, file))
                for index, number, path in seen
            ):
                steps.add(line.data["step"])
    with suppress(JournalError):  # damage to what was abandoned is no reason to give no answer
        for segment in journal.segments():
            _, tail = segment.split(segment.end)
            endings = tail.skim(events.AttemptEnded.kind)
            if any(line.data.get("interruption") == "rollback" for line in endings):
                tracer = RowTracer(History(journal.folder, [segment]))
                steps.update(tracer.steps_with(row, source, file, History(journal.folder, [tail])))
    return sorted(steps)


def _ends_like(path: str | None, end: str) -> bool:
    return f"/{path}".endswith(f"/{end}")


def _check_places(described: dict[str, Any]) -> None:
    """A permutation that is asked for a place beyond its size may search for ever."""
    shards, shard = described["shard"]
    last = (described["stride"] - 1) * shards + shard
    whole = 0, described["size"], described["seed"]
    parts = [(start, total, seed) for total, start, _, seed in reversed(described["subsets"])]
    for start, size, seed in [whole, *parts]:
        last += start
        if seed is not None and size:
            if last >= size:
                raise ValueError("a source has more places than rows")
            last = size - 1


def _too_many(folder: Path, count: int) -> JournalError:
    return JournalError(
        f"A step in the journal of {folder} has {count} rows, which are too many to trace. "
        "Unless its batches were that large, restore the journal from a copy."
    )


def _positions(batch: Batch) -> Sequence[int]:
    first, listed = batch.first, batch.positions
    return range(first, first + batch.count) if listed is None else listed


def _runs(batch: Batch) -> Iterable[tuple[int, int]]:
    listed = batch.positions
    return [(batch.first, batch.count)] if listed is None else ((each, 1) for each in listed)
