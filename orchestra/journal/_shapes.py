"""What a line has to look like. A checksum shows only that it is as somebody wrote it."""

from collections.abc import Callable
from functools import cache
from typing import Annotated, Any, TypedDict

import attrs
import msgspec
from msgspec import Meta

from orchestra import events
from orchestra.core import CHECKPOINT_NAME, FIELD_NAMES, Progress
from orchestra.disk.untrusted import Count
from orchestra.events.internal import STEP_LINE_KIND, class_of, is_builtin
from orchestra.journal._step_line import BATCH, END, MARKS

_Time = Annotated[float, Meta(ge=0, le=1e11)]
_Position = Annotated[int, Meta(ge=0)]
_SaveName = Annotated[str, Meta(pattern=rf"\A{CHECKPOINT_NAME.pattern}\Z", max_length=32)]
_LETTERS = BATCH + "".join(MARKS.values())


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


class _Batch(msgspec.Struct, array_like=True, forbid_unknown_fields=True, gc=False):
    first: _Position
    count: Count
    positions: list[_Position] = []


class _StepPart(msgspec.Struct, gc=False):
    step: Count | None
    order: str
    batches: list[_Batch]
    epoch: float | None = None
    loss: float | None = None
    learning_rate: float | None = None
    grad_norm: float | msgspec.UnsetType | None = msgspec.UNSET


class _StepLine(msgspec.Struct, gc=False):
    seq: Count
    time: _Time
    data: _StepPart


class _EventLine(msgspec.Struct, gc=False):
    seq: Count
    time: _Time
    kind: str
    version: Annotated[int, Meta(ge=1)]
    data: dict[str, Any]


# Where a reader needs more, or a run gives less, than the event's annotation says.
_FIELD_TYPES: dict[tuple[type, str], Any] = {
    (events.SourcesDescribed, "sources"): list[_Source],
    (events.CheckpointCommitted, "name"): _SaveName,
    (events.CheckpointDeleted, "name"): _SaveName,
    (events.SaveBegan, "best_checkpoint"): _SaveName | None,
    (events.BestImproved, "value"): float | bool,
    (events.Logged, "source"): str,
    (events.KnobSet, "from_batch"): Count,
    # It repeats the state's fields, to which callbacks write.
    **{(events.TrainResumed, name): Any for name in events.TrainBegan.__annotations__},
}


def check_line(record: Any) -> None:
    """Raise ValueError unless this is a step line or an event. A user's may have any fields."""
    if record["kind"] == STEP_LINE_KIND:
        _check_step(msgspec.convert(record, _StepLine).data)
        return
    line = msgspec.convert(record, _EventLine)
    cls: Any = class_of(line.kind)
    if cls is not None and line.version == cls.version and is_builtin(cls):
        msgspec.convert(line.data, _shape_of(cls))
        if further_check := _FURTHER_CHECKS.get(cls):
            further_check(line.data)


def check_snapshot(snapshot: Any) -> None:
    """Raise ValueError unless a fold can go on from it."""
    planned = msgspec.convert(snapshot, _Snapshot)["progress"].planned
    msgspec.convert(planned, events.TrainBegan)
    if lacking := set(FIELD_NAMES) - snapshot["state"].keys():
        raise ValueError(f"its state lacks {min(lacking)}")


def _check_step(data: _StepPart) -> None:
    order = data.order
    rest = order.lstrip(_LETTERS)
    if not order or rest not in ("", END) or order.count(BATCH) != len(data.batches):
        raise ValueError("its order does not fit its batches")
    if data.step is None and order.strip(BATCH):
        raise ValueError("it lacks its step")
    if rest and (
        None in (data.epoch, data.loss, data.learning_rate) or data.grad_norm is msgspec.UNSET
    ):
        raise ValueError("it lacks a part of the step's result")


def _check_write(data: dict[str, Any]) -> None:
    if data["name"] in ("global_step", "epoch", "log_history"):
        raise ValueError(f"no callback can write {data['name']} in this way")
    msgspec.convert(data["value"], _State.__annotations__.get(data["name"], Any))


_FURTHER_CHECKS: dict[type, Callable[[dict[str, Any]], None]] = {
    events.StateRestored: lambda data: check_snapshot(data["snapshot"]),
    events.StateWritten: _check_write,
}


@cache
def _shape_of(cls: Any) -> Any:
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
