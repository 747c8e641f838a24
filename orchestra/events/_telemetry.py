"""Measurements, and what was changed because of them. None of this is part of a history."""

from typing import Any

from orchestra.events._base import Event, builtin


class TelemetryEvent(Event):
    """The base of the events that depend on a clock."""

    __slots__ = ()


@builtin("telemetry.time_spent", operational=True)
class TimeSpent(TelemetryEvent):
    """This attempt's loop has run for *seconds* so far, and taken *steps*.

    *data_wait_share* is the part of that time in which it waited for batches.
    """

    steps: int
    seconds: float
    data_wait_seconds: float
    data_wait_share: float


@builtin("telemetry.save_interval_chosen", operational=True)
class SaveIntervalChosen(TelemetryEvent):
    """Under `save_every_seconds="auto"`, the next timed save comes in *seconds*.

    A save holds training up for *save_cost* seconds. All the run's attempts together have lasted
    *run_seconds*, and *kills* of them were killed or crashed.
    """

    seconds: float
    save_cost: float
    kills: int
    run_seconds: float


@builtin("telemetry.stage_tuned", operational=True)
class StageTuned(TelemetryEvent):
    """Autotune changed a *setting* of *stage*: "workers", "chunk_rows" or "depth"."""

    stage: str
    setting: str
    old: int | None
    new: int | None
    reason: str


@builtin("telemetry.pipeline_profiled", operational=True)
class PipelineProfiled(TelemetryEvent):
    """A pipeline that owned the profiler has ended. *stages* has the rows of its summary."""

    stages: list[dict[str, Any]]
    data_wait_share: float
    verdict: str
