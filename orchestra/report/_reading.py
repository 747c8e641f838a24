"""Gathers all that the page shows of one run, in one pass over its journal."""

from collections import Counter
from heapq import merge
from math import inf
from pathlib import Path
from typing import Any

import attrs

from orchestra import events
from orchestra.journal import _lock
from orchestra.journal._history import History
from orchestra.journal._reader import JournalReader
from orchestra.journal._segments import read_header, segment_numbers, segment_path
from orchestra.journal._skimming import Line, Segment
from orchestra.report._knobs import Knobs
from orchestra.report._metrics import Metrics
from orchestra.report._scanning import Block, Log, scan
from orchestra.report._steps import Steps
from orchestra.report._thinning import Sample
from orchestra.report._timing import Timing
from orchestra.runs._summary import Attempt, Status, attempt_of

_MARKED_SAVES = 200
_LISTED_TUNINGS = 100
_READ = (
    *(events.AttemptStarted, events.AttemptEnded, events.Forked, events.StateRestored),
    *(events.TrainBegan, events.Replanned, events.PipelineStarted, events.BestImproved),
    *(events.SaveBegan, events.CheckpointCommitted, events.Saved),
    *(events.TimeSpent, events.StageTuned, events.PipelineProfiled),
)
_KINDS = frozenset(cls.kind for cls in _READ)


class Reading:
    """`summarize` makes several passes, which is too slow for a run that logs at every step."""

    def __init__(self, folder: Path) -> None:
        # Asked first: a run that ends meanwhile then shows its end, and never looks dead.
        is_live = _lock.is_locked(folder)
        self.history = History(folder, from_snapshot=True)
        self._ends = JournalReader(folder).ends
        self.steps = Steps()
        self.metrics, self.knobs = Metrics(), Knobs(self.steps)
        self.status: Status = "dead"
        self.attempts: list[Attempt] = []
        self.forks: list[dict[str, Any]] = []
        self.max_steps = 0
        self.best: tuple[int, float] | None = None
        self.saves: Sample[int] = Sample(_MARKED_SAVES)
        self.seconds: Counter[str] = Counter()
        self.profile: dict[str, Any] | None = None
        self.tunings: Sample[Line] = Sample(_LISTED_TUNINGS)
        self._evaluated_step = 0
        for segment in self._segments():
            self._read(segment)
        if is_live and self.status == "dead":
            self._conclude("running")

    def _segments(self) -> list[Segment]:
        """Return them whole, with what was superseded. What a snapshot replaces may be damaged."""
        folder, first, last = self.history.folder, *(self.history.segments[i] for i in (0, -1))
        header = read_header(first.path)
        least = first.number if header and header.snapshot else 0
        numbers = [n for n in segment_numbers(folder) if least <= n < last.number]
        return [*(Segment(n, segment_path(folder, n)) for n in numbers), last]

    def _read(self, segment: Segment) -> None:
        end = None if segment is self.history.segments[-1] else self._ends.get(segment.number, 0)
        limit = inf if end is None else end
        timing, latest = Timing(self.steps, limit), {}
        for block in scan(segment, _KINDS, limit):
            self._read_block(block, limit, timing)
            latest.update({line.kind: line for line in block.others})
        if forked := latest.get(events.Forked.kind):
            self.forks.append(forked.record["data"])
            self._conclude("forked")
        elif events.AttemptStarted.kind in latest:
            attempt = attempt_of(segment, latest, end)
            kept = [each for each in self.history.segments if each.number == segment.number]
            cut = next(kept[0].backward(), None) if kept else None
            self.seconds.update(timing.seconds(attempt, cut.time if cut else attempt.started))
            self.attempts.append(attempt)
            self.status = attempt.outcome

    def _read_block(self, block: Block, end: float, timing: Timing) -> None:
        self.steps.add(block.steps)
        self.metrics.add(block.logs)
        self.knobs.add(block.knob_changes)
        evaluations = [log for log in block.logs if log.data.source == "evaluation"]
        in_order: Any = merge(evaluations, block.others, key=lambda each: each.seq)
        for each in in_order:
            if isinstance(each, Log):
                timing.note_evaluation(each)
                self._evaluated_step = each.data.step
            else:
                timing.note(each)
                self._note(each, survives=each.seq < end)

    def _note(self, line: Line, *, survives: bool) -> None:
        match line.events()[0]:
            case events.StageTuned():
                self.tunings.extend([line])
            case events.PipelineProfiled():
                self.profile = line.record["data"]
            case _ if not survives:
                pass
            case events.TrainBegan(max_steps=steps) | events.Replanned(max_steps=steps):
                self.max_steps = steps
            case events.PipelineStarted(knobs=values):
                self.knobs.start(values)
            case events.BestImproved(value=value):
                self.best = (self._evaluated_step, value)
            case events.Saved(step=step):
                self.saves.extend([step])
            case events.StateRestored(snapshot={"state": state}):
                self.max_steps = state["max_steps"]
                if None not in (best := (state["best_global_step"], state["best_metric"])):
                    self.best = best

    def _conclude(self, status: Status) -> None:
        self.status = status
        self.attempts[-1:] = [attrs.evolve(each, outcome=status) for each in self.attempts[-1:]]
