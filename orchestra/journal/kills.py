"""How long a run has lasted, and how often it was killed. Only the ends of segments are read."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from orchestra import events
from orchestra.errors import JournalError
from orchestra.journal._segment_reader import Segment
from orchestra.journal._segments import segment_numbers


class Past(NamedTuple):
    seconds: float
    """Those of all the attempts, without the time between them."""
    kills: int
    save_cost: float | None
    """The latest that was measured."""


def read(run_folder: Path) -> Past:
    """A damaged segment is left out, and so is what a fork has from its parent."""
    seconds, kills, cost = 0.0, 0, None
    for number in reversed(segment_numbers(run_folder)):
        with suppress(JournalError):
            segment = Segment(run_folder, number)
            if (last := next(segment.backward(), None)) is None:
                continue
            if last.kind == events.Forked.kind:
                break
            first, _ = next(segment.read())
            seconds += max(0.0, last.time - first.time)
            if isinstance(end := last.events()[-1], events.AttemptEnded):
                # An error before the first step has lost nothing, and is mostly one in the script.
                kills += end.error is not None and segment.last_step() is not None
            else:
                kills += 1
            if cost is None and (chosen := segment.last_of(events.SaveIntervalChosen.kind)):
                cost = max(0.0, chosen.data["save_cost"])
    return Past(seconds, kills, cost)
