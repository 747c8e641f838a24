"""What the dataset engine publishes."""

from typing import Any

import attrs

from orchestra.events._base import Event, builtin
from orchestra.events._comparing import comparable


class DataEvent(Event):
    """The base of what the dataset engine publishes."""

    __slots__ = ()


@builtin("data.pipeline_started")
class PipelineStarted(DataEvent):
    """An iterator starts on *plan*, which describes each stage from the source on.

    *knobs* has the first value of each of its knobs.
    """

    plan: list[dict[str, Any]]
    seed: int
    knobs: dict[str, Any] = attrs.field(factory=dict, eq=comparable)


@builtin("data.epoch_began")
class DataEpochBegan(DataEvent):
    """The first row of an epoch was asked for. *index* counts from 0."""

    index: int


@builtin("data.batch_delivered")
class BatchDelivered(DataEvent):
    """The consumer got one batch (or one row, from a plan without batches).

    It was made of *count* source rows, at the source positions from *first* on. Where those are
    not consecutive, *positions* lists them. `Run.rows` maps them to rows.
    """

    first: int
    count: int
    positions: tuple[int, ...] | None = None


@builtin("data.row_skipped")
class RowSkipped(DataEvent):
    """Under `on_error="skip"`, *stage* left out *row*, because of *error*.

    It is published just before the batch that holds the next row that the stage kept.
    """

    stage: str
    row: str
    error: str


@builtin("data.epoch_ended")
class DataEpochEnded(DataEvent):
    """The consumer asked for a row, and the epoch had no more."""

    index: int


@builtin("data.knob_set")
class KnobSet(DataEvent):
    """The knob *name* has *value* from a batch on. Batches count from 1, across epochs."""

    name: str
    value: Any = attrs.field(eq=comparable)
    from_batch: int
