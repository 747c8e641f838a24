"""The Trainer's policy among several ranks: whatever one of them asks for, all do, at that step."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from numbers import Real
from typing import Any, cast

from orchestra import events
from orchestra.codec.arrays import fingerprint
from orchestra.core import stop_was_requested
from orchestra.training._acting import ControlPolicy
from orchestra.training._job import Job
from orchestra.training._preemption import Due, Preemption
from orchestra.training._rank_feed import RankFeed

_FLAGS = ("should_training_stop", "should_epoch_stop", "should_evaluate", "should_save")


class AgreeingPolicy(ControlPolicy):
    """One small collective carries the flags, signals and timers, and a digest of knobs set."""

    def __init__(
        self,
        job: Job,
        evaluate: Callable[[], dict[str, Any]],
        save: Callable[[], None],
        preemption: Preemption,
    ) -> None:
        super().__init__(job, evaluate, save, preemption.between_steps)
        self._preemption = preemption
        self._team = job.bench.process_group
        self._feed = cast(RankFeed, job.feed)
        self._feedback = job.feed.executor.feedback
        self._feedback.knobs.news = []

    @contextmanager
    def listening(self) -> Iterator[None]:
        """What `on_epoch_begin` sets applies to the very next batch."""

        def agree_on_knobs(_: events.EpochBegan) -> None:
            if self._feedback.has_knobs:
                self._settle_knobs(are_alike=False)

        subscription = self._bench.bus.subscribe(events.EpochBegan, agree_on_knobs)
        try:
            yield
        finally:
            subscription.remove()

    def agree(self) -> None:
        self._agree(has_logged=False)

    def _log_if_due(self) -> bool:
        # A log needs no other rank, so it comes first, and its hooks' flags travel with the rest.
        has_logged = super()._log_if_due()
        if not self._agree(has_logged=has_logged):
            if not has_logged:
                self._hooks.set_flags(should_log=True)
                super()._log_if_due()
            self.agree()
        return has_logged

    def _judge(self, metrics: dict[str, Any]) -> None:
        """An override of `evaluate` may have added values that differ from rank to rank."""
        sendable = {name: v if isinstance(v, Real) else repr(v) for name, v in metrics.items()}
        super()._judge(self._team.from_leader(lambda: sendable))

    def _agree(self, *, has_logged: bool) -> bool:
        """Return whether the ranks have logged alike."""
        control, news = self._hooks.control, self._feedback.knobs.news
        digest = int(fingerprint(news)[:15], 16) if news else 0
        flags = [bool(getattr(control, name)) for name in _FLAGS]
        # A maximum of a number and of its negative shows whether it is the same everywhere.
        compared = [digest, self._feed.place, has_logged]
        own = [*compared, *(-each for each in compared), stop_was_requested(control), *flags]
        agreed = self._team.maxima([*own, *self._preemption.due()])
        same_knobs, same_place, same_logs = (agreed[i] == -agreed[i + 3] for i in range(3))
        stop_is_requested, *agreed_flags = agreed[6 : len(own)]
        if not same_place:
            raise self._feed.parting_error()
        self._preemption.agreed = Due(*agreed[len(own) :])
        raised = [n for n, was, now in zip(_FLAGS, flags, agreed_flags, strict=True) if now > was]
        self._hooks.adopt_flags(raised, stop_is_requested=bool(stop_is_requested))
        self._settle_knobs(are_alike=same_knobs)
        return same_logs

    def _settle_knobs(self, *, are_alike: bool) -> None:
        """Of the ranks that have set a knob, the lowest has its way."""
        knobs = self._feedback.knobs
        own, knobs.news = knobs.news or [], []
        if are_alike:
            return
        decided: set[str] = set()
        instead = []
        for rank, changes in enumerate(self._team.from_each(lambda: own)):
            if rank != self._team.rank:
                instead += [change for change in changes if change.name not in decided]
            decided.update(change.name for change in changes)
        knobs.adopt(own, instead)
