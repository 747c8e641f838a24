"""`TrainerState`: where a run stands."""

import dataclasses
import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

from orchestra.codec import strict_json, to_plain

TRAINER_STATE_NAME = "trainer_state.json"
CHECKPOINT_NAME = re.compile(r"(checkpoint|resume)-([0-9]+)")


class _Watchable:
    # A slot keeps the watcher out of vars(), and so out of copies and snapshots.
    __slots__ = ("_before_write",)
    _before_write: Callable[[str], None] | None

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "log_history" and value is vars(self).get(name):  # after a +=
            return
        if before_write := getattr(self, "_before_write", None):
            before_write(name)
        object.__setattr__(self, name, value)

    def __delattr__(self, name: str) -> None:
        if getattr(self, "_before_write", None):
            raise AttributeError(f"A hook cannot delete state.{name}. Set it to None instead.")
        object.__delattr__(self, name)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)


@dataclasses.dataclass
class TrainerState(_Watchable):  # noqa: PLW1641
    """Where a run stands. It is computed from the run's events.

    A callback may write to any field but `global_step` and `epoch`. The write is journaled.

    Attributes:
        epoch: How many epochs are done, with a fraction for the one under way.
        global_step: How many steps are done.
        max_steps: How many steps the run is planned to take.
        num_train_epochs: How many epochs those steps reach into.
        logging_steps: The interval between logs, in whole steps.
        eval_steps: The interval between evaluations, in whole steps.
        save_steps: The interval between checkpoints, in whole steps.
        train_batch_size: The rows in a batch, on each rank.
        log_history: A dict for each log, with its `step` and `epoch`.
        best_metric: The best value of `metric_for_best_model` so far.
        best_global_step: The step that had it.
        best_model_checkpoint: The path of that step's checkpoint.
        stateful_callbacks: What the callbacks exported at the last save, by class name.
        is_local_process_zero: Whether this is the first rank on its machine.
        is_world_process_zero: Whether this is rank 0 of all ranks.

    The other fields are there for code that was written for Transformers. Only an adopted trainer
    fills them in.
    """

    epoch: float = 0
    global_step: int = 0
    max_steps: int = 0
    num_train_epochs: int = 0
    logging_steps: int = 500
    eval_steps: int = 500
    save_steps: int = 500
    train_batch_size: int | None = None
    log_history: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    best_metric: float | None = None
    best_global_step: int | None = None
    best_model_checkpoint: str | None = None
    stateful_callbacks: dict[str, Any] = dataclasses.field(default_factory=dict)
    num_input_tokens_seen: int = 0
    total_flos: float = 0
    is_local_process_zero: bool = True
    is_world_process_zero: bool = True
    is_hyper_param_search: bool = False
    trial_name: str | None = None
    trial_params: dict[str, Any] | None = None

    def __eq__(self, other: object) -> bool:
        """Compare the fields. NaN equals NaN, so that a state always equals its stored copy."""
        if not isinstance(other, TrainerState):
            return NotImplemented
        mine, theirs = ({name: getattr(s, name) for name in FIELD_NAMES} for s in (self, other))
        return not strict_json.differing(mine, theirs)

    def save_to_json(self, json_path: str | os.PathLike[str]) -> None:
        """Write the fields as a JSON object with sorted keys."""
        fields = {name: getattr(self, name) for name in FIELD_NAMES}
        plain = {name: to_plain(v, f"state.{name}", is_new=False) for name, v in fields.items()}
        Path(json_path).write_text(state_json(plain), encoding="utf-8")

    @classmethod
    def load_from_json(cls, json_path: str | os.PathLike[str]) -> Self:
        """Read what `save_to_json` wrote, or a checkpoint's `trainer_state.json`."""
        fields = json.loads(Path(json_path).read_text(encoding="utf-8"))
        state = cls(**{name: fields[name] for name in FIELD_NAMES if name in fields})
        checkpoint = Path(json_path).parent
        if CHECKPOINT_NAME.fullmatch(checkpoint.name):
            best = state.best_model_checkpoint
            state.best_model_checkpoint = located(best, os.fspath(checkpoint.parent))
        return state


FIELD_NAMES = tuple(field.name for field in dataclasses.fields(TrainerState))


def is_at_limit(state: TrainerState) -> bool:
    """Tell whether `max_steps` is reached. It is -1 for a run that only its epochs end."""
    return 0 <= state.max_steps <= state.global_step


def state_json(fields: dict[str, Any]) -> str:
    declared = {name: fields[name] for name in FIELD_NAMES}
    return json.dumps(declared, indent=2, sort_keys=True) + "\n"


def saves_in(run_folder: Path) -> list[Path]:
    """Return the saves by step, a step's `resume-` save after its checkpoint."""
    named = ((CHECKPOINT_NAME.fullmatch(path.name), path) for path in run_folder.iterdir())
    found = sorted((int(match[2]), path) for match, path in named if match and path.is_dir())
    return [path for _, path in found]


def located(stored: str | None, run_folder: str) -> str | None:
    """Return the path of a checkpoint that is stored by its name alone."""
    is_name = stored is not None and CHECKPOINT_NAME.fullmatch(stored)
    return os.path.join(run_folder, stored) if stored and is_name else stored


def relative(path: str | None, run_folder: str) -> str | None:
    """Return the name to store for a checkpoint of *run_folder*, so that the folder can move."""
    if path is None:
        return None
    name = Path(path).name
    inside = Path(path).absolute().parent == Path(run_folder).absolute()
    return name if inside and CHECKPOINT_NAME.fullmatch(name) else os.fspath(path)
