"""What an event has to look like. A checksum shows only that it is as somebody wrote it."""

from functools import cache
from typing import Annotated, Any, TypedDict

import attrs
import msgspec
from msgspec import Meta

from orchestra import events
from orchestra.core import CHECKPOINT_NAME, FIELD_NAMES, Progress
from orchestra.disk.untrusted import Count
from orchestra.events.internal import class_of, is_builtin

_SaveName = Annotated[str, Meta(pattern=rf"\A{CHECKPOINT_NAME.pattern}\Z", max_length=32)]


class _State(TypedDict):
    """A callback may write anything to the other fields, and training goes on."""

    global_step: Count
    epoch: float
    max_steps: float
    num_train_epochs: float
    logging_steps: float | None
    eval_steps: float | None
    save_steps: float | None
    log_history: list[Any]
    best_model_checkpoint: str | None


class _Snapshot(TypedDict):
    state: _State
    progress: Progress


class _Source(TypedDict):
    size: Count
    stride: Annotated[int, Meta(ge=1, lt=1 << 62)]
    seed: int | None
    subsets: list[tuple[Count, Count, Count, int | None]]
    shard: tuple[Annotated[int, Meta(ge=1, lt=1 << 62)], Count]
    unit: str
    names: str | None
    rows_are_files: bool


# Where a reader needs more, or a run gives less, than the event's annotation says.
_FIELD_TYPES: dict[tuple[type, str], Any] = {
    (events.SourcesDescribed, "sources"): list[_Source],
    (events.CheckpointCommitted, "name"): _SaveName,
    (events.CheckpointDeleted, "name"): _SaveName,
    (events.SaveBegan, "best_checkpoint"): _SaveName | None,
    (events.BestImproved, "value"): float | bool,
    (events.Logged, "source"): str,
    (events.KnobSet, "from_batch"): Count,
    (events.ResumeChecked, "step"): Count | None,
    # It repeats the state's fields, to which callbacks write.
    **{(events.TrainResumed, name): Any for name in events.TrainBegan.__annotations__},
}


def check_event(kind: str, version: int, data: dict[str, Any]) -> None:
    """Raise ValueError unless a built-in event has its fields. A user's may have any."""
    cls: Any = class_of(kind)
    if cls is None or version != cls.version or not is_builtin(cls):
        return
    msgspec.convert(data, shape_of(cls))
    if cls is events.StateRestored:
        check_snapshot(data["snapshot"])
    elif cls is events.StateWritten:
        _check_write(data)


def check_snapshot(snapshot: Any) -> None:
    """Raise ValueError unless a fold can go on from it."""
    planned = msgspec.convert(snapshot, _Snapshot)["progress"].planned
    msgspec.convert(planned, events.TrainBegan)
    if lacking := set(FIELD_NAMES) - snapshot["state"].keys():
        raise ValueError(f"its state lacks {min(lacking)}")


def _check_write(data: dict[str, Any]) -> None:
    if data["name"] in ("global_step", "epoch", "log_history"):
        raise ValueError(f"no callback can write {data['name']} in this way")
    msgspec.convert(data["value"], _State.__annotations__.get(data["name"], Any))


@cache
def shape_of(cls: Any) -> Any:
    fields = [
        (
            field.alias,
            _FIELD_TYPES.get((cls, field.name), Count if field.name == "step" else field.type),
            msgspec.NODEFAULT if field.default is attrs.NOTHING else None,
        )
        for field in attrs.fields(cls)
    ]
    return msgspec.defstruct(
        cls.__name__, fields, kw_only=True, forbid_unknown_fields=True, gc=False
    )
