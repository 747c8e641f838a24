"""What the profiler records of one pipeline."""

import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from time import perf_counter
from typing import Any, NamedTuple

import attrs

from orchestra.dataset._feedback.pacing import Pace
from orchestra.dataset._plan import Cursor, Node
from orchestra.dataset._rows import Rows
from orchestra.dataset._tuning.worker_settings import Buffer, Timing, WorkerSettings
from orchestra.events import RowSkipped

MOST_SPANS = 500_000


class Span(NamedTuple):
    name: str
    thread: int
    start: float
    end: float
    rows: int


class Recording:
    """What the pipelines of one `init()` share."""

    def __init__(self) -> None:
        self.is_on = False
        self.spans: list[Span] = []
        self.spans_dropped = 0

    def add_span(self, name: str, thread: int, start: float, end: float, rows: int) -> None:
        if len(self.spans) < MOST_SPANS:
            self.spans.append(Span(name, thread, start, end, rows))
        else:
            self.spans_dropped += 1


@attrs.define(eq=False)
class Meter:
    """The figures of one cursor. With *settings*, that is one stage for each of their titles."""

    node: Node
    titles: list[str]
    recording: Recording
    settings: WorkerSettings | None = None
    pace: Pace | None = None
    consumer: "Meter | None" = None
    """That of the cursor that reads this one."""
    rows: int = 0
    own_seconds: float = 0.0
    """In its `take`, but not in those of its inputs."""
    input_seconds: float = 0.0
    queue_seconds: float = 0.0
    task_rows: int = 0
    busy_seconds: defaultdict[int, float] = attrs.Factory(lambda: defaultdict(float))
    """By step, summed over its workers."""
    elapsed_seconds: defaultdict[int, float] = attrs.Factory(lambda: defaultdict(float))
    """By step, divided among its workers."""
    cpu_seconds: float = 0.0
    fills: float = 0.0
    fill_count: int = 0

    def note_task(self, rows: int, timing: Timing, workers: int) -> None:
        if not self.recording.is_on:
            return
        self.task_rows += rows
        self.cpu_seconds += timing.cpu_seconds or 0.0
        for step, title in enumerate(self.titles):
            start, end = timing.marks[step : step + 2]
            self.busy_seconds[step] += end - start
            self.elapsed_seconds[step] += (end - start) / max(1, workers)
            if workers:
                self.recording.add_span(title, timing.thread, start, end, rows)

    def note_queue(self, fill: float, waited_seconds: float) -> None:
        if self.recording.is_on:
            self.queue_seconds += waited_seconds
            self.fills += fill
            self.fill_count += 1


class Profile:
    def __init__(self, recording: Recording) -> None:
        self.meters: list[Meter] = []
        self.delivered = 0
        self.wait_seconds = 0.0
        """For which the consumer waited for rows."""
        self.seconds = 0.0
        """From the first request to the end of the latest."""
        self._recording = recording
        self._latest_end: float | None = None

    def measurer(
        self, tunables: list[WorkerSettings | Buffer], paces: Mapping[int, Pace]
    ) -> Callable[[Node, Cursor], Cursor]:
        """Return the function that wraps each cursor of a plan that is being opened."""
        meters = self.meters = []
        counts: Counter[str] = Counter()
        recording, nesting = self._recording, _Nesting()

        def measure(node: Node, cursor: Cursor) -> Cursor:
            kind = node.op if node.inputs() else "source"
            counts[kind] += 1
            meter = Meter(node, [f"{kind} {counts[kind]}"], recording, pace=paces.get(id(node)))
            for each in tunables:
                if each.observer is None:  # inputs are opened first, so it is this node's
                    each.observer = meter
                    if isinstance(each, WorkerSettings):
                        each.is_measured, meter.titles = True, list(map(_as_a_name, each.titles))
                        meter.settings = each
                    else:  # its input is read on another thread, where no take is around it
                        meters[-1].consumer = meter
            meters.append(meter)
            return _MeasuredCursor(cursor, meter, nesting)

        return measure

    def note_request(self, start: float, *, delivered: bool) -> None:
        if not self._recording.is_on:
            return
        end = perf_counter()
        self.delivered += delivered
        self.wait_seconds += end - start
        self.seconds += end - (start if self._latest_end is None else self._latest_end)
        if self._latest_end is not None:
            thread = threading.get_native_id()
            self._recording.add_span("consumer", thread, self._latest_end, start, 0)
        self._latest_end = end


def _as_a_name(title: str) -> str:
    """A step's title is made to start an error's sentence."""
    return title.replace("The ", "the ", 1) if title.startswith("The ") else title


class _Nesting(threading.local):
    """The innermost take under way on a thread, and the time of the takes that it has made."""

    meter: Meter | None = None
    seconds = 0.0


class _MeasuredCursor(Cursor):
    def __init__(self, cursor: Cursor, meter: Meter, nesting: _Nesting) -> None:
        self._cursor = cursor
        self._meter = meter
        self._name = " + ".join(meter.titles)
        self._nesting = nesting

    def take(self, count: int) -> Rows:
        meter, nesting = self._meter, self._nesting
        if not meter.recording.is_on:
            return self._cursor.take(count)
        outer, nesting.seconds = nesting.seconds, 0.0
        caller, nesting.meter = nesting.meter, meter
        meter.consumer = caller or meter.consumer
        start = perf_counter()
        try:
            rows = self._cursor.take(count)
        finally:
            nesting.meter = caller
        end = perf_counter()
        meter.rows += len(rows)
        meter.input_seconds += nesting.seconds
        meter.own_seconds += end - start - nesting.seconds
        nesting.seconds = outer + end - start
        meter.recording.add_span(self._name, threading.get_native_id(), start, end, len(rows))
        return rows

    def begin(self, pass_index: int) -> None:
        self._cursor.begin(pass_index)

    def salvaged(self) -> Rows:
        return self._cursor.salvaged()

    def skip(self, count: int) -> int:
        return self._cursor.skip(count)

    def state(self) -> dict[str, Any]:
        return self._cursor.state()

    def restore(self, pass_index: int, state: dict[str, Any]) -> None:
        self._cursor.restore(pass_index, state)

    def trailing_skips(self) -> list[RowSkipped]:
        return self._cursor.trailing_skips()

    def close(self) -> None:
        self._cursor.close()
