"""The settings of a stage that may change while it runs, and what its rows have cost.

A cursor reads the settings and adds to the figures. Autotune does the opposite.
"""

from typing import Protocol

import attrs

TASKS_PER_WORKER = 3
_SAMPLE_SECONDS = 0.01


@attrs.define
class Timing:
    """Of one task."""

    marks: list[float] = attrs.Factory(list)
    """The clock before its first step, and after each."""
    cpu_seconds: float | None = None
    thread: int = 0

    @property
    def seconds(self) -> float:
        return self.marks[-1] - self.marks[0]


@attrs.define
class Usage:
    """Running totals."""

    rows: int = 0
    work_seconds: float = 0.0
    cpu_seconds: float = 0.0
    sampled_seconds: float = 0.0
    """The part of the work for which the CPU time was read."""
    held_seconds: float = 0.0
    """For which the stage kept its consumer waiting, whether for workers or for inline work."""
    startup_seconds: float = 0.0

    def since(self, earlier: "Usage") -> "Usage":
        pairs = zip(attrs.astuple(self), attrs.astuple(earlier), strict=True)
        return Usage(*(now - then for now, then in pairs))


class Observer(Protocol):
    def note_task(self, rows: int, timing: Timing, workers: int) -> None: ...

    def note_queue(self, fill: float, waited_seconds: float) -> None: ...


@attrs.define(eq=False, kw_only=True)
class WorkerSettings:
    """Who does the work of one row-by-row stage, or of several that are fused."""

    titles: list[str]
    threads: bool
    is_pure: bool
    """Whether it may have workers at all."""
    is_auto: bool
    least_workers: int
    workers: int
    chunk_rows: int | None = None
    """None leaves it to the dispatcher."""
    depth: int = TASKS_PER_WORKER
    """The tasks under way for each worker."""
    is_measured: bool = False
    row_bytes: float = 1.0
    usage: Usage = attrs.Factory(Usage)
    observer: Observer | None = None
    _unsampled_seconds: float = attrs.field(default=_SAMPLE_SECONDS, init=False)

    @property
    def title(self) -> str:
        return " + ".join(self.titles)

    def wants_sample(self) -> bool:
        """The CPU's clock is a system call, which would be much of a cheap task."""
        is_due = self._unsampled_seconds >= _SAMPLE_SECONDS
        return self.is_measured and (is_due or self.observer is not None)

    def note_task(self, rows: int, timing: Timing, *, inline: bool) -> None:
        usage, seconds = self.usage, timing.seconds
        usage.rows += rows
        usage.work_seconds += seconds
        self._unsampled_seconds += seconds
        if timing.cpu_seconds is not None:
            usage.cpu_seconds += timing.cpu_seconds
            usage.sampled_seconds += seconds
            self._unsampled_seconds = seconds
        usage.held_seconds += seconds if inline else 0.0
        if self.observer:
            self.observer.note_task(rows, timing, 0 if inline else max(1, self.workers))

    def note_queue(self, fill: float, waited_seconds: float) -> None:
        self.usage.held_seconds += waited_seconds
        if self.observer:
            self.observer.note_queue(fill, waited_seconds)


@attrs.define(eq=False)
class Buffer:
    """The queue of a `prefetch` that has a thread."""

    title: str
    depth: int
    held_seconds: float = 0.0
    times_full: int = 0
    row_bytes: float = 1.0
    observer: Observer | None = None

    def note_queue(self, fill: float, waited_seconds: float) -> None:
        self.held_seconds += waited_seconds
        if self.observer:
            self.observer.note_queue(fill, waited_seconds)
