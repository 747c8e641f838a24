"""Autotune for one pipeline: it reviews the figures, tries a change, and keeps it if it pays."""

import copy
from collections.abc import Callable, Sequence
from time import perf_counter

import attrs

from orchestra import events
from orchestra.dataset import config
from orchestra.dataset._tuning import proposals
from orchestra.dataset._tuning.cores import available_cores
from orchestra.dataset._tuning.proposals import Proposal, Window
from orchestra.dataset._tuning.stored import StoredTuning
from orchestra.dataset._tuning.worker_settings import Buffer, Usage, WorkerSettings
from orchestra.support import logger

_AUTO_SECONDS = 0.25
_LEAST_SECONDS = 0.1
# A short window after a change holds mostly the filling or draining of queues.
_SETTLING_SECONDS = 1.0
_FIRST_PAUSE = 4
# A consumer that stays away for this long, and ten times as long as usual, is evaluating or saving.
_ABSENCE_SECONDS = 0.05
_REVIEWS_BEFORE_SHRINKING = 3
# Measuring is a twentieth of a request for the cheapest rows, so those get only spot checks.
_DOZE_SECONDS = 2.0


@attrs.define
class _Record:
    """What the tuner remembers of a stage."""

    usage: Usage
    cpu_share: float = 0.0
    row_cpu_seconds: float | None = None
    """That of the rows for which the share holds."""
    overstaffed_for: int = 0
    paused_for: int = 0
    next_pause: int = _FIRST_PAUSE

    def note_cpu(self, usage: Usage, *, is_crowded: bool) -> None:
        """Keep the highest share, since workers that queue for a core look like ones that sleep.

        It starts over when the rows change, as they do after the imports of the first ones.
        """
        share = min(1.0, usage.cpu_seconds / max(usage.sampled_seconds, 1e-9))
        row_cpu = max(share * usage.work_seconds / usage.rows, 1e-9)
        if self.row_cpu_seconds and 0.5 < row_cpu / self.row_cpu_seconds < 2:
            self.cpu_share = max(self.cpu_share, share)
        elif is_crowded:  # nothing can be told until there are fewer workers
            self.cpu_share, self.row_cpu_seconds = 1.0, None
        else:
            self.cpu_share, self.row_cpu_seconds = share, row_cpu


@attrs.define
class _Trial:
    stage: WorkerSettings
    workers_before: int
    rate_before: float
    is_settling: bool = True
    has_failed: bool = False


