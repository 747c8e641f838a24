"""What autotune makes of one stage's figures. It reads no clock and changes nothing."""

import math
from typing import NamedTuple

import attrs

from orchestra.dataset._tuning.worker_settings import Buffer, Usage, WorkerSettings

# A stage that keeps its consumer waiting for less of the time than this is left alone.
HOLDS_UP = 0.03
_TASK_SECONDS = 0.04
_TASKS_A_SECOND = 400
MOST_CHUNK_ROWS = 2048
# Handing a cheaper row to a worker and back costs more than it saves.
LEAST_ROW_SECONDS = 30e-6
_MOST_WAITING_WORKERS = 32
_MOST_DEPTH = 12
_MOST_PREFETCH_DEPTH = 4096
_HEADROOM = 1.5


class Proposal(NamedTuple):
    setting: str
    value: int | None
    reason: str


@attrs.frozen(kw_only=True)
class Window:
    """One stage between two reviews."""

    seconds: float
    usage: Usage
    cpu_share: float
    """How much of a core one of its workers uses."""
    cores: float
    """Those that the other stages leave."""
    memory: int

    @property
    def held_share(self) -> float:
        return self.usage.held_seconds / self.seconds

    @property
    def row_seconds(self) -> float:
        return max(self.usage.work_seconds / self.usage.rows, 1e-9)

    @property
    def workers_needed(self) -> float:
        """To keep up with a consumer that never had to wait."""
        free_seconds = max(self.seconds - self.usage.held_seconds, 1e-9)
        return _HEADROOM * self.usage.work_seconds / free_seconds


def task_seconds(workers: int) -> float:
    """Each task costs the consumer some time, so many workers need longer ones."""
    return max(_TASK_SECONDS, workers / _TASKS_A_SECOND)


def stays_inline(settings: WorkerSettings, window: Window) -> bool:
    return not settings.workers and window.row_seconds < LEAST_ROW_SECONDS


def more_workers(settings: WorkerSettings, window: Window) -> Proposal | None:
    if window.held_share < HOLDS_UP or window.row_seconds < LEAST_ROW_SECONDS:
        return None
    # A worker that mostly waits, for a disk or a network, takes only part of a core.
    fitting = window.cores / max(window.cpu_share, 1e-3)
    fitting = min(round(fitting), max(math.floor(window.cores), _MOST_WAITING_WORKERS))
    in_memory = int(window.memory / (2 * settings.row_bytes))
    wanted = min(math.ceil(window.workers_needed), fitting, in_memory)
    wanted = min(wanted, max(8, math.floor(window.cores), 4 * settings.workers))
    if wanted <= settings.workers or fitting < 2:
        return None
    return Proposal(
        "workers",
        wanted,
        f"it held up its consumer for {window.held_share:.0%} of the time, a row takes "
        f"{_row_time(window)} at {window.cpu_share:.0%} of a core, and "
        f"{window.cores:.1f} cores are free",
    )


def surplus_workers(settings: WorkerSettings, window: Window) -> Proposal | None:
    cores = math.ceil(window.cores)
    if settings.workers * window.cpu_share > 2 * cores:
        return Proposal("workers", cores, f"its workers queue for {window.cores:.1f} cores")
    if settings.workers > settings.least_workers and window.row_seconds < LEAST_ROW_SECONDS / 2:
        reason = f"a row takes {_row_time(window)}, less than it takes to hand it over"
        return Proposal("workers", settings.least_workers, reason)
    return None


def idle_workers(settings: WorkerSettings, window: Window) -> Proposal | None:
    wanted = max(1, math.ceil(2 * window.workers_needed))
    if window.held_share < HOLDS_UP and wanted <= settings.workers // 2:
        busy = window.usage.work_seconds / (settings.workers * window.seconds)
        return Proposal("workers", wanted, f"its workers were busy for {busy:.0%} of the time")
    return None


def chunk_rows(settings: WorkerSettings, window: Window) -> Proposal | None:
    if not settings.workers:
        return None
    in_memory = window.memory / (2 * settings.row_bytes * (settings.workers + 1))
    wanted = max(
        1, int(min(task_seconds(settings.workers) / window.row_seconds, in_memory, MOST_CHUNK_ROWS))
    )
    if settings.chunk_rows and 0.5 < wanted / settings.chunk_rows < 2:
        return None
    reason = f"a row takes {_row_time(window)} and {settings.row_bytes:,.0f} bytes"
    return Proposal("chunk_rows", wanted, reason)


def deeper_queue(settings: WorkerSettings, window: Window) -> Proposal | None:
    if not settings.workers or window.held_share < 3 * HOLDS_UP or settings.depth >= _MOST_DEPTH:
        return None
    busy = window.usage.work_seconds / (settings.workers * window.seconds)
    queued_bytes = (
        2 * settings.depth * settings.workers * (settings.chunk_rows or 1) * settings.row_bytes
    )
    if busy > 0.7 or queued_bytes > window.memory:
        return None
    reason = f"it held up its consumer while its workers were idle for {1 - busy:.0%} of the time"
    return Proposal("depth", 2 * settings.depth, reason)


def deeper_prefetch(buffer: Buffer, held_share: float, memory: int) -> Proposal | None:
    """A queue that is both full and empty at times is too short for its bursts."""
    wanted = min(2 * buffer.depth, int(memory / buffer.row_bytes), _MOST_PREFETCH_DEPTH)
    if held_share < HOLDS_UP or not buffer.times_full or wanted <= buffer.depth:
        return None
    reason = f"it was empty for {held_share:.0%} of the time, and full {buffer.times_full} times"
    return Proposal("depth", wanted, reason)


def _row_time(window: Window) -> str:
    return f"{window.row_seconds * 1e3:.3g} ms"
