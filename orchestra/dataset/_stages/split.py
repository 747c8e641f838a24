"""`split`: parts of a dataset that share no row, in any epoch or run."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from itertools import accumulate
from typing import Any

import attrs

from orchestra.dataset._context import Context
from orchestra.dataset._order import Subset
from orchestra.dataset._plan import Cursor, Node, Operation
from orchestra.dataset._stages.cache import Cache
from orchestra.dataset._stages.combine import Concat
from orchestra.dataset._stages.indexed import IndexedSource
from orchestra.dataset._stages.map import Filter, Map
from orchestra.dataset._stages.prefetch import Prefetch
from orchestra.dataset._stages.select import Project, Rename, SliceCursor
from orchestra.dataset._stages.shuffle import Shuffle


@attrs.frozen
class Split:
    """*sizes* are all counts or all fractions. *count_rows* reads a plan to learn its size."""

    sizes: Sequence[float]
    randomize: bool | None
    seed: int
    count_rows: Callable[[Node], int]

    @property
    def is_by_count(self) -> bool:
        return all(isinstance(size, int) for size in self.sizes)

    def parts(self, node: Node) -> list[Node]:
        """Split as near to the source as possible, below whatever changes the order."""
        if isinstance(node, IndexedSource) and node.shard == (1, 0):
            return self._subsets(node)
        keeps_rows = isinstance(node, Shuffle | Project | Rename | Prefetch | Map)
        if isinstance(node, Operation) and (keeps_rows or self._may_pass(node, Filter)):
            return [attrs.evolve(node, input=part) for part in self.parts(node.input)]
        if isinstance(node, Cache):
            return [Cache(part) for part in self.parts(node.input)]
        if isinstance(node, Concat) and self._may_pass(node, Concat):
            return [Concat(each) for each in zip(*map(self.parts, node.parts), strict=True)]
        if node.is_shuffled() or node.is_endless() or self.randomize:
            raise ValueError(
                f"Cannot split {'at random ' * bool(self.randomize)}after '{node.op}' here: the "
                "parts would not hold the same rows in every epoch. Split nearer to the source, "
                "or give that shuffle=False and shuffle the parts."
            )
        total = cache(lambda: node.size() or self.count_rows(node))
        if node.size() is not None:
            self.bounds(total())
        return [_Part(node, self, index, total) for index in range(len(self.sizes))]

    def bounds(self, total: int) -> list[tuple[int, int]]:
        if self.is_by_count and sum(self.sizes) != total:
            raise ValueError(
                f"The sizes {list(self.sizes)} add up to {sum(self.sizes)}, but there are {total} "
                "rows. Make them add up, or give fractions."
            )
        scale = 1 if self.is_by_count else total
        ends = [math.floor(end * scale + 0.5) for end in accumulate(self.sizes)]
        bounds = list(zip([0, *ends[:-1]], [*ends[:-1], total], strict=True))
        if any(start >= stop for start, stop in bounds):
            raise ValueError(f"Splitting {total} rows by {list(self.sizes)} leaves a part empty.")
        return bounds

    def _may_pass(self, node: Node, kind: type) -> bool:
        """Below these, fractions come out only roughly, so it is a last resort."""
        has_to = node.is_shuffled() or bool(self.randomize)
        return isinstance(node, kind) and has_to and not self.is_by_count

    def _subsets(self, source: IndexedSource) -> list[Node]:
        randomize = source.shuffle if self.randomize is None else self.randomize
        total, seed = source.members(), self.seed if randomize else None
        return [
            attrs.evolve(source, subsets=(*source.subsets, Subset(total, *each, seed)), limit=None)
            for each in self.bounds(source.rows_read())
        ]


@attrs.frozen(eq=False, slots=False)
class _Part(Operation):
    """Consecutive rows of an input that has the same order in every pass."""

    op = "split"
    split: Split
    index: int
    total: Callable[[], int]

    def size(self) -> int | None:
        return None if self.input.size() is None else len(self._kept())

    def settings(self) -> dict[str, Any]:
        return {"sizes": list(self.split.sizes), "part": self.index}

    def open(self, context: Context) -> Cursor:
        return SliceCursor(self.input.open(context), context, self._kept())

    def _kept(self) -> range:
        return range(*self.split.bounds(self.total())[self.index])
