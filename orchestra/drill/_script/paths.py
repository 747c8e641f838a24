"""Gives each folder that Orchestra writes a twin in the scratch folder."""

import os
from pathlib import Path

from orchestra.journal import JOURNAL_NAME

_FIRST_SEGMENT = "000001.jsonl"


class ScratchPaths:
    """The twin of `/a/b` is `<scratch>/files/a/b`. Claims last for all launches of a run."""

    def __init__(self, scratch: Path) -> None:
        self._scratch = os.path.join(scratch, "")
        self._root = os.path.join(scratch, "files")
        self._claims_file = scratch / "claims"
        self._claimed: dict[str, str] = {}
        if self._claims_file.exists():
            for path in self._claims_file.read_bytes().split(b"\0")[:-1]:
                self._note(os.fsdecode(path))

    def claim(self, path: str) -> str:
        """Return the twin of what Orchestra is to write. The script's own files follow it there."""
        absolute = os.path.abspath(os.path.expanduser(path))
        if absolute.startswith(self._scratch):
            return path
        if twin := self._within_claim(absolute):
            return twin
        # The working directory holds more than results: the script's data, for one.
        if not Path.cwd().is_relative_to(os.path.realpath(absolute)):
            with self._claims_file.open("ab") as file:
                file.write(os.fsencode(absolute) + b"\0")
            self._note(absolute)
        if Path(absolute).is_dir():  # from now on the script sees it empty
            os.makedirs(self._twin(absolute), exist_ok=True)
        return self._twin(absolute)

    def for_writing(self, path: str) -> str:
        # A script may prepare its output_dir before it has told Orchestra which one that is.
        if not self._within_claim(path) and (run := self._real_run_around(path)):
            self.claim(run)
        if twin := self._within_claim(path):
            os.makedirs(os.path.dirname(twin), exist_ok=True)
        return twin or path

    def for_removing(self, path: str) -> str:
        """As `for_writing`, for a folder that goes with all that it holds."""
        if not self._within_claim(path) and any(_is_run(each) for each, _, _ in os.walk(path)):
            return self.claim(path)
        return self.for_writing(path)

    def for_reading(self, path: str) -> str:
        """What the drill has not written may be an input, and is read where it is."""
        twin = self._within_claim(path)
        return twin if twin and os.path.lexists(twin) else path

    def if_written(self, path: str) -> str:
        """As `for_reading`, for a run or a model, which may lie in the working directory."""
        twin = self._within_claim(path) or self._twin(path)
        return twin if os.path.lexists(twin) else path

    def original(self, twin: str) -> str:
        return twin.removeprefix(self._root)

    def _real_run_around(self, path: str) -> str | None:
        if (absolute := os.path.abspath(path)).startswith(self._scratch):
            return None
        return next(filter(_is_run, [absolute, *map(str, Path(absolute).parents)]), None)

    def _note(self, absolute: str) -> None:
        for spelling in (absolute, os.path.realpath(absolute)):
            self._claimed[spelling] = self._twin(absolute)

    def _twin(self, path: str) -> str:
        return self._root + os.path.realpath(path).rstrip(os.sep)

    def _within_claim(self, path: str) -> str | None:
        if not self._claimed or (absolute := os.path.abspath(path)).startswith(self._scratch):
            return None
        folder = absolute
        while folder not in self._claimed:
            if folder == (folder := os.path.dirname(folder)):
                return None
        return self._claimed[folder] + absolute.removeprefix(folder)


def _is_run(folder: str) -> bool:
    return os.path.isfile(os.path.join(folder, JOURNAL_NAME, _FIRST_SEGMENT))
