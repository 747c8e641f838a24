"""Deals the batches of one global order out to the ranks."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from orchestra import events
from orchestra.backends import Ranks
from orchestra.codec.arrays import fingerprint
from orchestra.dataset.internal import Share, source_positions, source_samples, unshared_work
from orchestra.errors import RankError
from orchestra.state import digests
from orchestra.support import logger
from orchestra.training._batches import Batches, Feed, SizedBatch, Weights

_INDEXED = -1
"""In place of a stream's first position, for all the indexed sources."""


def feed_of(
    batches: Batches,
    bus: events.EventBus | None = None,
    eval_data: Iterable[Any] = (),
    batches_a_step: int = 0,
) -> Feed:
    if not (ranks := batches._backend._ranks):
        return Feed(batches, bus, eval_data)
    share = Share(ranks.process_group.rank, ranks.process_group.size, (), batches_a_step)
    return (InvariantFeed if ranks.is_invariant else RankFeed)(
        ranks, share, batches, bus, eval_data
    )


class RankFeed(Feed):
    """A step on N ranks has the batches of a step on one with N times the accumulation."""

    def __init__(
        self,
        ranks: Ranks,
        share: Share,
        batches: Batches,
        bus: events.EventBus | None,
        eval_data: Iterable[Any],
    ) -> None:
        self._ranks, self._process_group, self._share = ranks, ranks.process_group, share
        super().__init__(batches, bus, eval_data)
        self._step_rows: int | None = None
        self._has_compared_sources = False
        self._may_skip = any(getattr(each, "skips_errors", False) for each in batches._plan.walk())
        self._place = 0
        """A digest of where the latest batches ended, which is the same on all ranks."""
        if bus and share.ranks > 1 and (stages := unshared_work(batches._plan, share)):
            names = ", ".join(dict.fromkeys(e.op if e.inputs() else "source" for e in stages))
            logger.warning(
                f"Every rank runs the pipeline's {names} for all "
                "rows, since which rank a row goes to is decided only later. Put filters, skips "
                "and shuffle buffers before costly maps, and store tokens that are to be packed."
            )

    def take(self, epoch: int, count: int) -> list[SizedBatch]:
        """Return this rank's part of the next *count*. Fillers of size 0 make all parts as long."""
        process_group = self._process_group
        dealt = self.executor.next_rows(count) if self.executor.epoch == epoch else []
        self._compare_sources()
        last = source_positions(dealt[-1].positions[0])[-1] if dealt else -1
        self._place = abs(hash((self.executor.epoch, len(dealt), last)))
        # A read may fail on one machine alone, which could then be short of a whole step.
        if self._may_skip and process_group.maxima([self._place, -self._place]) != [
            self._place,
            -self._place,
        ]:
            raise self._parting_error()
        self.last_round = len(dealt)
        # Only of its own batches does the Trainer know the size without making them.
        knows_sizes = self.batches.batch_size is not None
        self._step_rows = sum(len(row.positions[0]) for row in dealt) if knows_sizes else None
        made = list(map(self._unwrap, dealt[process_group.rank :: process_group.size]))
        self._digest([batch for batch, _ in made])
        fillers: list[SizedBatch] = []
        if with_more := len(dealt) % process_group.size:
            filler = self._ranks.filler(made[-1][0] if made else None, len(dealt))
            fillers = [(filler, 0)] if process_group.rank >= with_more else []
        return [(self._prepare(batch), size) for batch, size in made] + fillers

    def weigh(self, batches: list[SizedBatch]) -> Weights:
        sizes = [size for _, size in batches]
        ranks = 1 if self._ranks.is_invariant else self._process_group.size
        if self._step_rows is not None and not self._ranks.counts_labels:
            return Weights.of(sizes, self._step_rows, None, 0, ranks)
        counts = [
            self.batches._backend.label_count(batch) if size else 0 for batch, size in batches
        ]
        labels = [count or 0 for count in counts]
        rows, all_labels, uncounted = map(
            int, self._process_group.sums([sum(sizes), sum(labels), None in counts])
        )
        return Weights.of(sizes, rows, None if uncounted else labels, all_labels, ranks)

    def agreed_numbers(self) -> list[int]:
        news = self.executor.feedback.knobs.news
        return [self._place, int(fingerprint(news)[:15], 16) if news else 0]

    def reconcile(self, are_alike: list[bool]) -> None:
        same_place, same_knobs = are_alike
        if not same_place:
            raise self._parting_error()
        self._settle_knobs(are_alike=same_knobs)

    @contextmanager
    def agreeing_on_knobs(self, bus: events.EventBus) -> Iterator[None]:
        """What `on_epoch_begin` sets applies to the very next batch."""

        def agree(_: events.EpochBegan) -> None:
            if self.executor.feedback.has_knobs:
                self._settle_knobs(are_alike=False)

        self.executor.feedback.knobs.news = []
        subscription = bus.subscribe(events.EpochBegan, agree)
        try:
            yield
        finally:
            subscription.remove()

    def _digest(self, own: list[Any]) -> None:
        for batch in own:
            self.digest = digests.chained(self.digest, batch)

    def _settle_knobs(self, *, are_alike: bool) -> None:
        """Of the ranks that have set a knob, the lowest has its way."""
        knobs = self.executor.feedback.knobs
        own, knobs.news = knobs.news or [], []
        if are_alike:
            return
        decided: set[str] = set()
        instead = []
        for rank, changes in enumerate(self._process_group.from_each(lambda: own)):
            if rank != self._process_group.rank:
                instead += [change for change in changes if change.name not in decided]
            decided.update(change.name for change in changes)
        knobs.adopt(own, instead)

    def _parting_error(self) -> RankError:
        return RankError(
            "The ranks have come to different rows: one has skipped or filtered a row that another "
            "has kept, or its stream has another length. Make all read the same, and resume."
        )

    def _compare_sources(self) -> None:
        """One that is already split by rank would be split again, and lose most of its rows."""
        if self._has_compared_sources:
            return
        self._has_compared_sources = True
        own = {**self.executor.stream_heads, _INDEXED: source_samples(self.batches._plan)}
        first, *others = self._process_group.from_each(lambda: own)
        for rank, samples in enumerate(others, 1):
            if any(samples.get(source, sample) != sample for source, sample in first.items()):
                raise RankError(
                    f"The ranks 0 and {rank} have different data. Give every rank the same, whole "
                    "dataset, built after set_seed(), with no DistributedSampler or split by rank: "
                    "Orchestra deals it out."
                )


class InvariantFeed(RankFeed):
    def _digest(self, own: list[Any]) -> None:
        """It is of all ranks' batches, so that a resume on another number can compare it."""
        group = self._process_group
        placed = {group.rank + turn * group.size: batch for turn, batch in enumerate(own)}
        self.digest = digests.chained_among(self.digest, placed, self.last_round, group.sums)
