"""Runs a plan epoch by epoch, publishes what it delivers, and saves and restores its place."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import islice
from typing import Any

from orchestra import events
from orchestra.dataset._context import Context
from orchestra.dataset._epoch_teller import Telling
from orchestra.dataset._feedback.knob import KnobUse
from orchestra.dataset._feedback.session import Feedback
from orchestra.dataset._global_rng import preserve_rng
from orchestra.dataset._listing import Listing
from orchestra.dataset._optimizer import optimized
from orchestra.dataset._order import SourceOrder
from orchestra.dataset._plan import Node
from orchestra.dataset._positions import TAG_STRIDE, skips_in, source_positions
from orchestra.dataset._rows import Rows
from orchestra.dataset._share import Share
from orchestra.dataset._sharing import dealt_by_length, shares
from orchestra.dataset._skip_log import forget_passed
from orchestra.dataset._tuning.telemetry import Telemetry
from orchestra.errors import PipelineError, ResumeError
from orchestra.support import checks, logger

_STATE_VERSION = 2
"""Only a state with `generators`, `reads_files`, or something in `epochs` needs it."""
_SKIPS_UNCOUNTED = 1024
_STRAYS_NAMED = 4


class Executor:
    _pass: int | None
    """The epoch whose pass the cursors last began."""
    _in_epoch: bool
    _failed: bool

    def __init__(
        self,
        plan: Node,
        seed: int,
        bus: events.EventBus | None = None,
        *,
        is_helper: bool = False,
        in_background: bool = False,
        is_seeded: bool = True,
        other_knobs: Sequence[KnobUse] = (),
        share: Share | None = None,
        is_of_own_loop: bool = False,
    ) -> None:
        """A helper, such as an evaluation, does not compete for the profiler or autotune.

        One that runs *in_background* leaves the global generators to the main thread.
        *other_knobs* are published and saved too, although this plan does not read them. With a
        *share*, the rows of other ranks may come blank.
        """
        self.plan = plan
        self._bus = bus
        self._description = plan.describe()
        self._optimized = optimized(plan)
        self._shares = shares(self._optimized, share) if share else {}
        self.has_files = any(stage.op == "files" for stage in plan.walk())
        self.streams_files = False
        """Whether it goes on from a state of format 1, in which files had no index."""
        self._seeds_globals = not in_background
        self._is_seeded = is_seeded
        self._telling: Telling = "source" if is_helper else "own loop" if is_of_own_loop else "all"
        self._files: list[dict[str, Any]] | None = None
        self._strays: set[tuple[str, str]] = set()
        self._skips_until_forgetting = _SKIPS_UNCOUNTED
        self.feedback = Feedback(
            self._optimized, bus, seeds_globals=self._seeds_globals, other_knobs=other_knobs
        )
        self._telemetry = Telemetry(plan, bus, competes=not is_helper)
        try:
            self._open(seed)
        except BaseException:
            self._telemetry.release()
            raise
        self.epoch = 0
        """The epoch under way, or between epochs the next one."""
        self._announced = self._has_warned = False

    @property
    def seed(self) -> int:
        return self._context.seed

    @property
    def sources(self) -> list[SourceOrder]:
        return self._context.sources

    @property
    def stream_heads(self) -> dict[int, str]:
        return self._context.stream_heads

    @property
    def generator_keys(self) -> dict[str, dict[str, str]]:
        """What the draws of the user's own generators depend on, by stage and path."""
        return {own.stage: dict(own.keys) for own in self._context.own_generators if own.keys}

    @generator_keys.setter
    def generator_keys(self, keys: dict[str, dict[str, str]]) -> None:
        for own in self._context.own_generators:
            own.use(keys.get(own.stage, {}))

    def next_row(self, *, is_used: bool = True) -> Rows | None:
        """Return the next row, or None at the end of an epoch, after which the next one begins."""
        if self._failed or not self._in_epoch:
            self._begin_epoch()
        row = self._take_watched() if self._is_watched else self._take()
        if not row.positions:
            self._end_epoch()
            return None
        if self._context.may_skip_rows:
            self._report(skips_in(row.positions))
            if self._skips_until_forgetting <= 0:  # or a run that never saves would keep them all
                forget_passed(logs := self._context.skip_logs, self._cursor.state())
                self._skips_until_forgetting = _SKIPS_UNCOUNTED + sum(len(g.rows) for g in logs)
        if self._bus is not None and is_used:
            self._bus.publish(_delivered(row))
        return row

    def next_rows(self, count: int) -> list[Rows]:
        """Return the next *count* rows, or fewer at the epoch's end; if it may, in one request."""
        if self._is_watched or self._context.may_skip_rows or self._context.hooks:
            return list(islice(iter(self.next_row, None), count))
        if self._failed or not self._in_epoch:
            self._begin_epoch()
        taken = self._take(count)
        rows = [taken[index : index + 1] for index in range(len(taken))]
        for row in rows:
            self._publish(_delivered(row))
        if len(rows) < count:
            self._end_epoch()
        return rows

    def pass_over(self, count: int) -> None:
        """Skip the next *count* rows, unpublished and with as little work as possible."""
        if not self._in_epoch:
            self._begin_epoch()
        with self._losing_place_on_error(), self._preserving_rng():
            self._cursor.skip(count)

    def leave_epoch(self) -> None:
        """Tell the dataset callbacks that the epoch is over, whether or not its end was read."""
        if self._pass is not None:
            with self._losing_place_on_error():
                self.feedback.end_epoch(self._pass)

    def go_to_epoch(self, epoch: int) -> None:
        """Leave the epoch under way. The next row is the first of *epoch*."""
        self.epoch, self._in_epoch = epoch, False

    def state(self) -> dict[str, Any]:
        if self._failed:
            raise PipelineError(
                "This iterator failed in the middle of a row, so it has no place to save. "
                "Use a state that was taken before the error."
            )
        self._warn_of_strays()
        stages = self._stages_state() if self._has_place() else None
        forget_passed(self._context.skip_logs, stages)
        if self._files is None:
            self._files = [each.summary() for each in self._listings()]
        tellers = () if self._context.is_as_in_format_1 else self._context.tellers
        epochs = [teller.state() for teller in tellers]
        optional = {
            "epochs": epochs,
            "files": self._files,
            "generators": self.generator_keys,
            "reads_files": 2 * (self.has_files and not self._context.streams_files),
            "skipped": [log.state() for log in self._context.skip_logs],
        }
        is_new = optional["generators"] or optional["reads_files"] or any(epochs)
        return {
            "version": _STATE_VERSION if is_new else 1,
            "seed": self.seed,
            "plan": copy.deepcopy(self._description),
            "epoch": self.epoch,
            "in_epoch": self._in_epoch,
            "pass": self._pass,
            "stages": stages,
            **{name: copy.deepcopy(value) for name, value in optional.items() if value},
            **self.feedback.state(),
        }

    def changed_file(self, state: dict[str, Any]) -> str | None:
        """Name a file that is not as it was when the state was saved."""
        listings, saved = self._listings(), state.get("files", ())
        pairs = zip(listings, saved, strict=True) if len(listings) == len(saved) else ()
        return next(filter(None, (listing.difference(each) for listing, each in pairs)), None)

    def restore(self, state: dict[str, Any]) -> None:
        """Go to a saved place, and take on its seed. The caller has compared the plans."""
        self.close()
        is_old = "epochs" not in state and self._telling != "own loop"
        self.streams_files = self.has_files and "reads_files" not in state
        self._open(state["seed"], state.get("generators", {}), is_as_in_format_1=is_old)
        self._failed = True
        for log in self._context.skip_logs:
            log.is_whole = log.number < len(state.get("skipped", ()))
            if log.is_whole:
                log.restore(state["skipped"][log.number])
        with self._restoring_epochs(state):
            if state["stages"] is not None:
                self._context.reads_ahead = False
                with self._preserving_rng():
                    self._cursor.restore(state["pass"] or 0, copy.deepcopy(state["stages"]))
                self._context.reads_ahead = True
        self.epoch, self._in_epoch, self._pass = state["epoch"], state["in_epoch"], state["pass"]
        self._announced = state["pass"] is not None
        self.feedback.resume(state, self.epoch)
        self._failed = False

    def stream_files(self) -> None:
        """Read files as format 1 did. Call it before the first row."""
        if self.has_files:
            self.close()
            self.streams_files = True
            self._open(self.seed)

    def begin_as_in_format_1(self) -> None:
        """Give the rows and the draws that format 1 gave. Call it before the first row."""
        self.close()
        self.streams_files = self.has_files
        self._open(self.seed, {}, is_as_in_format_1=True)

    def undo_set_epoch(self, state: dict[str, Any]) -> None:
        """Take back the user's calls since *state* was restored, which a resume has repeated."""
        with self._restoring_epochs(state):
            for teller in self._context.tellers if state["in_epoch"] else ():
                teller.undo_calls()

    @contextmanager
    def _restoring_epochs(self, state: dict[str, Any]) -> Iterator[None]:
        pairs = list(zip(self._context.tellers, state.get("epochs", ()), strict=False))
        for teller, saved in pairs:
            teller.load(saved, in_epoch=state["in_epoch"])
        yield
        for teller, _ in pairs:
            teller.go_on()

    def close(self) -> None:
        """End the workers."""
        self._cursor.close()

    def stop(self) -> None:
        """End the workers, the callbacks and any ownership. Calling it again does nothing."""
        self.close()
        try:
            self.feedback.end()
        finally:
            self._telemetry.end()

    def _take(self, count: int = 1) -> Rows:
        self._failed = True
        try:
            if self._preserve_rng is None:
                row = self._cursor.take(count)
            elif self._cursor.has_ready(count):
                self._preserve_rng.as_if_entered()
                row = self._cursor.take(count)
            else:
                with self._preserve_rng:
                    row = self._cursor.take(count)
        except BaseException:
            self._fail()
            raise
        self._failed = False
        return row

    def _take_watched(self) -> Rows:
        self._telemetry.before_request()
        row = self._take_under_knobs() if self.feedback.has_knobs else self._take()
        self._telemetry.after_request(bool(row.positions))
        return row

    def _take_under_knobs(self) -> Rows:
        knobs = self.feedback.knobs
        knobs.publish()
        knobs.begin_request()
        row = self._take()
        knobs.end_request(delivered=bool(row))
        knobs.publish()
        return row

    @contextmanager
    def _losing_place_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self._fail()
            raise

    def _fail(self) -> None:
        # An error's traceback can keep this object alive, so it gives up its ownership now.
        self._failed = True
        self.close()
        self._telemetry.release()

    def _open(
        self,
        seed: int,
        keys: dict[str, dict[str, str]] | None = None,
        *,
        is_as_in_format_1: bool = False,
    ) -> None:
        context = Context(seed, self.feedback.knobs, seeds_globals=self._seeds_globals)
        context.shares, context.saved_keys, context.is_seeded = self._shares, keys, self._is_seeded
        context.telling, context.is_as_in_format_1 = self._telling, is_as_in_format_1
        context.streams_files = self.streams_files
        context.largest_buffer = max(
            getattr(n, "buffer_size", 0) for n in self.plan.walk() if n.op != "prefetch"
        )
        context.deals_by_length = dealt_by_length(self._optimized, self._shares)
        self.feedback.join(context)
        self._telemetry.before_opening(context)
        self._context, self._cursor = context, self._optimized.open_measured(context)
        self._telemetry.after_opening(context)
        self._is_watched = self.feedback.has_knobs or self._telemetry.is_on()
        self._preserve_rng = preserve_rng() if self._context.runs_user_code else None
        self._pass = self._files = None
        self._in_epoch = self._failed = False

    def _listings(self) -> list[Listing]:
        return list(filter(None, (stage.listing() for stage in self.plan.walk())))

    def _warn_of_strays(self) -> None:
        found = {(own.stage, p) for own in self._context.own_generators for p in own.strays()}
        if new := sorted(found - self._strays):
            self._strays |= found
            named = ", ".join(f"{path} in {stage}" for stage, path in new[:_STRAYS_NAMED])
            logger.warning(
                f"A resume will draw other numbers from the generator {named}. Orchestra cannot "
                "key one that is made after the pipeline starts, used by threads, on a GPU, or in "
                "a run that an older release began. Make it in __init__, or draw from a "
                "keyword-only `rng` parameter instead."
            )

    def _stages_state(self) -> dict[str, Any]:
        self._context.is_saving = True
        try:
            return copy.deepcopy(self._cursor.state())
        finally:
            self._context.is_saving = False

    def _has_place(self) -> bool:
        # Between epochs, only a source with a state of its own has anything to remember.
        return self._in_epoch or self.plan.has_own_state()

    def _preserving_rng(self) -> AbstractContextManager[None]:
        return self._preserve_rng or nullcontext()

    def _begin_epoch(self) -> None:
        if self._failed:
            raise PipelineError(
                "This iterator failed or was interrupted in the middle of a row, so its place is "
                "lost. Create a new one, or go back to a saved place with load_state_dict()."
            )
        if not self._announced:
            self._announced = True
            knobs = self.feedback.knobs.plain_values()
            started = events.PipelineStarted(plan=self._description, seed=self.seed, knobs=knobs)
            self._publish(started)
        with self._losing_place_on_error():
            self.feedback.begin_epoch(self.epoch)
        self._cursor.begin(self.epoch)
        forget_passed(self._context.skip_logs, None)
        self._files = None  # a script may write them anew for each epoch
        self._pass, self._in_epoch = self.epoch, True
        self._publish(events.DataEpochBegan(index=self.epoch))

    def _end_epoch(self) -> None:
        if self._context.may_skip_rows:
            with self._preserving_rng():
                trailing = self._cursor.trailing_skips()
            self._report(trailing)
        self.leave_epoch()
        self._in_epoch = False
        self.epoch += 1
        self._publish(events.DataEpochEnded(index=self.epoch - 1))

    def _report(self, skips: Iterable[events.RowSkipped]) -> None:
        for skip in skips:
            self._skips_until_forgetting -= 1
            if not self._has_warned:
                self._has_warned = True
                logger.warning(
                    f"{skip.stage} skips {skip.row}: {skip.error.rstrip('.')}. This and any "
                    "further skips are published as RowSkipped events."
                )
            self._publish(skip)

    def _publish(self, event: events.Event) -> None:
        if self._bus is not None:
            self._bus.publish(event)


