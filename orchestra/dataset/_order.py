"""Maps source positions to source rows.

A position counts what a source has put out over all its passes: with *stride* rows in a pass,
the row at offset i of pass p has position `p * stride + i`.
"""

from collections.abc import Sequence

from orchestra.core._keys import derive_int
from orchestra.dataset._permutation import Indices, Permutation

STREAM_STRIDE = 1 << 40
"""The stride of a source whose length is not known in advance."""


class SourceOrder:
    """The order of a source of *size* rows. Without a *seed*, that is the order they are in."""

    def __init__(self, size: int, stride: int, seed: int | None) -> None:
        self.stride = stride
        self._size = size
        self._seed = seed
        self._permutations: dict[int, Permutation] = {}

    def indices(self, pass_index: int, start: int, stop: int) -> Indices | range:
        """Return the rows at these offsets of a pass."""
        if self._seed is None:
            return range(start, stop)
        return self._permutation(pass_index).slice(start, stop)

    def locate(self, positions: Sequence[int]) -> list[tuple[int, int]]:
        """Return the pass and the row of each position."""
        if isinstance(positions, range) and positions:
            pass_index, start = divmod(positions.start, self.stride)
            if start + len(positions) <= self.stride:
                rows = self.indices(pass_index, start, start + len(positions))
                return [(pass_index, row) for row in as_ints(rows)]
        places = [divmod(position, self.stride) for position in positions]
        if self._seed is None:
            return places
        rows_by_pass = {
            each: iter(self._permutation(each).at([i for p, i in places if p == each]).tolist())
            for each in {pass_index for pass_index, _ in places}
        }
        return [(pass_index, next(rows_by_pass[pass_index])) for pass_index, _ in places]

    def _permutation(self, pass_index: int) -> Permutation:
        if pass_index not in self._permutations:
            assert self._seed is not None
            if len(self._permutations) > 1:
                del self._permutations[min(self._permutations)]
            key = derive_int(self._seed, "order", pass_index)
            self._permutations[pass_index] = Permutation(self._size, key)
        return self._permutations[pass_index]


def as_ints(indices: Indices | range) -> Sequence[int]:
    return indices if isinstance(indices, range) else indices.tolist()
