"""Reading a text file in chunks of whole lines, each of which can be found again."""

import contextlib
import io
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from orchestra.dataset._files import _encodings
from orchestra.dataset._files._paths import open_bytes
from orchestra.errors import PipelineError

CHUNK = 2**19
MAX_LINE = 2**26
"""Both count characters."""

Bad = list[tuple[int, str]]
"""Rows that cannot be read: each one's line, and what is wrong."""


class Lines:
    """Gives text in which every line, the last too, ends in a line feed."""

    def __init__(self, path: Path, stream: io.TextIOWrapper, *, is_guess: bool) -> None:
        self.path = path
        self.number = 1
        """The number of the next line."""
        self._stream = stream
        self._is_guess = is_guess

    def tell(self) -> list[Any]:
        # The byte offset, with the decoder's state in higher bits than JSON's numbers keep.
        return [str(self._stream.tell()), self.number]

    def seek(self, start: Sequence[Any]) -> None:
        self._stream.seek(int(start[0]))
        self.number = start[1]

    def chunks(self) -> Iterator[tuple[list[Any], int, str]]:
        """Yield each chunk's start, the number of its first line, and its text."""
        while True:
            start, first = self.tell(), self.number
            if not (text := self.read(CHUNK)):
                return
            yield start, first, text

    def read(self, size: int = 0) -> str:
        """Return *size* characters and the rest of the line, or "" at the end of the file."""
        head = self._stream.read(size)
        room = MAX_LINE - (len(head) - head.rfind("\n") - 1)
        text = head + (rest := self._stream.readline(room + 1))
        if len(rest.removesuffix("\n")) > room:
            line = self.number + head.count("\n")
            raise PipelineError(
                f"{self.path}, line {line} is longer than the limit of {MAX_LINE:,} characters. "
                "Check that the file is text with a row on each line, or split that row."
            )
        # Files that were joined with `cat` have a byte-order mark at each seam.
        text = text.removeprefix("\ufeff").replace("\n\ufeff", "\n")
        if not text.endswith("\n"):
            text = text.removesuffix("\x1a")  # DOS's end-of-file mark
            text += "\n" if text and not text.endswith("\n") else ""
        self.number += text.count("\n")
        if self._is_guess and not _encodings.is_intact(text):
            return _encodings.as_windows_1252(text) or text
        return text


@contextlib.contextmanager
def open_lines(path: Path, encoding: str | None, start: Any = None) -> Iterator[Lines]:
    """Open a text file at its beginning, or at what `Lines.tell` returned."""
    with open_bytes(path) as binary:
        codec = _encodings.detect(path, binary.read(4096), encoding)
        binary.seek(0)
        try:
            with io.TextIOWrapper(binary, codec, errors="surrogateescape") as stream:
                lines = Lines(
                    path, stream, is_guess=not encoding and codec == _encodings.UNDECLARED
                )
                if start is not None:
                    lines.seek(start)
                yield lines
        except UnicodeError as error:
            raise PipelineError(
                f"{path} is not valid {codec}: {error}. It is damaged, or needs another encoding=."
            ) from error


def numbered(text: str, first: int) -> tuple[Sequence[int], list[str], Bad]:
    """Split a chunk into the numbers and text of its readable lines, and the other lines."""
    lines = text.split("\n")[:-1]
    numbers = range(first, first + len(lines))
    if _encodings.is_intact(text):
        return numbers, lines, []
    problems = {n: why for n in numbers if (why := _encodings.problem(lines[n - first]))}
    kept = [number for number in numbers if number not in problems]
    return kept, [lines[number - first] for number in kept], list(problems.items())
