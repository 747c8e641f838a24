"""Internal: `LiveRun`, which starts, saves, stops and resumes a run. Begin with `_live_run`."""

from orchestra.lifecycle._batch_rows import batch_rows
from orchestra.lifecycle._best import judge, watched_value
from orchestra.lifecycle._builtin_parts import CallbackStates, set_seed
from orchestra.lifecycle._check import listed
from orchestra.lifecycle._found_state import Found
from orchestra.lifecycle._live_run import LiveRun
from orchestra.lifecycle._own_loop.hazards import warn_of_rearranged_buckets
from orchestra.lifecycle._own_loop.loop import OwnLoop
from orchestra.lifecycle._part import Draft, Driver, Part, StepOrders
from orchestra.lifecycle._provenance import sources_described
from orchestra.lifecycle._rates import has_rates, scaled_rates
from orchestra.lifecycle._redo import through_fork_point
from orchestra.lifecycle._resume import Resume
from orchestra.lifecycle._revisit import Arrived, Revisit, Visit
from orchestra.lifecycle._signals import Interruption
from orchestra.lifecycle._start import AUTO, ResumeRequest
from orchestra.lifecycle._stopwatch import speed_metrics
from orchestra.lifecycle._user_parts import UserParts

__all__ = [
    "AUTO",
    "Arrived",
    "CallbackStates",
    "Draft",
    "Driver",
    "Found",
    "Interruption",
    "LiveRun",
    "OwnLoop",
    "Part",
    "Resume",
    "ResumeRequest",
    "Revisit",
    "StepOrders",
    "UserParts",
    "Visit",
    "batch_rows",
    "has_rates",
    "judge",
    "listed",
    "scaled_rates",
    "set_seed",
    "sources_described",
    "speed_metrics",
    "through_fork_point",
    "warn_of_rearranged_buckets",
    "watched_value",
]
