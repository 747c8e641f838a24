"""Internal: the arguments, the `TrainerState`, the control, and the fold of events into state."""

from orchestra.core._arguments import (
    OPERATIONAL_ARGUMENTS,
    SAVE_BEST,
    IntervalStrategy,
    TrainingArguments,
    batches_a_step,
    operational_in,
    tracker_names,
    watched_metric,
)
from orchestra.core._control import (
    TO_LOG,
    TrainerControl,
    flags_of,
    stop_at_limit,
    stop_was_requested,
)
from orchestra.core._curves import PLATEAU, Curve, settings_for
from orchestra.core._dead_names import warn_of_dead_flag, warn_of_dead_hooks
from orchestra.core._exportable import ExportableState, is_exportable, is_exportable_base
from orchestra.core._fold import Fold, Progress
from orchestra.core._run_callback import RUN_HOOKS, RunArguments, RunCallback, RunContext
from orchestra.core._state import (
    CHECKPOINT_NAME,
    FIELD_NAMES,
    TRAINER_STATE_NAME,
    TrainerState,
    is_at_limit,
    located,
    relative,
    saves_in,
    state_json,
)
from orchestra.core._watching import StateWatcher, guarding_counters

__all__ = [
    "CHECKPOINT_NAME",
    "FIELD_NAMES",
    "OPERATIONAL_ARGUMENTS",
    "PLATEAU",
    "RUN_HOOKS",
    "SAVE_BEST",
    "TO_LOG",
    "TRAINER_STATE_NAME",
    "Curve",
    "ExportableState",
    "Fold",
    "IntervalStrategy",
    "Progress",
    "RunArguments",
    "RunCallback",
    "RunContext",
    "StateWatcher",
    "TrainerControl",
    "TrainerState",
    "TrainingArguments",
    "batches_a_step",
    "flags_of",
    "guarding_counters",
    "is_at_limit",
    "is_exportable",
    "is_exportable_base",
    "located",
    "operational_in",
    "relative",
    "saves_in",
    "settings_for",
    "state_json",
    "stop_at_limit",
    "stop_was_requested",
    "tracker_names",
    "unsupported",
    "warn_of_dead_flag",
    "warn_of_dead_hooks",
    "watched_metric",
]
