"""What one iterator has of the profiler and of autotune."""

from time import perf_counter

import attrs

from orchestra import events
from orchestra.codec.arrays import fingerprint
from orchestra.dataset import config
from orchestra.dataset._context import Context
from orchestra.dataset._plan import Node
from orchestra.dataset._tuning.findings import findings_of
from orchestra.dataset._tuning.ownership import OWNERSHIP, Claim
from orchestra.dataset._tuning.stored import StoredTuning
from orchestra.dataset._tuning.tuner import Tuner


class Telemetry:
    """Unless it *competes* for ownership, only stages under `"auto"` are tuned."""

    def __init__(self, plan: Node, bus: events.EventBus | None, *, competes: bool) -> None:
        self._plan = plan
        self._publish = None if bus is None else bus.publish
        self._profile, owns_autotune = OWNERSHIP.claim(self) if competes else Claim()
        self._interval = config.get_autotune_interval() if owns_autotune else None
        self._tuner: Tuner | None = None
        self._has_begun = False
        self._asked_at = 0.0

    def is_on(self) -> bool:
        return bool(self._profile or self._tuner)

    def before_opening(self, context: Context) -> None:
        if self._profile:
            context.measure = self._profile.measurer(context.tunables, context.paces)

    def after_opening(self, context: Context) -> None:
        stored = None
        if path := config.get_autotune_file():
            # Not the row counts, so that a result outlives a change of the data.
            shape = [stage.op for stage in self._plan.walk()], [t.title for t in context.tunables]
            stored = StoredTuning(path, fingerprint(shape))
        self._tuner = Tuner(context.tunables, self._interval, stored, self._publish) or None
        self._has_begun = False

    def before_request(self) -> None:
        if self._tuner is not None and not self._tuner.is_dozing:
            (self._tuner.before_request if self._has_begun else self._tuner.begin)()
            self._has_begun = True
        if self._profile:
            self._asked_at = perf_counter()

    def after_request(self, delivered: bool) -> None:
        if self._profile:
            self._profile.note_request(self._asked_at, delivered=delivered)
        if self._tuner is not None:
            (self._tuner.after_row if delivered else self._tuner.after_epoch)()

    def release(self) -> None:
        OWNERSHIP.release(self)
        self._interval = None

    def end(self) -> None:
        self.release()
        profile, self._profile = self._profile, None
        if profile and profile.delivered and self._publish:
            self._publish(events.PipelineProfiled(**attrs.asdict(findings_of(profile))))