def check_state(state: object) -> dict[str, Any]:
    if isinstance(state, dict) and isinstance(state.get("version"), int):
        checks.refuse_newer("This iterator state", "format", state["version"], _STATE_VERSION)
        if state.keys() >= {"seed", "plan", "epoch", "in_epoch", "pass", "stages"}:
            return state
    raise ResumeError("This is not an iterator's state. Give what its state_dict() returned.")


def plan_difference(saved: list[dict[str, Any]], current: list[dict[str, Any]]) -> str | None:
    """Say how two plan descriptions differ, with both values."""
    if [stage["op"] for stage in saved] != [stage["op"] for stage in current]:
        before, now = (" > ".join(stage["op"] for stage in plan) for plan in (saved, current))
        return f"it was saved with the plan [{before}], but the plan is now [{now}]"
    for old, new in zip(saved, current, strict=True):
        for name in {**old, **new}:
            if old.get(name) != new.get(name):
                place = "the source" if old["op"] == "indexed" else f"the stage '{old['op']}'"
                return (
                    f"it was saved with {name}={old.get(name)} in {place}, "
                    f"which now has {name}={new.get(name)}"
                )
    return None


def _delivered(row: Rows) -> events.BatchDelivered:
    position = row.positions[0]
    if type(position) is range and position.step == 1:
        return events.BatchDelivered(first=position.start, count=len(position))
    if type(position) is int:
        return events.BatchDelivered(first=position % TAG_STRIDE, count=1)
    positions = [each % TAG_STRIDE for each in source_positions(position)]
    first, count = positions[0], len(positions)
    is_consecutive = positions == list(range(first, first + count))
    listed = None if is_consecutive else tuple(positions)
    return events.BatchDelivered(first=first, count=count, positions=listed)
