"""Text files: a row for each line."""

from collections.abc import Iterator
from itertools import compress
from pathlib import Path
from typing import Any

import attrs

from orchestra.dataset._files._arrays import text_column
from orchestra.dataset._files._lines import numbered, open_lines
from orchestra.dataset._files._protocol import Block


@attrs.define(eq=False, kw_only=True)
class TextReader:
    unit: str = attrs.field(default="line", init=False)
    encoding: str | None
    skip_blank_lines: bool

    def settings(self) -> dict[str, Any]:
        return {
            "format": "text",
            "encoding": self.encoding,
            "skip_blank_lines": self.skip_blank_lines,
        }

    def blocks(self, path: Path, start: Any = None) -> Iterator[Block]:
        with open_lines(path, self.encoding, start) as lines:
            for place, first, text in lines.chunks():
                numbers, texts, bad = numbered(text, first)
                if self.skip_blank_lines:
                    filled = list(map(str.strip, texts))
                    numbers, texts = list(compress(numbers, filled)), list(compress(texts, filled))
                yield Block(place, ("text",), [text_column(texts)], numbers, bad)
