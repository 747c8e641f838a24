"""`Timers`: the time limit, and the time between saves, which "auto" sets from the run's past."""

import math
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median_low
from time import monotonic

from orchestra import events
from orchestra.core import TrainingArguments
from orchestra.journal import kills

_COSTS_KEPT = 5
_MOST_SHARE_BEFORE_A_KILL = 0.05


class Timers:
    def __init__(self, args: TrainingArguments, bus: events.EventBus) -> None:
        self._bus, self._began = bus, monotonic()
        self.are_set = bool(args.time_limit_seconds or args.save_every_seconds)
        self.deadline = self._began + (args.time_limit_seconds or math.inf)
        given = args.save_every_seconds
        self._is_auto = given == "auto"
        self.save_interval = math.inf if given is None or isinstance(given, str) else given
        self._past: kills.Past | None = None
        self._costs: deque[float] = deque(maxlen=_COSTS_KEPT)

    def learn_from(self, folder: Path) -> None:
        """Only rank 0 reads the journal. The others save when it does."""
        if not self._is_auto:
            return
        past = self._past = kills.read(folder)
        self.save_interval = 0.0  # so the first step is followed by a save, which shows the cost
        if past.save_cost is not None:
            self._costs.append(past.save_cost)
            self.save_interval = self._choice(past).seconds

    @contextmanager
    def timing_save(self) -> Iterator[None]:
        began = monotonic()
        yield
        if self._past:
            self._costs.append(monotonic() - began)
            choice = self._choice(self._past)
            self.save_interval = choice.seconds
            self._bus.publish(choice)

    def _choice(self, past: kills.Past) -> events.SaveIntervalChosen:
        cost, lasted = median_low(self._costs), past.seconds + monotonic() - self._began
        # A run that has never been killed is taken to be about due for it.
        seconds = _best_interval(cost, lasted / max(past.kills, 1))
        if not past.kills:
            seconds = max(seconds, cost / _MOST_SHARE_BEFORE_A_KILL)
        return events.SaveIntervalChosen(
            seconds=seconds, save_cost=cost, kills=past.kills, run_seconds=lasted
        )


def _best_interval(cost: float, between_kills: float) -> float:
    """Young's sqrt(2 * cost * between_kills), with Daly's terms for a cost that is not small."""
    if cost >= 2 * between_kills:
        return between_kills
    root = math.sqrt(cost / (2 * between_kills))
    return math.sqrt(2 * cost * between_kills) * (1 + root / 3 + root**2 / 9) - cost
