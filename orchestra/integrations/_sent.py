"""What a service holds of a run. It cannot take a point back, so none may be sent twice."""

import itertools

from orchestra.events.internal import comparable
from orchestra.integrations._points import Row, Value, same
from orchestra.support import logger


class SentPoints:
    def __init__(self, service: str) -> None:
        self._service = service
        self._values: dict[tuple[str, int], Value] = {}
        self._has_told = False

    def note(self, tag: str, step: int, value: Value) -> None:
        self._values[tag, step] = value

    def take_new(self, step: int, row: Row) -> Row:
        """Return the part of *row* to send, and note it as sent.

        Another value for a tag and step goes under `revised-1/<tag>`, a third under `revised-2/`.
        """
        new: Row = {}
        for tag, value in row.items():
            if name := self._free_name(tag, step, value):
                new[name] = self._values[name, step] = value
                if name != tag:
                    self._tell(tag, step, name)
        return new

    def _free_name(self, tag: str, step: int, value: Value) -> str | None:
        name, revisions = tag, itertools.count(1)
        while (name, step) in self._values:
            if same(self._values[name, step], value) or _is_timing(tag):
                return None
            name = f"revised-{next(revisions)}/{tag}"
        return name

    def _tell(self, tag: str, step: int, name: str) -> None:
        if not self._has_told:
            self._has_told = True
            logger.warning(
                f"{self._service} has another value of {tag} at step {step}, and cannot take it "
                f"back. The new value goes under {name}, and so will others like it."
            )


def _is_timing(tag: str) -> bool:
    """Tell a value that differs in every attempt, and that comparing histories ignores too."""
    key = tag.replace("/", "_")
    return bool(comparable({key: 0}) == comparable({key: 1}))
