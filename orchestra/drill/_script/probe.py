"""Follows each run: records its steps, and carries out the launch's orders."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from time import perf_counter
from typing import Any

from orchestra import events
from orchestra.checkpoint import CheckpointStore
from orchestra.drill._orders import Activity, Orders
from orchestra.drill._records import Began, Bounded, RecordWriter, Spent, Updated, take_call
from orchestra.drill._script import fingerprints
from orchestra.drill._script.paths import ScratchPaths
from orchestra.drill._script.trigger import Trigger, end_launch, end_launch_if_orphaned, way_to_die
from orchestra.events.internal import Turn
from orchestra.lifecycle import AUTO, LiveRun, OwnLoop, ResumeRequest
from orchestra.support import urls


@contextmanager
def probed(run: LiveRun, orders: Orders, paths: ScratchPaths) -> Iterator[None]:
    call = run._ranks.from_leader(lambda: take_call(orders.folder, orders.launch))
    with (
        closing(RecordWriter(orders.folder, orders.launch, call, run._ranks.rank)) as records,
        _Probe(run, orders, paths, records).following(),
    ):
        yield


class _BoundReached(BaseException):
    """Leaves the loop, which the schedule and the history do not show as a stop would."""


class _Probe:
    def __init__(
        self, run: LiveRun, orders: Orders, paths: ScratchPaths, records: RecordWriter
    ) -> None:
        self._run = run
        self._orders = orders
        self._paths = paths
        self._records = records
        self._folder = Path(run.args.output_dir)
        self._ranks = ranks = run._ranks
        # A run that has gone astray may come to a call with fewer ranks.
        is_victim = orders.kill and orders.kill.rank % ranks.size == ranks.rank
        die = way_to_die(ranks.from_each(os.getpid))
        self._trigger = Trigger(orders.kill if is_victim else None, records, die)
        self._was_made_to_resume = self._had_time_limit = False
        self._busy_with: tuple[int, Activity] | None = None
        self._busy_since = 0.0
        is_own_loop = isinstance(run._driver, OwnLoop)
        self._package = fingerprints.calling_package() if is_own_loop else None

    @contextmanager
    def following(self) -> Iterator[None]:
        resume = request_in_scratch(self._run._request, self._folder, self._paths)
        if self._records.call in self._orders.resumable:
            self._was_made_to_resume = self._ranks.from_leader(
                lambda: _would_start_over(resume, self._folder)
            )
        try:
            with self._overriding_arguments(), self._listening():
                self._run._request = AUTO if self._was_made_to_resume else resume
                yield
        except _BoundReached:
            self._keep_history()
            self._ranks.from_each(lambda: self._records.write(Bounded()))
            # The rest of the script is not to take this model for trained.
            self._ranks.from_leader(end_launch)
            raise
        finally:
            self._trigger.leave()
            self._keep_history()

    def _keep_history(self) -> None:
        if self._ranks.leads:
            self._records.keep_history(self._folder)

    @contextmanager
    def _overriding_arguments(self) -> Iterator[None]:
        """The run has recorded its arguments by now, so the history does not show these."""
        args = self._run.args
        self._had_time_limit = args.time_limit_seconds is not None
        overrides: dict[str, Any] = {"time_limit_seconds": None}
        if interval := self._orders.save_intervals.get(self._records.call):
            # A short run could reach its kill before a background save is on the disk.
            overrides |= {"save_every_seconds": interval, "save_async": False}
        given = {name: getattr(args, name) for name in overrides}
        vars(args).update(overrides)
        try:
            yield
        finally:
            vars(args).update(given)

    @contextmanager
    def _listening(self) -> Iterator[None]:
        # In the journal's turn a listener comes before the hooks, and the loop does not count it.
        listeners: list[tuple[type, Callable[[Any], None], Turn]] = [
            (events.AttemptStarted, self._record_start, Turn.JOURNAL),
            (events.StepBegan, self._enter_step, Turn.JOURNAL),
            (events.StepBegan, self._record_inputs, Turn.HANDLE),
            (events.StepEnded, self._record_update, Turn.JOURNAL),
            (events.PredictionStepped, lambda _: self._enter(Activity.EVALUATION), Turn.JOURNAL),
            (events.SaveBegan, lambda _: self._enter(Activity.SAVE), Turn.JOURNAL),
            (events.TrainEnded, lambda _: self._leave(), Turn.JOURNAL),
            (events.TrainEnded, self._record_end, Turn.HANDLE),
        ]
        with ExitStack() as stack:
            for listener in listeners:
                stack.callback(self._run.bus._subscribe(*listener).remove)
            yield

    def _record_start(self, event: events.AttemptStarted) -> None:
        began = Began(
            output_dir=self._paths.original(str(self._folder)),
            step=event.step,
            checkpoint=event.resumed_from,
            was_made_to_resume=self._was_made_to_resume,
            had_time_limit=self._had_time_limit,
            hooks=fingerprints.hooks_of(self._run),
            is_own_loop=self._package is not None,
            ranks=self._ranks.size,
        )
        self._records.write(began)

    def _enter_step(self, event: events.StepBegan) -> None:
        end_launch_if_orphaned(self._orders.drill_pid)
        self._enter(Activity.STEP, event.step)

    def _record_inputs(self, event: events.StepBegan) -> None:
        self._write_inputs(event.step, self._run._driver.step_batches())
        if self._orders.max_steps is not None and event.step > self._orders.max_steps:
            raise _BoundReached

    def _record_update(self, event: events.StepEnded) -> None:
        self._records.write(Updated(event.step, fingerprints.weights_of(self._run)[0]))

    def _record_end(self, event: events.TrainEnded) -> None:
        self._write_inputs(event.step + 1, [])

    def _write_inputs(self, step: int, batches: list[Any]) -> None:
        self._records.write(fingerprints.inputs_of(self._run, step, batches, self._package))

    def _enter(self, activity: Activity, step: int | None = None) -> None:
        place = (step or self._run.state.global_step, activity)
        if place != self._busy_with:
            self._leave()
            self._busy_with, self._busy_since = place, perf_counter()
            self._trigger.enter(*place)

    def _leave(self) -> None:
        self._trigger.leave()
        if self._busy_with:
            self._records.write(Spent(*self._busy_with, perf_counter() - self._busy_since))
        self._busy_with = None


def request_in_scratch(resume: ResumeRequest, folder: Path, paths: ScratchPaths) -> ResumeRequest:
    """Return the script's request as it applies to *folder*, the twin of its output_dir.

    A drill starts from an empty folder, whatever the script has seen in the real one.
    """
    real = Path(paths.original(str(folder)))
    if resume is True and not _has_saves(folder) and os.path.lexists(real):
        return AUTO
    if resume == AUTO or not isinstance(resume, str | os.PathLike):
        return resume
    checkpoint = Path(paths.if_written(local := urls.to_local(resume)))
    if checkpoint.resolve().parent == real:
        return AUTO
    return Path(resume) if checkpoint == Path(local) else checkpoint


def _would_start_over(resume: ResumeRequest, folder: Path) -> bool:
    """Tell whether the request ignores the saves that *folder* has."""
    is_own = isinstance(resume, Path) and resume.parent == folder
    return _has_saves(folder) and not (resume is True or resume == AUTO or is_own)


def _has_saves(folder: Path) -> bool:
    return folder.is_dir() and bool(CheckpointStore(folder).saves())