class Tuner:
    """Stages under `"auto"` are reviewed by the clock. With an *interval*, all are.

    *interval* counts delivered rows, and 0 is each epoch. It is None unless this pipeline owns
    autotune.
    """

    def __init__(
        self,
        tunables: Sequence[WorkerSettings | Buffer],
        interval: int | None,
        stored: StoredTuning | None,
        publish: Callable[[events.Event], None] | None,
    ) -> None:
        owns = interval is not None
        stages = [each for each in tunables if isinstance(each, WorkerSettings)]
        self._stages = [stage for stage in stages if stage.is_auto or (owns and stage.is_pure)]
        self._auto = [] if interval else [stage for stage in self._stages if stage.is_auto]
        self._buffers = [each for each in tunables if owns and isinstance(each, Buffer)]
        self._interval = interval
        self._stored = stored
        self._publish = publish
        self._records = {stage: _Record(copy.copy(stage.usage)) for stage in self._stages}
        self._cores = available_cores() if self._stages else 1.0
        self._trial: _Trial | None = None
        self._rows = 0
        self._has_news = False
        self._left_at = float("inf")
        self._usual_absence: float | None = None
        self._since: dict[WorkerSettings | Buffer, float] = {}
        self._next_review = float("inf")
        self._set_dozing(False)

    def __bool__(self) -> bool:
        return bool(self._stages or self._buffers)

    def begin(self) -> None:
        """The first row is asked for."""
        if self._stored:
            for stage, proposal in self._stored.proposals(self._tuned(), self._cores):
                self._apply(stage, proposal)
            self._has_news = False
        self._open_windows()

    def before_request(self) -> None:
        """Leave a long absence of the consumer out of the figures. No setting would shorten it."""
        if (absence := perf_counter() - self._left_at) < 0:
            return
        usual = absence if self._usual_absence is None else self._usual_absence
        if absence > (longest := max(_ABSENCE_SECONDS, 10 * usual)):
            self._since = {stage: since + absence - usual for stage, since in self._since.items()}
        self._usual_absence = 0.9 * usual + 0.1 * min(absence, longest)

    def after_row(self) -> None:
        if self.is_dozing:
            if perf_counter() >= self._next_review:
                self._wake()
            return
        self._rows += 1
        now = self._left_at = perf_counter()
        if self._interval and self._rows % self._interval == 0:
            self._review(self._stages, self._buffers)
        elif now >= self._next_review:
            self._next_review = now + _AUTO_SECONDS
            self._review(self._auto, [])

    def after_epoch(self) -> None:
        self._left_at = perf_counter()
        if self._interval == 0:
            self._review([stage for stage in self._stages if not stage.is_auto], self._buffers)

    def _tuned(self) -> list[WorkerSettings | Buffer]:
        return [*self._stages, *self._buffers]

    def _open_windows(self) -> None:
        now = perf_counter()
        self._since = dict.fromkeys(self._tuned(), now)
        self._next_review = now + _AUTO_SECONDS if self._auto else float("inf")

    def _set_dozing(self, is_dozing: bool) -> None:
        self.is_dozing = is_dozing
        for stage in self._stages:
            stage.is_measured = not is_dozing or stage.observer is not None

    def _wake(self) -> None:
        self._set_dozing(False)
        for stage, record in self._records.items():
            record.usage = copy.copy(stage.usage)
        self._left_at = float("inf")
        self._open_windows()

    def _has_nothing_to_tune(self, windows: dict[WorkerSettings, Window]) -> bool:
        return self._interval is None and all(
            stage in windows and proposals.stays_inline(stage, windows[stage])
            for stage in self._stages
        )

    def _review(self, stages: list[WorkerSettings], buffers: list[Buffer]) -> None:
        now = perf_counter()
        windows = {stage: window for stage in stages if (window := self._close_window(stage, now))}
        if self._trial and self._trial.stage in windows:
            self._judge(self._trial, windows.pop(self._trial.stage))
        # The worst first, since only one change of workers is on trial at a time.
        for stage, window in sorted(windows.items(), key=lambda pair: -pair[1].held_share):
            workers = stage.workers
            self._adjust_workers(stage, window)
            self._apply(stage, proposals.chunk_rows(stage, window))
            if stage.workers == workers:
                self._apply(stage, proposals.deeper_queue(stage, window))
        for buffer in buffers:
            if (seconds := now - self._since[buffer]) >= _LEAST_SECONDS:
                held, memory = buffer.held_seconds / seconds, config.get_read_ahead_bytes()
                self._apply(buffer, proposals.deeper_prefetch(buffer, held, memory))
                self._since[buffer], buffer.held_seconds, buffer.times_full = now, 0.0, 0
        if self._has_news and self._stored:
            self._has_news = False
            self._stored.save(self._tuned(), self._cores)
        if self._has_nothing_to_tune(windows):
            self._set_dozing(True)
            self._next_review = now + _DOZE_SECONDS

    def _close_window(self, stage: WorkerSettings, now: float) -> Window | None:
        """Return the figures since the last review, unless they are too few to go by."""
        record = self._records[stage]
        usage = stage.usage.since(record.usage)
        seconds = now - self._since[stage] - usage.startup_seconds
        if seconds < _LEAST_SECONDS or usage.rows < max(1, 2 * stage.workers):
            return None
        self._since[stage], record.usage = now, copy.copy(stage.usage)
        if usage.sampled_seconds:
            busy_cores = usage.cpu_seconds / usage.sampled_seconds * usage.work_seconds / seconds
            is_crowded = stage.workers > 2 * self._cores and busy_cores > self._cores / 2
            record.note_cpu(usage, is_crowded=is_crowded)
        others = (
            other.workers * each.cpu_share
            for other, each in self._records.items()
            if other is not stage
        )
        return Window(
            seconds=seconds,
            usage=usage,
            cpu_share=record.cpu_share,
            cores=max(self._cores - sum(others), self._cores / len(self._stages)),
            memory=config.get_read_ahead_bytes(),
        )

    def _adjust_workers(self, stage: WorkerSettings, window: Window) -> None:
        record = self._records[stage]
        fewer = proposals.idle_workers(stage, window)
        record.overstaffed_for = record.overstaffed_for + 1 if fewer else 0
        record.paused_for = max(0, record.paused_for - 1)
        if self._trial or record.paused_for:
            return
        is_lasting = record.overstaffed_for >= _REVIEWS_BEFORE_SHRINKING
        if surplus := proposals.surplus_workers(stage, window):
            self._apply(stage, surplus)
        elif fewer and is_lasting:
            self._apply(stage, fewer)
        elif more := proposals.more_workers(stage, window):
            self._trial = _Trial(stage, stage.workers, window.usage.rows / window.seconds)
            self._apply(stage, more)

    def _judge(self, trial: _Trial, window: Window) -> None:
        if trial.is_settling and window.seconds < _SETTLING_SECONDS:
            trial.is_settling = False
            return
        rate, record = window.usage.rows / window.seconds, self._records[trial.stage]
        if rate <= trial.rate_before and not trial.has_failed:
            trial.has_failed = True  # one bad window may be noise
            return
        self._trial = None
        if rate <= trial.rate_before:
            # The machine may only be busy for now, so it is tried again, ever more rarely.
            record.paused_for, record.next_pause = record.next_pause, 4 * record.next_pause
            reason = f"more gave {rate:,.0f} rows a second, against {trial.rate_before:,.0f}"
            self._apply(trial.stage, Proposal("workers", trial.workers_before, reason))

    def _apply(self, stage: WorkerSettings | Buffer, proposal: Proposal | None) -> None:
        if proposal is None or (old := getattr(stage, proposal.setting)) == proposal.value:
            return
        setting, new, reason = proposal
        setattr(stage, setting, new)
        self._has_news = True
        logger.debug(f"Autotune sets {setting} of {stage.title} from {old} to {new}: {reason}.")
        if self._publish:
            self._publish(
                events.StageTuned(
                    stage=stage.title, setting=setting, old=old, new=new, reason=reason
                )
            )
