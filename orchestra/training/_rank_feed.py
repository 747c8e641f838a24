"""Deals the batches of one global order out to the ranks."""

from collections.abc import Iterable
from typing import Any

from orchestra import events
from orchestra.backends import Ranks
from orchestra.dataset.internal import Share, source_positions, source_samples, unshared_work
from orchestra.errors import RankError
from orchestra.support import logger
from orchestra.training._batches import Batches, Feed, SizedBatch, Weights

_INDEXED = -1
"""In place of a stream's first position, for all the indexed sources."""


def feed_of(
    batches: Batches, bus: events.EventBus | None = None, eval_data: Iterable[Any] = ()
) -> Feed:
    ranks = batches._backend._ranks
    return RankFeed(ranks, batches, bus, eval_data) if ranks else Feed(batches, bus, eval_data)


class RankFeed(Feed):
    """A step on N ranks has the batches of a step on one with N times the accumulation."""

    def __init__(
        self, ranks: Ranks, batches: Batches, bus: events.EventBus | None, eval_data: Iterable[Any]
    ) -> None:
        self._ranks, self._team = ranks, ranks.process_group
        self._share = Share(self._team.rank, self._team.size)
        super().__init__(batches, bus, eval_data)
        self._step_rows: int | None = None
        self._has_compared_sources = False
        self._may_skip = any(getattr(each, "skips_errors", False) for each in batches._plan.walk())
        self.place = 0
        """A digest of where the latest batches ended, which is the same on all ranks."""
        if bus and (stages := unshared_work(batches._plan, self._share)):
            names = ", ".join(each.op if each.inputs() else "source" for each in stages)
            logger.warning(
                f"Every rank runs the pipeline's {names} for all "
                "rows, since which rank a row goes to is decided only later. Put filters, skips "
                "and shuffle buffers before costly maps."
            )

    def take(self, epoch: int, count: int) -> list[SizedBatch]:
        """Return this rank's part of the next *count*. Fillers of size 0 make all parts as long."""
        process_group = self._team
        dealt = self.executor.next_rows(count) if self.executor.epoch == epoch else []
        self._compare_sources()
        last = source_positions(dealt[-1].positions[0])[-1] if dealt else -1
        self.place = abs(hash((self.executor.epoch, len(dealt), last)))
        # A read may fail on one machine alone, which could then be short of a whole step.
        if self._may_skip and process_group.maxima([self.place, -self.place]) != [
            self.place,
            -self.place,
        ]:
            raise self.parting_error()
        self.last_round = len(dealt)
        # Only of its own batches does the Trainer know the size without making them.
        knows_sizes = self.batches.batch_size is not None
        self._step_rows = sum(len(row.positions[0]) for row in dealt) if knows_sizes else None
        made = list(map(self._unwrap, dealt[process_group.rank :: process_group.size]))
        filler = made[-1][0] if made else None
        if self._ranks.needs_fillers and 0 < len(dealt) < process_group.size:
            filler = process_group.from_leader(lambda: filler)
        own = [(self._prepare(batch), size) for batch, size in made]
        if len(own) < -(-len(dealt) // process_group.size):
            own.append((self._prepare(filler) if self._ranks.needs_fillers else None, 0))
        return own

    def weigh(self, batches: list[SizedBatch]) -> Weights:
        sizes, ranks = [size for _, size in batches], self._team.size
        if self._step_rows is not None and not self._ranks.counts_labels:
            return Weights.of(sizes, self._step_rows, None, 0, ranks)
        counts = [
            self.batches._backend.label_count(batch) if size else 0 for batch, size in batches
        ]
        labels = [count or 0 for count in counts]
        rows, all_labels, uncounted = map(
            int, self._team.sums([sum(sizes), sum(labels), None in counts])
        )
        return Weights.of(sizes, rows, None if uncounted else labels, all_labels, ranks)

    def parting_error(self) -> RankError:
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
        first, *others = self._team.from_each(lambda: own)
        for rank, samples in enumerate(others, 1):
            if any(samples.get(source, sample) != sample for source, sample in first.items()):
                raise RankError(
                    f"The ranks 0 and {rank} have different data. Give every rank the same, whole "
                    "dataset, built after set_seed(), with no DistributedSampler or split by rank: "
                    "Orchestra deals it out."
                )
