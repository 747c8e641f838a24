"""Work that is done row by row, and so can be done anywhere: inline, in threads or in processes."""

import sys
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, MutableSequence, Sequence
from typing import Any, TypeVar

import attrs

from orchestra.dataset._context import Origin, describe
from orchestra.dataset._feedback.hooks import HookFailed, MapHooks
from orchestra.dataset._feedback.knob import Values
from orchestra.dataset._global_rng import GlobalRng
from orchestra.dataset._own_rng import OwnGenerators
from orchestra.dataset._rows import NO_ROWS, Rows, blank, joined
from orchestra.dataset._share import Share
from orchestra.dataset._skip_log import Skipped
from orchestra.dataset._tuning.worker_settings import Timing
from orchestra.rng import rng_keys

T = TypeVar("T")

DROP: Any = object()
"""What a step returns for a row that it leaves out."""

Progress = MutableSequence[int]
"""The step and the row that are under way, where the consumer can see them."""

CallRows = Callable[[int, int, Iterator[Any] | None, list[Any]], None]
"""Takes a start, a stop and any `rng`s, and appends the results of those rows to the list."""


@attrs.define(kw_only=True, slots=False)
class Step(ABC):
    """One stage's work. It knows nothing of the iterator, so that it can go to a worker."""

    title: str
    global_rng: GlobalRng | None
    """None if the step runs no user code."""
    rng_name: tuple[int | str, ...] | None = None
    skips_errors: bool = False
    hooks: MapHooks | None = None
    """A step that has these runs only inline."""
    share: Share | None = None

    @property
    def own(self) -> OwnGenerators | None:
        return self.global_rng.own if self.global_rng else None

    def shared(self, share: Share | None) -> "Step":
        """Have this step make only the rows of one rank."""
        self.share = share
        if share and self.global_rng:
            self.global_rng.block = 1  # the rows before one of this rank's may be another's
        return self

    @abstractmethod
    def arguments(self, task: "Task", rows: Rows) -> Sequence[Any]:
        """Return what `call` takes, for each row."""

    @abstractmethod
    def call(self, argument: Any, rng: Any) -> Any: ...

    def shortcut(self, task: "Task", rows: Rows) -> CallRows | None:
        """Return a quicker way than `call`, where no row is hooked, skipped or watched."""
        return None

    @abstractmethod
    def assemble(self, rows: Rows, results: list[Any]) -> Rows:
        """Return the output, given the rows that were kept and what `call` made of them."""


@attrs.define
class Task:
    rows: Rows
    pass_index: int
    offset: int
    origins: Sequence[Origin]
    knobs: Values
    measures_cpu: bool
    rng_states: list[dict[str, Any]] | None = None
    """For a worker process: the state of each step's global generators before these rows."""
    skipped: dict[int, Skipped] = attrs.Factory(dict)
    """By index: the rows that the last step skipped before a resume, and has to skip again."""


@attrs.define
class Failure:
    step: int
    row: int
    text: str
    error: BaseException


@attrs.define
class Outcome:
    """After a failure, *rows* are those before it."""

    rows: Rows
    dropped: dict[int, str | None] = attrs.Factory(dict)
    """By index in the task: the error that a row was skipped for, or None if it was filtered."""
    draws: dict[int, dict[str, Any]] = attrs.Factory(dict)
    """By index: what had been drawn in a skipped row's block, with that row."""
    strays: list[set[str]] = attrs.Factory(list)
    """From a worker process, now and then: each step's generators that are not keyed."""
    failure: Failure | None = None
    rng_states: list[dict[str, Any]] = attrs.Factory(list)
    timing: Timing = attrs.Factory(Timing)


def run(
    steps: Sequence[Step], task: Task, progress: Progress | None = None, *, seeded: bool = True
) -> Outcome:
    """Apply the steps in turn. Only the last may drop rows, so that all count rows alike."""
    outcome = Outcome(task.rows)
    cpu_before = time.thread_time() if task.measures_cpu else 0.0
    marks = outcome.timing.marks = [time.perf_counter()]
    for number, step in enumerate(steps):
        if progress:
            progress[0] = number
        if outcome.rows.positions:
            apply = _apply_to_share if step.share else _apply
            apply(step, number, task, outcome, progress, step.global_rng if seeded else None)
        marks.append(time.perf_counter())
    if task.measures_cpu:
        outcome.timing.cpu_seconds = time.thread_time() - cpu_before
        outcome.timing.thread = threading.get_native_id()
    return outcome


