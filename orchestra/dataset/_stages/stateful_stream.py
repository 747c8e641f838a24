"""Resumes a stream through its own `state_dict` and `load_state_dict`.

That calls `__iter__` in the middle of a pass. If it is a generator function, what it draws first
can't be told from what the next row draws. Such a stream is read again from an earlier place.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from itertools import chain, islice
from typing import TYPE_CHECKING, Any

import attrs

from orchestra.codec.arrays import fingerprint
from orchestra.codec.packing import pack, unpack
from orchestra.dataset._context import Context
from orchestra.dataset._epoch_takers import engine_at_work
from orchestra.dataset._global_rng import ROW_BLOCK
from orchestra.dataset._replay_buffer import stream_changed
from orchestra.dataset._stages.stream_cursor import StreamCursor, row_digest
from orchestra.errors import PipelineError
from orchestra.support import logger

if TYPE_CHECKING:
    from orchestra.dataset._stages.stream import StreamSource

_LANDMARK_SPACING = 16 * ROW_BLOCK
_ROWS_TRIED = 8

Place = dict[str, Any]
"""An `offset`, the stream's `own` state there, and any `draws` and `generators`."""


@attrs.define
class Use:
    """Who is reading a stream that keeps its own place, which all its iterators share."""

    reader: object = None
    rewind: Any = None
    """In the middle of a pass: the state that undoes it."""


