"""Which rows a stage has skipped for an error, so that they are skipped when it is replayed."""

from collections.abc import Iterator, Sequence
from typing import Any

Skipped = tuple[str, dict[str, Any]]
"""The error, and what had been drawn in the row's block by then."""


class SkipLog:
    def __init__(self, number: int) -> None:
        self.number = number
        self.rows: dict[tuple[int, int], Skipped] = {}
        """By pass and offset."""
        self.is_whole = True
        """False after a restore of a state that has no logs."""
        self.is_cached = False
        """Whether a cache comes later, which reads the rows again whenever it needs them."""
        self.reached = (0, 0)
        """Before a cache: the pass and the offset up to which rows have been read."""

    def among(self, pass_index: int, offset: int, count: int) -> dict[int, Skipped]:
        """Return the skips of *count* rows from *offset*, by their index among those."""
        places = ((index, (pass_index, offset + index)) for index in range(count))
        return {i: self.rows[at] for i, at in places if at in self.rows} if self.rows else {}

    def state(self) -> dict[str, Any]:
        rows = [[*place, *skipped] for place, skipped in list(self.rows.items())]
        return {"rows": rows, "reached": list(self.reached)}

    def restore(self, state: dict[str, Any]) -> None:
        self.rows = {(at, offset): (error, draws) for at, offset, error, draws in state["rows"]}
        self.reached = tuple(state["reached"])


def forget_passed(logs: Sequence[SkipLog], stages: dict[str, Any] | None) -> None:
    """Drop the skips before the places from which the state of the *stages* would replay."""
    starts = {number: (at, offset) for number, at, offset in _marks(stages)}
    for log in logs:
        if not log.is_cached and (stages is None or log.number in starts):
            for place in list(log.rows):
                if stages is None or place < starts[log.number]:
                    del log.rows[place]


def _marks(state: dict[str, Any] | None) -> Iterator[tuple[int, int, int]]:
    if state:
        if "log" in state:
            yield (*state["log"], state["offset"])
        for each in state.get("inputs") or [state.get("input")]:
            yield from _marks(each)
