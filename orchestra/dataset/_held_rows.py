"""The rows that a stage holds back, as a saved state has them."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from orchestra.codec.packing import Packer, Unpacker
from orchestra.dataset._nested import objects
from orchestra.dataset._positions import plain_position, position_from
from orchestra.dataset._rows import Rows, values

Entry = tuple[Any, ...]
"""A held row: its offset in the input's pass, its position, and then its values."""


def entries_of(rows: Rows, offsets: Iterable[int]) -> list[Entry]:
    return list(zip(offsets, rows.positions, *map(values, rows.columns), strict=True))


def packed_rows(entries: Sequence[Entry]) -> list[Any]:
    rows = [[offset, plain_position(position), *row] for offset, position, *row in entries]
    packed: list[Any] = _RowPacker().pack(rows, "held rows")
    return packed


def unpacked_row(packed: Any) -> Entry:
    offset, position, *row = _RowUnpacker({}).unpack(packed)
    return offset, position_from(position), *row


class _RowPacker(Packer):
    """Also takes arrays of nested values and of loose texts, by their items."""

    def array(self, array: Any, where: str) -> Any:
        if not (isinstance(array, np.ndarray) and array.dtype.kind in "OT"):
            return super().array(array, where)
        return {"$items": [array.dtype.kind, list(array.shape), self.pack(list(array.flat), where)]}


class _RowUnpacker(Unpacker):
    def unpack(self, packed: Any) -> Any:
        match packed:
            case {"$items": [kind, shape, items]}:
                return objects(self.unpack(items)).astype(kind, copy=False).reshape(shape)
        return super().unpack(packed)
