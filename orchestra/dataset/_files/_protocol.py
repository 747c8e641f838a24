"""What the engine needs from a file format."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

import attrs

from orchestra.dataset._rows import Column


@attrs.frozen
class Block:
    """Consecutive rows of one file: a few megabytes at most, unless a single row is larger."""

    start: Any
    """JSON data from which `Reader.blocks` gives this block again, and those after it."""
    names: tuple[str, ...]
    columns: list[Column]
    """For each name, an array over the rows or a list of arrays. The engine copies what it uses."""
    lines: Sequence[int]
    """For each row, the line on which it begins, from 1. They rise."""
    bad: Sequence[tuple[int, str]] = ()
    """The rows that could not be read, and are left out: each one's line and what is wrong."""


class Reader(Protocol):
    """One that knows its files' length without reading their rows also has `count_rows()`."""

    unit: str
    """What `Block.lines` counts, for messages: "line" or "row"."""

    def settings(self) -> dict[str, Any]:
        """Return, as plain data, the options that decide the rows. A resume compares them."""

    def blocks(self, path: Path, start: Any = None) -> Iterator[Block]:
        """Read a file, from its beginning or from a block's `start`.

        Every block of every file has the same names. What makes the whole file unreadable is a
        `PipelineError` with the file, the cause and the remedy.
        """
