"""Maps a source's positions to its rows."""

from collections.abc import Callable, Sequence
from itertools import repeat
from typing import Any

import attrs
import numpy as np

from orchestra.dataset._permutation import Indices, Permutation
from orchestra.rng.rng_keys import derive_int

STREAM_STRIDE = 1 << 40
"""The stride of a source whose length is not known in advance."""
FILE_STRIDE = 1 << 36
"""A row of files is its file's number times this, plus its line."""


@attrs.frozen
class Subset:
    """A part of a split: the places *start* to *stop* among *total* rows.

    With a *seed*, those are places in a shuffled order that is the same in every epoch and run.
    """

    total: int
    start: int
    stop: int
    seed: int | None


@attrs.frozen
class FileNames:
    """A source's rows are the files that `listed()` names; or with a *unit*, lines of those."""

    listed: Callable[[], list[str]]
    unit: str | None = None


class SourceOrder:
    """The order of a source's *size* rows. Without a *seed*, that is the order they are in.

    The rows are those of the last of *subsets*, each of which is a part of the one before. A
    *shard* `(count, index)` keeps one in *count* of the ordered rows.
    """

    def __init__(
        self,
        size: int,
        stride: int,
        seed: int | None,
        *,
        subsets: Sequence[Subset] = (),
        shard: tuple[int, int] = (1, 0),
        name_row: Callable[[int], str] = "row {}".format,
        files: FileNames | None = None,
    ) -> None:
        self.stride = stride
        self.name_row = name_row
        self.files = files
        self._given_subsets = subsets
        self._size = size
        self._seed = seed
        self._step, self._first = shard
        self._permutations: dict[int, Permutation] = {}
        self._subsets = [(each.start, _membership(each)) for each in reversed(subsets)]

    def describe(self) -> dict[str, Any]:
        """Return, as plain data, all that maps a position to its row."""
        return {
            "size": self._size,
            "stride": self.stride,
            "seed": self._seed,
            "subsets": [list(attrs.astuple(each)) for each in self._given_subsets],
            "shard": [self._step, self._first],
        }

    @classmethod
    def described_by(cls, plain: dict[str, Any]) -> "SourceOrder":
        subsets = [Subset(*each) for each in plain["subsets"]]
        count, index = plain["shard"]
        return cls(
            plain["size"], plain["stride"], plain["seed"], subsets=subsets, shard=(count, index)
        )

    def indices(self, pass_index: int, start: int, stop: int) -> Indices | range:
        """Return the rows at these offsets of a pass."""
        if self._step > 1:
            start, stop = (
                start * self._step + self._first,
                (stop - 1) * self._step + self._first + 1,
            )
        if self._seed is None:
            places: Indices | range = range(start, stop, self._step)
        else:
            places = self._permutation(pass_index).slice(start, stop)
            places = places[:: self._step] if self._step > 1 else places
        return self._in_source(places) if self._subsets else places

    def locate(self, positions: Sequence[int]) -> list[tuple[int, int]]:
        """Return the pass and the row of each position."""
        if isinstance(positions, range) and positions and positions.step == 1:
            pass_index, start = divmod(positions.start, self.stride)
            if start + len(positions) <= self.stride:
                rows = self.indices(pass_index, start, start + len(positions))
                return list(zip(repeat(pass_index), as_ints(rows)))
        places = [divmod(position, self.stride) for position in positions]
        rows_by_pass = {
            each: iter(self._rows_at(each, [offset for p, offset in places if p == each]))
            for each in {pass_index for pass_index, _ in places}
        }
        return [(pass_index, next(rows_by_pass[pass_index])) for pass_index, _ in places]

    def _rows_at(self, pass_index: int, offsets: list[int]) -> Sequence[int]:
        places = np.array(offsets, np.int64) * self._step + self._first
        if self._seed is not None:
            places = self._permutation(pass_index).at(places)
        return as_ints(self._in_source(places))

    def _in_source(self, places: Indices | range) -> Indices:
        rows = np.asarray(places, np.int64)
        for start, membership in self._subsets:
            rows = rows + start if membership is None else membership.at(rows + start)
        return rows

    def _permutation(self, pass_index: int) -> Permutation:
        # One lookup, since a prefetching thread may evict an entry at any time.
        permutation = self._permutations.get(pass_index)
        if permutation is None:
            assert self._seed is not None
            permutation = Permutation(self._size, derive_int(self._seed, "order", pass_index))
            latest = list(self._permutations.items())[-1:]
            self._permutations = dict([*latest, (pass_index, permutation)])
        return permutation


def _membership(subset: Subset) -> Permutation | None:
    if subset.seed is None:
        return None
    return Permutation(subset.total, derive_int(subset.seed, "split"))


def as_ints(indices: Indices | range) -> Sequence[int]:
    return indices if isinstance(indices, range) else indices.tolist()
