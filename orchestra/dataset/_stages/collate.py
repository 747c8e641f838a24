"""Batches that a collator assembles, from rows of any type."""

from collections.abc import Callable
from typing import Any

import attrs

from orchestra.core import _keys
from orchestra.dataset._columns import takes_rng
from orchestra.dataset._context import Context
from orchestra.dataset._plan import Cursor
from orchestra.dataset._rows import Rows, values
from orchestra.dataset._stages.batch import Batch, BatchCursor

COLLATED_NAMES = ("batch", "size")


@attrs.frozen(eq=False, slots=False, kw_only=True)
class Collate(Batch):
    """Gives rows of two columns: what the collator returned, and how many rows went into it."""

    collator: Callable[..., Any]
    opaque: bool
    """Whether the input's rows are whole objects. Otherwise the collator gets them as dicts."""
    is_user_code: bool

    def open(self, context: Context) -> Cursor:
        return _CollateCursor(self, context)


class _CollateCursor(BatchCursor):
    def __init__(self, node: Collate, context: Context) -> None:
        super().__init__(node, context)
        self._collator = node.collator
        self._opaque = node.opaque
        self._wants_rng = takes_rng(node.collator)
        self._draws = context.draws("collator", batched=True) if node.is_user_code else None

    def _assemble(self, rows: Rows) -> Rows:
        if self._opaque:
            items = rows.columns[0]
        else:
            by_row = zip(*map(values, rows.columns), strict=True)
            items = [dict(zip(rows.names, row, strict=True)) for row in by_row]
        keywords = {}
        if self._wants_rng:
            [origin] = self._context.origins([rows.positions])
            keywords["rng"] = _keys.generator(self._context.seed, "rng", "collator", *origin)
        if self._draws:
            self._draws.seed_call(self._pass, self._number)
        try:
            batch = self._collator(items, **keywords)
        except Exception as error:
            raise self._context.failure("The collator", rows.positions, error) from error
        return Rows(COLLATED_NAMES, [[batch], [len(rows)]], [rows.positions])
