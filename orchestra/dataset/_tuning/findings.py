"""Turns a profile into a table, the name of its bottleneck, and what to do about that."""

import re
from collections.abc import Iterator

import attrs

from orchestra.dataset._row_work import RowWork
from orchestra.dataset._tuning.cores import available_cores
from orchestra.dataset._tuning.profile import Meter, Profile
from orchestra.dataset._tuning.proposals import LEAST_ROW_SECONDS
from orchestra.support import printable

_KEEPS_UP = 0.1
_WAITED_FOR = 0.1
_NAME_WIDTH = 40
_INNERMOST_ARGUMENTS = re.compile(r"\([^()]*\)")
_ADVICE_BY_OP = {
    "stream": "A stream cannot be shared out. Make it yield only names or raw bytes, and do the "
    'work in a map with num_parallel_workers="auto"; or give an indexable source.',
    "files": "Put cache() after it if the rows fit in memory, or else prefetch().",
    "indexed": "It copies rows from its arrays. Load them into memory if they are mapped from a "
    "disk, or use larger batches.",
    "batch": "Use fewer or smaller columns, or move the work of a collator or a batch_size "
    'function into a map with num_parallel_workers="auto".',
    "shuffle": "Shuffle at an indexable source, which needs no buffer, or shuffle smaller rows.",
}


@attrs.frozen
class StageFigures:
    stage: str
    rows: int
    workers: int
    busy_seconds: float
    """Summed over its workers."""
    waiting_seconds: float
    """For its input, and for its own workers."""
    queue_fill: float | None
    """The mean share of its queue that was ready when it was asked."""
    elapsed_seconds: float
    """Its busy time divided among its workers."""
    held_seconds: float
    """Its part of the time for which the pipeline's consumer waited."""


@attrs.frozen
class Findings:
    stages: list[StageFigures]
    data_wait_share: float
    verdict: str

    def text(self) -> str:
        rows = [("stage", "rows", "workers", "busy s", "waiting s", "held s", "queue fill")]
        rows += [
            (
                _short_name(each.stage),
                f"{each.rows:,}",
                str(each.workers),
                f"{each.busy_seconds:.3f}",
                f"{each.waiting_seconds:.3f}",
                f"{each.held_seconds:.3f}",
                "-" if each.queue_fill is None else f"{each.queue_fill:.0%}",
            )
            for each in self.stages
        ]
        first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
        table = [
            "  ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in rows
        ]
        share = f"The consumer waited for data for {self.data_wait_share:.0%} of the time."
        return "\n".join([*table, share, printable(self.verdict)])


def findings_of(profile: Profile) -> Findings:
    meters = [(each, meter) for meter in profile.meters for each in _figures(meter)]
    stages = [each for each, _ in meters]
    share = profile.wait_seconds / max(profile.seconds, 1e-9)
    if share < _KEEPS_UP:
        slowest = max(stages, key=lambda each: each.elapsed_seconds)
        verdict = (
            "The bottleneck is the consumer: the pipeline keeps up, so speed up the training "
            f"step. The slowest stage is {_short_name(slowest.stage)}."
        )
        return Findings(stages, share, verdict)
    # Not by busy time: a worker also seems busy while it queues for a core or for the GIL.
    (worst, meter), *others = sorted(meters, key=lambda pair: -pair[0].held_seconds)
    verdict = f"The bottleneck is {_short_name(worst.stage)}. {_advice(worst, meter)}"
    for each, other in others:
        # Part of their time is hidden behind the bottleneck's, and shows once that is faster.
        is_waited_for = each.held_seconds >= _WAITED_FOR * profile.seconds
        if each.workers and other is not meter and is_waited_for:
            verdict += f" The workers of {_short_name(each.stage)} do not keep up either."
    return Findings(stages, share, verdict)


