"""Deals the batches of one global order out to the ranks."""

from collections.abc import Iterable
from typing import Any

from orchestra import events
from orchestra.backends._protocol import Ranks
from orchestra.core._logging import logger
from orchestra.dataset._share import Share
from orchestra.dataset._sharing import unshared_work
from orchestra.errors import RankError
from orchestra.training._batches import Batches, Feed, SizedBatch, Weights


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
        self._ranks, self._team = ranks, ranks.team
        self._share = Share(self._team.rank, self._team.size)
        super().__init__(batches, bus, eval_data)
        self._step_rows: int | None = None
        self._has_compared_streams = False
        if bus and (stages := unshared_work(batches._plan, self._share)):
            names = ", ".join(each.op if each.inputs() else "source" for each in stages)
            logger.warning(
                f"Every rank runs the pipeline's {names} for all "
                "rows, since which rank a row goes to is decided only later. Put filters, skips "
                "and shuffle buffers before costly maps."
            )

    def take(self, epoch: int, count: int) -> list[SizedBatch]:
        """Return this rank's part of the next *count*. Fillers of size 0 make all parts as long."""
        team = self._team
        dealt = self.executor.next_rows(count) if self.executor.epoch == epoch else []
        self._compare_streams()
        self.last_round = len(dealt)
        # Only of its own batches does the Trainer know the size without making them.
        knows_sizes = self.batches.batch_size is not None
        self._step_rows = sum(len(row.positions[0]) for row in dealt) if knows_sizes else None
        made = list(map(self._unwrap, dealt[team.rank :: team.size]))
        filler = made[-1][0] if made else None
        if self._ranks.needs_fillers and 0 < len(dealt) < team.size:
            filler = team.from_leader(lambda: filler)
        own = [(self._prepare(batch), size) for batch, size in made]
        if len(own) < -(-len(dealt) // team.size):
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

    def _compare_streams(self) -> None:
        """One that is already split by rank would be split again, and lose most of its rows."""
        if self._has_compared_streams:
            return
        self._has_compared_streams = True
        first, *others = self._team.from_each(lambda: dict(self.executor.stream_heads))
        for rank, heads in enumerate(others, 1):
            if any(heads.get(source, head) != head for source, head in first.items()):
                raise RankError(
                    f"The data of the ranks 0 and {rank} begins with different rows. Give every "
                    "rank the same, whole dataset, with no DistributedSampler or split by rank: "
                    "Orchestra deals it out."
                )
