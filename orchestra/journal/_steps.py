"""Reads every finished step of a history, several times as fast as its events."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec

from orchestra.journal._history import History
from orchestra.journal._lines import is_sealed
from orchestra.journal._skimming import NOT_IN_STEP_LINES
from orchestra.journal._step_line import BEGIN, END


class Step(NamedTuple):
    step: int
    loss: float
    learning_rate: float
    grad_norm: float | None
    time: float
    segment: int
    batches: list[list[Any]]
    """For each batch: `first`, `count`, and `positions` if it has those."""


class _NonFinite(msgspec.Struct, gc=False):
    text: str = msgspec.field(name="$float")


class StepData(msgspec.Struct, gc=False):
    """What readers take of a step's line, finished or not. The batches cost time to decode."""

    step: int | None
    order: str
    loss: float | _NonFinite = 0.0
    learning_rate: float | _NonFinite = 0.0
    grad_norm: float | _NonFinite | None = None


class StepLine(msgspec.Struct, gc=False):
    seq: int
    time: float
    data: StepData


class _DataWithBatches(StepData, kw_only=True, gc=False):
    batches: list[list[Any]]


class _LineWithBatches(StepLine, gc=False):
    data: _DataWithBatches


_decode = msgspec.json.Decoder(_LineWithBatches).decode


def steps_of(history: History) -> Iterator[Step]:
    fetched: list[list[Any]] = []
    in_step: list[list[Any]] = []
    for segment in history.segments:
        for block_offset, block in segment.blocks():
            offset = block_offset
            for text in block.splitlines(keepends=True):
                offset += len(text)
                if NOT_IN_STEP_LINES in text:
                    continue
                try:
                    if not is_sealed(text):
                        raise ValueError("its checksum does not match")
                    data = (line := _decode(text)).data
                except ValueError as error:
                    raise segment.damage(offset - len(text), error) from error
                fetched += data.batches
                if BEGIN in data.order:  # a step's batches are all fetched before it begins
                    in_step, fetched = fetched, []
                if data.order[-1:] == END and data.step is not None:
                    loss, rate, norm = map(_float, (data.loss, data.learning_rate, data.grad_norm))
                    yield Step(data.step, loss, rate, norm, line.time, segment.number, in_step)


def _float(stored: Any) -> Any:
    return float(stored.text) if type(stored) is _NonFinite else stored