class StatefulCursor(StreamCursor):
    def __init__(self, node: "StreamSource", context: Context) -> None:
        super().__init__(node, context)
        self._use = node.use
        self._token = object()
        self._pass_start: Place = {"own": None}
        self._draws_at_start = False
        """Whether anything was drawn up to the pass's first row. Else the next two are not kept."""
        self._landmarks: list[Place] = []
        self._last_row: str | None = None

    def begin(self, pass_index: int) -> None:
        super().begin(pass_index)
        if self._use.rewind is not None or self._is_frozen:
            self._own.restore({})
        with self._aside():
            # Some streams go on from where a pass was left and some start over, and a loaded state
            # blurs the two. Rewinding makes a resumed run and an unbroken one agree for both.
            if self._use.rewind is not None:
                self._stream.load_state_dict(unpack(self._use.rewind))
            if self._teller.has_inner_takers:  # a state_dict() may be what starts the pass
                self._teller.tell(pass_index)
            self._pass_start = self._place(0)
            self._draws_at_start = self._global_rng.has_drawn(0)
        self._landmarks, self._last_row = [], None
        self._note_use()

    def state(self) -> dict[str, Any]:
        self._check_use()
        with self._aside():
            state = self._place(self._offset)
        # Before its first pass, this cursor's place is not where another one left the stream.
        if self._pass_start["own"] is None and self._use.rewind is not None:
            state["own"] = self._use.rewind
        state["draws"] = {} if self._ended else self._global_rng.state(self._offset)
        state.update(ended=self._ended, own_at_pass_start=self._pass_start["own"])
        if self._draws_at_start:
            usable = [at for at in self._landmarks if at["offset"] + ROW_BLOCK < self._offset]
            state.update(landmarks=usable[-1:], last_row=self._last_row)
            state["generators_at_pass_start"] = self._pass_start.get("generators", {})
        return state

    def restore(self, pass_index: int, state: dict[str, Any]) -> None:
        if "own" not in state:
            raise stream_changed("it had no state_dict() when the position was saved")
        self._pass, self._draws_at_start = pass_index, "landmarks" in state
        generators = state.get("generators_at_pass_start", {})
        start = {"offset": 0, "own": state["own_at_pass_start"], "generators": generators}
        self._pass_start = start
        is_doubtful = self._draws_at_start and state["offset"] and not state["ended"]
        if state.get("generators", {}).keys() - self._own.keys.keys() and start["own"] is not None:
            self._go_to(start)
            self._tried(1)  # the stream makes those for its first row
        if not (is_doubtful and self._restart_shows() and self._replay(state)):
            self._go_to(state)
        self._landmarks, self._last_row = [*state.get("landmarks", ())], state.get("last_row")

    def _restart_shows(self) -> bool:
        """Try out whether a restart after the pass's first row changes the next few."""
        trials = []
        for restarts in (False, False, True):
            self._go_to(self._pass_start)
            self._tried(1)
            if restarts:
                self._go_to(self.state())
            trials.append(self._tried(_ROWS_TRIED))
        return trials[0] == trials[1] != trials[2]

    def _tried(self, count: int) -> object:
        with suppress(PipelineError):
            rows = fingerprint(self.take(count).columns)
            return rows, self._global_rng.state(self._offset), self._own.state()
        return None

    def _replay(self, state: dict[str, Any]) -> bool:
        """Read up to the saved place from a landmark, or else from the start. Tell if it worked."""
        for place in (*state["landmarks"], self._pass_start):
            self._go_to(place)
            with suppress(PipelineError):
                if place["offset"]:
                    self._run_in()
                self.skip(state["offset"] - self._offset)
                found = self.state()
                names = ("own", "draws", "generators") if place["offset"] else ()
                if all(found.get(n) == state.get(n) for n in ("offset", "last_row", *names)):
                    return True
        logger.warning(
            f"{type(self._stream).__name__} draws random numbers as it starts, and now gives other "
            "rows than before the save. It goes on from its own state, but with other draws."
        )
        return False

    def _run_in(self) -> None:
        """Start as the pass did, and drop the one block whose draws are wrong for that."""
        self._global_rng.seed_call(self._pass, 0)
        with self._own_generators():
            try:
                self._iterator = self._start()
                self._offset += sum(1 for _ in islice(self._iterator, ROW_BLOCK))
            except Exception as error:
                raise PipelineError(str(error)) from error

    def _go_to(self, place: Place) -> None:
        StreamCursor.begin(self, self._pass)
        self._own.restore(place.get("generators", {}))
        with self._aside():
            if not self._context.is_as_in_format_1:
                self._teller.tell(self._pass)
            self._stream.load_state_dict(unpack(place["own"]))
            if not place["offset"]:
                self._place(0)  # as in `begin`, since a state_dict() may be what starts the pass
        self._offset, self._ended = place["offset"], place.get("ended", False)
        self._global_rng.restore(self._pass, place.get("draws", {}), self._offset)
        self._note_use()

    def _place(self, offset: int) -> Place:
        own = pack(self._stream.state_dict(), f"{type(self._stream).__name__}.state_dict()")
        if self._own.keys:
            self._own.park()
        generators = self._own.state(with_made=True)
        return {"offset": offset, "own": own, **({"generators": generators} if generators else {})}

    @contextmanager
    def _aside(self) -> Iterator[None]:
        """For the stream's two methods, which may make an iterator if it has none, and so draw."""
        with (
            self._global_rng.aside(self._pass) if self._iterator is None else nullcontext(),
            self._own_generators() if self._own.keys else nullcontext(),
            engine_at_work(),
        ):
            yield

    def _read(self, count: int, first: int) -> list[Any]:
        self._check_use()
        try:
            rows = super()._read(count, first)
        finally:
            self._note_use()
        if rows and self._draws_at_start:
            self._last_row = row_digest(rows[-1])
        return rows

    def _spans(self, count: int) -> Iterator[tuple[int, int]]:
        if self._offset and not self._draws_at_start:
            return super()._spans(count)
        return self._watched(super()._spans(count))

    def _watched(self, spans: Iterator[tuple[int, int]]) -> Iterator[tuple[int, int]]:
        for start, stop in spans:
            if not (offset := self._offset + start):
                yield 0, (start := 1)
                has_own = self._own.note_made() or bool(self._own.keys)
                self._draws_at_start |= has_own or self._global_rng.has_drawn(0)
            elif self._draws_at_start and not offset % _LANDMARK_SPACING:
                self._landmarks = [*self._landmarks[-1:], self._place(offset)]
            yield start, stop

    def _note_use(self) -> None:
        has_started = self._offset or self._iterator is not None
        self._use.reader = self._token
        self._use.rewind = self._pass_start["own"] if has_started and not self._ended else None

    def _check_use(self) -> None:
        if self._offset and not self._ended and self._use.reader is not self._token:
            raise PipelineError(
                f"Another iterator has moved this {type(self._stream).__name__}, which keeps its "
                "own place. Give each iterator, or each part of a split, a stream of its own, "
                "or make the source a function that returns a new one."
            )

    def _start(self) -> Iterator[Any]:
        iterator = super()._start()
        if self._offset:
            return iterator
        # A state taken after the last row yields the empty rest of the old pass first.
        if head := list(islice(iterator, 1)):
            return chain(head, iterator)
        self._global_rng.seed_call(self._pass, 0)
        return super()._start()