def _short_name(title: str) -> str:
    """Drop the arguments of a long title's functions, and then its end. Its number stays."""
    title = printable(title)
    stage, bracket, functions = title.partition(" (")
    while len(title) > _NAME_WIDTH and _INNERMOST_ARGUMENTS.search(functions):
        functions = _INNERMOST_ARGUMENTS.sub("", functions)
        title = stage + bracket + functions
    return title if len(title) <= _NAME_WIDTH else f"{title[: _NAME_WIDTH - 4]}...)"


def _felt_share(meter: Meter) -> float:
    """Return how much of a cursor's time reaches the pipeline's consumer. A prefetch hides some."""
    if (consumer := meter.consumer) is None:
        return 1.0
    waited = consumer.input_seconds + consumer.queue_seconds
    taken = meter.input_seconds + meter.own_seconds
    return _felt_share(consumer) * min(1.0, waited / max(taken, 1e-9))


def _figures(meter: Meter) -> Iterator[StageFigures]:
    waiting = meter.input_seconds + meter.queue_seconds
    fill = meter.fills / meter.fill_count if meter.fill_count else None
    felt = _felt_share(meter)
    if meter.settings is None:
        busy = max(0.0, meter.own_seconds - meter.queue_seconds)
        yield StageFigures(meter.titles[0], meter.rows, 0, busy, waiting, fill, busy, felt * busy)
        return
    all_busy = sum(meter.busy_seconds.values())
    for step, title in enumerate(meter.titles):
        rows = meter.rows if step + 1 == len(meter.titles) else meter.task_rows
        busy, elapsed = meter.busy_seconds[step], meter.elapsed_seconds[step]
        own = meter.own_seconds * (busy / all_busy if all_busy else 1 / len(meter.titles))
        if not meter.fill_count:  # inline all along, so whatever its take did was its own work
            busy = elapsed = max(busy, own)
        workers = meter.settings.workers
        yield StageFigures(title, rows, workers, busy, waiting, fill, elapsed, felt * own)


def _advice(figures: StageFigures, meter: Meter) -> str:
    settings, node = meter.settings, meter.node
    if settings is None or node.op == "stream":
        return _ADVICE_BY_OP.get(node.op, "Move it before the stages that make the rows larger.")
    if figures.busy_seconds < LEAST_ROW_SECONDS * meter.task_rows:
        return (
            "Its rows are too cheap for workers, and the calls cost most. Use map_batches or "
            "arrays, so that each call does many rows."
        )
    if node.callbacks():
        return (
            "Its callbacks keep it on the consumer's thread. Move the heavy work to another map, "
            "and steer that with a ds.Knob."
        )
    if not settings.workers and settings.is_auto:
        return "Autotune has given it no workers yet, or found no gain in them. Make it cheaper."
    if not settings.workers:
        return 'It has no workers. If it is pure, give it num_parallel_workers="auto".'
    if obstacle := _obstacle_to_working_ahead(meter):
        return f"Its workers cannot run ahead of the consumer. {obstacle}"
    busy_cores = meter.cpu_seconds / max(sum(meter.elapsed_seconds.values()), 1e-9)
    is_user_code = not (isinstance(node, RowWork) and node.is_builtin())
    if settings.threads and is_user_code and 0.5 < busy_cores < 1.1:
        return "Its threads use one core between them, as under the GIL. Let it use processes."
    if busy_cores < 0.6 * available_cores():
        more = "a larger number" if settings.is_auto else 'more, or num_parallel_workers="auto"'
        return f"Its {settings.workers} workers use {busy_cores:.1f} cores in all. Give it {more}."
    return (
        "Its workers have all the cores. Make its rows cheaper, cache() what does not change "
        "between epochs, or use more cores."
    )


def _obstacle_to_working_ahead(meter: Meter) -> str:
    if meter.pace is None:
        return ""
    if meter.node.has_callbacks():
        return "A dataset callback comes before it. Move it before that map, or use a ds.Knob."
    if meter.pace.rows_per_batch is None:
        return "Behind a knob, only a fixed batch may follow it. Shuffle, filter and mix first."
    return "" if meter.pace.lag else "Give its knobs a lag of 1 or more."
