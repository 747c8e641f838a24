"""Positions: how every row knows which source rows it was made of.

A source's position counts what it has put out over all its passes: with *stride* rows in a pass,
the row at offset i of pass p has `p * stride + i`. Higher bits number the source, and above those
a tag tells apart rows that have the same origin. A row that was made of several has a sequence of
their positions.
"""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

import attrs

from orchestra.events import RowSkipped

Position = Any

SOURCE_STRIDE = 1 << 100
TAG_STRIDE = 1 << 120
_TAGS_OF_ONE_STAGE = 1 << 40


class Noted(list[Position]):
    """A position that carries news of the rows skipped just before it, until it is delivered."""

    def __init__(self, position: Position, skips: list[RowSkipped]) -> None:
        super().__init__([position])
        self.skips = skips


def source_positions(position: Position) -> Sequence[int]:
    """Return the positions of all the source rows that went into one row."""
    if isinstance(position, range):
        return position
    if isinstance(position, int):
        return range(position, position + 1)
    if set(map(type, position)) == {int}:
        return list(position)
    return [each for part in position for each in source_positions(part)]


def first_position(position: Position) -> int:
    while not isinstance(position, int):
        position = position[0]
    return position


def skips_in(position: Position) -> Iterator[RowSkipped]:
    if not isinstance(position, int | range):
        for part in position:
            yield from skips_in(part)
        if isinstance(position, Noted):
            yield from position.skips


def tagged(position: Position, tag: int) -> Position:
    """Return the position for another use of the same source rows, without its notes."""
    if not isinstance(position, int):
        return [tagged(part, tag) for part in position]
    earlier, untagged = divmod(position, TAG_STRIDE)
    return (earlier * _TAGS_OF_ONE_STAGE + tag) * TAG_STRIDE + untagged


def plain_position(position: Position) -> Any:
    """Return the position as JSON data, with its notes."""
    if isinstance(position, Noted):
        skips = [attrs.asdict(skip) for skip in position.skips]  # type: ignore[arg-type]
        return {"position": plain_position(position[0]), "skips": skips}
    return position if isinstance(position, int) else list(map(plain_position, position))


def position_from(plain: Any) -> Position:
    if isinstance(plain, dict):
        return Noted(position_from(plain["position"]), [RowSkipped(**s) for s in plain["skips"]])
    return plain if isinstance(plain, int) else list(map(position_from, plain))


def joined_positions(parts: list[Sequence[Position]]) -> Sequence[Position]:
    ranges = [part for part in parts if isinstance(part, range) and part.step == 1]
    if len(ranges) == len(parts) and [r.stop for r in ranges[:-1]] == [r.start for r in ranges[1:]]:
        return range(ranges[0].start, ranges[-1].stop)
    return list(chain.from_iterable(parts))
