"""Appends one attempt's events to a new segment."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from time import time
from typing import Any

import attrs
import xxhash

from orchestra import events
from orchestra.codec import Deferred, strict_json
from orchestra.disk import durable
from orchestra.events.internal import SEGMENT_KIND, STEP_LINE_KIND
from orchestra.journal import _endings
from orchestra.journal._lines import fields_of, seal
from orchestra.journal._segments import Bookmark, Span, segment_numbers, segment_path
from orchestra.journal._step_line import BATCH, END, MARKS, UPDATE, StepLine, StepPart


@attrs.frozen(kw_only=True)
class Opening:
    """How a new segment begins: after the spans that it *follows*, at event number *seq*."""

    run: str
    origin: str
    follows: tuple[Span, ...] = ()
    seq: int = 0
    snapshot: dict[str, Any] | None = None
    format: int = 1


class JournalWriter:
    """Numbers events and writes them. Each line goes straight to the operating system."""

    digests: tuple[int | None, int | None] = None, None
    """Those of the batches and of the weights, for the line of the step that ends next."""

    def __init__(self, run_folder: Path, opening: Opening) -> None:
        taken = [*segment_numbers(run_folder), *(span.segment for span in opening.follows)]
        self.attempt = max([*taken, *_endings.known(run_folder)], default=0) + 1
        self._path = segment_path(run_folder, self.attempt)
        self._opening = opening
        self._seq = opening.seq
        self._size = 0
        self._digest = xxhash.xxh3_64()
        self._muted = False
        self._broken = False
        # The step line in the making.
        self._order = ""
        self._batches: list[Any] = []
        self._step: int | None = None
        self._update_is_recorded = False
        self._awaited: StepLine | None = None
        """A finished step whose loss is still on its device. It is written before anything else."""
        with durable.writing(self._path):
            self._create()

    def record(self, event: Any) -> None:
        if self._muted and not event.operational:
            return
        cls = type(event)
        if cls is events.BatchDelivered:
            self._order += BATCH
            batch = (event.first, event.count, event.positions)
            self._batches.append(batch[:2] if event.positions is None else batch)
        elif cls in MARKS or cls is events.StepEnded:
            if self._step != event.step:
                if self._step is not None:
                    self._flush()
                self._step = event.step
            if cls is events.StepEnded:
                self._end_step(event)
            else:
                self._order += MARKS[cls]
                self._update_is_recorded = MARKS[cls] in UPDATE
        else:
            fields = fields_of(event)
            self._flush()
            line = {"kind": event.kind, "version": event.version, "time": time(), "data": fields}
            self._append(strict_json.encode({"seq": self._seq, **line}), 1)

    @contextmanager
    def muted(self) -> Iterator[None]:
        """Leave the block's events out of the history."""
        self._muted = True
        try:
            yield
        finally:
            self._muted = False

    def bookmark(self) -> Bookmark:
        """Return the place that the journal has reached."""
        self._flush()
        span = Span(self.attempt, self._seq, self._size, self._digest.hexdigest())
        return Bookmark(self._opening.origin, (*self._opening.follows, span))

    def sync(self, bookmark: Bookmark | None = None) -> None:
        """Put everything so far on the disk. Given how far that is, any thread may call this."""
        span = (bookmark or self.bookmark()).spans[-1]
        with durable.writing(self._path):
            durable.sync(self._path, span.size, span.checksum)

    def note_endings(self, *, is_live: bool) -> None:
        _endings.note(self._path.parent.parent, live=self.attempt if is_live else None)

    def close(self) -> None:
        os.close(self._descriptor)

    def _create(self) -> None:
        """Make the segment appear whole with its header, since that supersedes older events."""
        opening = self._opening
        header = {
            "run": opening.run,
            "origin": opening.origin,
            "follows": [[span.segment, span.end] for span in opening.follows],
            "snapshot": opening.snapshot is not None,
        }
        line = {"format": opening.format, "seq": self._seq, "kind": SEGMENT_KIND, "time": time()}
        durable.make_folder(self._path.parent, durably=False)
        durable.sync(self._path.parent.parent)
        with durable.scratch(self._path.with_name(".opening")) as aside:
            self._descriptor = durable.create(aside)
            try:
                self._append(strict_json.encode({**line, "data": header}), 1)
                if opening.snapshot is not None:
                    self.record(events.StateRestored(snapshot=opening.snapshot))
                durable.sync(aside, self._size, self._digest.hexdigest())
                durable.rename(aside, self._path)
            except BaseException:
                self.close()
                raise

    def _end_step(self, event: events.StepEnded) -> None:
        loss, rate, norm = event.loss, event.learning_rate, event.grad_norm
        order = self._order + (END if self._update_is_recorded else UPDATE + END)
        data = StepPart(
            event.step, order, self._batches, event.epoch, loss, rate, norm, *self.digests
        )
        self._order, self._batches, self._step = "", [], None
        if self._awaited:
            self._write_awaited()
        line = StepLine(self._seq, STEP_LINE_KIND, time(), data)
        if isinstance(loss, Deferred) or isinstance(norm, Deferred):
            self._awaited = line
        else:
            self._write_step(line, data)

    def _write_awaited(self) -> None:
        line, self._awaited = self._awaited, None
        assert line is not None
        data: Any = line.data
        data.loss = None if data.loss is None else float(data.loss)
        data.grad_norm = None if data.grad_norm is None else float(data.grad_norm)
        self._write_step(line, data)

    def _write_step(self, line: StepLine, data: StepPart) -> None:
        is_finite = math.isfinite(
            (data.loss or 0) + (data.learning_rate or 0) + (data.grad_norm or 0)
        )
        self._append(
            (strict_json.encode_finite if is_finite else strict_json.encode)(line), len(data.order)
        )

    def _flush(self) -> None:
        if self._awaited:
            self._write_awaited()
        if self._order:
            data = StepPart(self._step, self._order, self._batches)
            line = StepLine(self._seq, STEP_LINE_KIND, time(), data)
            self._order, self._batches, self._step = "", [], None
            self._append(strict_json.encode_finite(line), len(data.order))

    def _append(self, json_object: bytes, event_count: int) -> None:
        # After a write that failed or was interrupted, one more line would make a torn tail,
        # which is normal, into damage.
        if self._broken:
            raise durable.write_error(self._path, OSError("an earlier write did not finish"))
        line = seal(json_object)
        self._broken = True
        try:
            durable.append(self._path, self._descriptor, line)
        except OSError as error:
            raise durable.write_error(self._path, error) from error
        self._digest.update(line)
        self._size += len(line)
        self._seq += event_count
        self._broken = False
