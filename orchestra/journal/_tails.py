"""The steps that earlier attempts took after a checkpoint, which a resume takes again."""

import heapq
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain, groupby, islice
from operator import attrgetter
from pathlib import Path
from typing import Any

from orchestra import events
from orchestra.errors import JournalError
from orchestra.journal._history import History, Step
from orchestra.journal._segment_reader import Segment
from orchestra.journal._segments import segment_numbers
from orchestra.journal._writer import Opening


class Tails:
    """Where several attempts took a step, the earliest counts. Damage only makes a tail shorter."""

    def __init__(
        self,
        run_folder: Path,
        opening: Opening,
        step: int,
        inherited: list[int],
        is_alike: Callable[[dict[str, Any]], bool],
    ) -> None:
        """*inherited* are the segments that the checkpoint's own attempt had yet to pass.

        *is_alike* tells by an attempt's arguments whether its steps should equal this one's.
        """
        self._folder, self._step = run_folder, step
        self._ends: dict[int, int] = {}
        own = opening.follows[-1].segment if opening.follows else 0
        astray: set[int] = set()
        for number in segment_numbers(run_folder) if opening.snapshot is None else ():
            if number < own and number not in inherited:
                continue
            with suppress(JournalError):
                segment = Segment(run_folder, number)
                if number >= own and not _goes_on_from(segment, opening, astray, is_alike):
                    astray.add(number)
                elif (line := segment.last_step()) and (line.ended_step or 0) > step:
                    self._ends[number] = line.ended_step or 0
        self.last_step = max(self._ends.values(), default=step)

    def beyond(self, step: int) -> list[int]:
        """Return the segments that have later steps."""
        return [number for number, last in self._ends.items() if last > step]

    def steps(self) -> Iterator[Step]:
        number = attrgetter("number")
        merged = heapq.merge(*map(self._steps_of, self._ends), key=number)
        return (next(alike) for _, alike in groupby(merged, number))

    def _steps_of(self, number: int) -> Iterator[Step]:
        with suppress(JournalError):
            # From one step earlier, since a step's batches may be in a line of their own.
            segment = Segment(self._folder, number)
            before, _ = segment.split_after(self._step - 1)
            tail = segment.split_after(self._step - 1)[1] if before.last_step() else segment
            yield from (s for s in History(self._folder, [tail]).steps() if s.number > self._step)


def _goes_on_from(
    segment: Segment, opening: Opening, astray: set[int], is_alike: Callable[[dict[str, Any]], bool]
) -> bool:
    header = segment.header
    if header.run != opening.run or astray & header.follows.keys():
        return False
    if opening.follows and segment.number != (own := opening.follows[-1].segment):
        if header.origin != opening.origin or header.follows.get(own, -1) < opening.seq:
            return False
    elif header.snapshot and not opening.follows:
        return False
    kinds = (events.AttemptStarted.kind, events.ResumeChecked.kind, events.RolledBack.kind)
    before, rest = segment.split(opening.seq)
    for line in chain(islice(before.skim(events.AttemptStarted.kind), 1), rest.skim(*kinds)):
        if line.kind == events.AttemptStarted.kind:
            if not is_alike(line.data["arguments"]):
                return False
        elif line.data.get("departs", True):
            return False
    return True
