"""A TensorBoard event file that shows each tag once for each step.

TensorBoard's own writer is not used: it has a thread, and cannot replace a file atomically.
"""

import os
import re
import struct
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from orchestra.disk import durable
from orchestra.integrations._file_tracker import replacing
from orchestra.integrations._points import Row, Rows, Value, same
from orchestra.support import require

_NAME = re.compile(r"events\.out\.tfevents\.([0-9]+)\.orchestra-(.+)")
_FRAME_HEAD = struct.Struct("<QI")
_CHECKSUM_BYTES = 4


class Found(NamedTuple):
    number: int
    run: str
    path: Path


def event_files(folder: Path) -> list[Found]:
    """Return the event files that Orchestra wrote in *folder*, oldest first."""
    named = ((_NAME.fullmatch(path.name), path) for path in folder.glob("events.*"))
    return sorted(Found(int(name[1]), name[2], path) for name, path in named if name)


class EventFile:
    """Replaces the event file of *run* in *folder* with *rows*, and can then add to it."""

    def __init__(self, folder: Path, run: str, rows: Rows) -> None:
        self._events = _tensorboard("compat.proto.event_pb2")
        self._writer = _tensorboard("summary.writer.record_writer").RecordWriter
        folder.mkdir(parents=True, exist_ok=True)
        found = event_files(folder)
        older = [each.path for each in found if each.run == run]
        # The history has no times, so that of each step's first log is taken over.
        times: dict[int, float] = {}
        for event in (each for path in older for each in self._summaries(path)):
            times.setdefault(event.step, event.wall_time)
        # A running TensorBoard keeps its place in a file, and moves on only to a later name.
        number = max([int(time.time()), *(each.number + 1 for each in found)])
        self.path = folder / f"events.out.tfevents.{number}.orchestra-{run}"
        with replacing(self.path, ".partial") as file:
            self._write(file, file_version="brain.Event:2")
            self._forget_from(file, 0)
            for step, row in rows.items():
                self._write_row(file, step, row, times.get(step))
        for path in older:
            # Emptied first, since a reader that is at a deleted file never gets to the next.
            if path.stat().st_size:
                os.truncate(path, 0)
            else:
                durable.discard(path)

    def put(self, step: int, row: Row, replaced: Row) -> bool:
        with self.path.open("ab") as file:
            if all(same(value, row[tag]) for tag, value in replaced.items()):
                self._write_row(file, step, {tag: row[tag] for tag in row if tag not in replaced})
            else:
                self._forget_from(file, step)
                self._write_row(file, step, row)
        return True

    def _forget_from(self, file: BinaryIO, step: int) -> None:
        """Make readers drop what they have read of *step* and later steps."""
        self._write(file, step=step, session_log={"status": self._events.SessionLog.START})

    def _write_row(self, file: BinaryIO, step: int, row: Row, when: float | None = None) -> None:
        values = [_summary_value(tag, value) for tag, value in row.items()]
        self._write(file, when, step=step, summary={"value": values})

    def _write(self, file: BinaryIO, when: float | None = None, **fields: Any) -> None:
        event = self._events.Event(wall_time=when or time.time(), **fields)
        self._writer(file).write(event.SerializeToString())

    def _summaries(self, path: Path) -> Iterator[Any]:
        """Read up to any damage. The library's reader would import TensorFlow if it is there."""
        data, at = path.read_bytes(), 0
        torn = require("google.protobuf.message", extra="tensorboard", needed_by="TensorBoard")
        with suppress(struct.error, torn.DecodeError):
            while at < len(data):
                start = at + _FRAME_HEAD.size
                end = start + _FRAME_HEAD.unpack_from(data, at)[0]
                event = self._events.Event.FromString(data[start:end])
                if event.HasField("summary"):
                    yield event
                at = end + _CHECKSUM_BYTES


def _summary_value(tag: str, value: Value) -> dict[str, Any]:
    if not isinstance(value, str):
        return {"tag": tag, "simple_value": float(value)}
    # A tag belongs to one plugin, and a key may hold a number in one log and text in the next.
    return {
        "tag": f"{tag}/text_summary",
        "metadata": {"plugin_data": {"plugin_name": "text"}},
        "tensor": {"dtype": "DT_STRING", "string_val": [value.encode()]},
    }


def _tensorboard(module: str) -> Any:
    return require(f"tensorboard.{module}", extra="tensorboard", needed_by="Writing event files")
