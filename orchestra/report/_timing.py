"""Where an attempt's time went, from the times and measurements in its segment."""

import numpy as np

from orchestra import events
from orchestra.journal import EventLine
from orchestra.report._steps import Steps
from orchestra.runs import Attempt


class Timing:
    """Is given lines in order, and of the logs only evaluations. A resume went on from *end*."""

    def __init__(self, steps: Steps, end: int | None) -> None:
        self._steps, self._end = steps, np.inf if end is None else end
        self._waited = self._evaluating = self._saving = 0.0
        self._save_began: float | None = None
        self._measured: EventLine | None = None
        self._busy_until = 0.0
        """The end of the latest start, evaluation or save."""

    def note(self, line: EventLine) -> None:
        # A checkpoint is committed just after the place in the journal that it resumes from.
        if line.kind == events.CheckpointCommitted.kind and line.seq <= self._end:
            if (stall := line.data.get("stall")) is not None:
                self._saving += stall
            else:
                self._saving += line.time - self._start_of_save(line)
                self._busy_until = line.time
            self._save_began = None
        elif line.seq >= self._end:
            return
        elif line.kind == events.SaveBegan.kind:
            self._save_began = line.time
        elif line.kind == events.TimeSpent.kind:
            self._measured, self._waited = line, line.data["data_wait_seconds"]
        elif line.kind == events.AttemptStarted.kind:
            self._busy_until = line.time
        elif line.kind == events.Logged.kind:
            self._note_evaluation(line)

    def _note_evaluation(self, log: EventLine) -> None:
        """A Trainer logs how long it took. For hapi, it is the time since the step before."""
        logs = log.data["logs"]
        timed = [v for k, v in logs.items() if k.endswith("_runtime") and type(v) is float]
        since = log.time - max(self._busy_until, self._last_step_time(log.time))
        self._evaluating += timed[-1] if timed and 0 <= timed[-1] < np.inf else since
        self._busy_until = log.time

    def seconds(self, attempt: Attempt, cut_time: float) -> dict[str, float]:
        """*cut_time* is that of the last line that survives."""
        kept_until = max(cut_time, self._busy_until) if attempt.lost_steps else attempt.last_written
        parts = {"wait": self._waited, "evaluations": self._evaluating, "saves": self._saving}
        parts["steps"] = kept_until - attempt.started - sum(parts.values())
        parts["lost"] = attempt.last_written - kept_until
        return {name: max(0.0, value) for name, value in parts.items()}

    def _start_of_save(self, commit: EventLine) -> float:
        if self._save_began is not None:
            return self._save_began
        # A resume point is not announced, but the stopwatch is read just before it is written.
        measured = self._measured
        return measured.time if measured and measured.seq + 1 == commit.seq else commit.time

    def _last_step_time(self, before: float) -> float:
        place = int(np.searchsorted(self._steps.times, before))
        return float(self._steps.times[place - 1]) if place else 0.0