def as_in_a_process(work: Callable[..., T], *arguments: Any) -> T:
    """A worker's torch has one thread, and large sums round differently with more."""
    torch = sys.modules.get("torch")
    if torch is None or (threads := torch.get_num_threads()) == 1:
        return work(*arguments)
    torch.set_num_threads(1)
    try:
        return work(*arguments)
    finally:
        torch.set_num_threads(threads)


def run_from_state(steps: Sequence[Step], task: Task, progress: Progress) -> Outcome:
    """Run a task whose earlier rows were seen elsewhere, and report the generators' new state."""
    for step, state in zip(steps, task.rng_states or (), strict=True):
        if step.global_rng:
            step.global_rng.reports = True
            step.global_rng.restore(task.pass_index, state, task.offset)
    outcome = run(steps, task, progress)
    outcome.rng_states = [step.global_rng.drawn() if step.global_rng else {} for step in steps]
    return outcome


def _apply_to_share(
    step: Step,
    number: int,
    task: Task,
    outcome: Outcome,
    progress: Progress | None,
    global_rng: GlobalRng | None,
) -> None:
    assert step.share
    rows, parts = outcome.rows, []
    for start, stop, is_own in step.share.runs(task.pass_index, task.offset, len(rows)):
        part = Outcome(rows[start:stop] if is_own else blank(rows.positions[start:stop]))
        if is_own:
            own = attrs.evolve(task, offset=task.offset + start, origins=task.origins[start:stop])
            _apply(step, number, own, part, progress, global_rng, start)
        parts.append(part.rows)
        if part.failure:
            outcome.failure = attrs.evolve(part.failure, row=start + part.failure.row)
            break
    outcome.rows = joined(parts)


def _apply(
    step: Step,
    number: int,
    task: Task,
    outcome: Outcome,
    progress: Progress | None,
    global_rng: GlobalRng | None,
    first: int = 0,
) -> None:
    rows, count = outcome.rows, len(outcome.rows.positions)
    rngs = rng_keys.generators(step.rng_name, task.origins) if step.rng_name else None
    shortcut = None if progress or step.hooks or step.skips_errors else step.shortcut(task, rows)
    call_rows = shortcut or _row_by_row(step, task, outcome, progress, global_rng, first)
    results: list[Any] = []
    for start, stop in global_rng.spans(task.offset, count) if global_rng else [(0, count)]:
        try:
            call_rows(start, stop, rngs, results)
        except Exception as error:
            outcome.failure = _failure(number, len(results) + len(outcome.dropped), error)
            break
    if len(results) < count:
        done = len(results) + len(outcome.dropped)
        rows = rows.at([index for index in range(done) if index not in outcome.dropped])
    outcome.rows = step.assemble(rows, results) if results else NO_ROWS


def _failure(step: int, row: int, error: Exception) -> Failure:
    if isinstance(error, HookFailed):
        return Failure(step, row, f"{error.hook} raised {describe(error.error)}", error.error)
    return Failure(step, row, describe(error), error)


def _row_by_row(
    step: Step,
    task: Task,
    outcome: Outcome,
    progress: Progress | None,
    global_rng: GlobalRng | None,
    first: int,
) -> CallRows:
    call = step.hooks.around(step.call) if step.hooks else step.call
    arguments, dropped = step.arguments(task, outcome.rows), outcome.dropped
    skipped = task.skipped if step.skips_errors else {}

    def call_rows(start: int, stop: int, rngs: Iterator[Any] | None, results: list[Any]) -> None:
        for index in range(start, stop):
            if progress:
                progress[1] = first + index
            if skipped and index in skipped:
                dropped[index], outcome.draws[index] = skipped[index]
                if rngs:
                    next(rngs)
                if global_rng:
                    global_rng.go_on_from(outcome.draws[index])
                continue
            try:
                result = call(arguments[index], next(rngs) if rngs else None)
            except Exception as error:
                if not step.skips_errors or isinstance(error, HookFailed | MemoryError):
                    raise
                dropped[index] = describe(error)
                outcome.draws[index] = global_rng.drawn_so_far() if global_rng else {}
                continue
            if result is DROP:
                dropped[index] = None
            else:
                results.append(result)

    return call_rows
