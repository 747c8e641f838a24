"""`check_callback`."""

import dataclasses
import os
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import attrs
from hypothesis import strategies as st

from orchestra import events
from orchestra.backends import NumpyModel
from orchestra.callbacks import has_hooks
from orchestra.core import TrainingArguments
from orchestra.support import checks
from orchestra.testing import _callback_faults, _callback_reports
from orchestra.testing._arguments import MOST_STEPS, training_arguments
from orchestra.testing._callback_runs import MakeTrainer, Observed, Script
from orchestra.testing._factories import check_factory
from orchestra.testing._isolation import isolated
from orchestra.testing._report import described
from orchestra.testing._search import smallest_failure
from orchestra.testing._tiny_job import LEARNING_RATE, TRAIN_ROWS, models_for, tiny_trainer
from orchestra.training import ComputeMetrics, Trainer

__tracebackhide__ = True  # for pytest: the message says it all

_INTERVALS = ("logging_steps", "eval_steps", "save_steps")
_LONG_RUNS = (3 * MOST_STEPS, 10 * MOST_STEPS)
# A random decision can come out the same a few times, and would then pass for a lost attribute.
_RERUNS_TO_RULE_OUT_CHANCE = 8
_MEMORY_DISK = "/dev/shm"


def check_callback(
    factory: Callable[[], Any],
    *,
    arguments: Mapping[str, Any] | None = None,
    compute_metrics: ComputeMetrics | None = None,
    make_trainer: MakeTrainer | None = None,
    ignore: Collection[str] = (),
    examples: int = 25,
    seed: int = 0,
) -> None:
    """Check that a callback keeps a run repeatable, and its resume exact.

    For each drawn schedule, it trains once unbroken and once with a kill and a resume. The job is a
    tiny classifier on batches of `x` and `labels`. Its model is a torch module if the callback is
    written for one, and otherwise a `NumpyModel`.

    Args:
        factory: A callback class, or a function without arguments that builds a new callback.
        arguments: `TrainingArguments` to fix, by name, as values or Hypothesis strategies.
        compute_metrics: The metrics of the built-in job. By default `accuracy`.
        make_trainer: `(args, callback)`, which returns a `Trainer` for a job of your own.
        ignore: The names of attributes that may differ, such as a timer.
        examples: How many schedules to draw.
        seed: Decides which ones are drawn.

    Raises:
        AssertionError: Two runs differ. The message names the cause and the smallest case.

    Examples:
        >>> import orchestra
        >>> from orchestra.testing import check_callback
        >>> check_callback(lambda: orchestra.EarlyStoppingCallback(2), examples=3)
    """
    examples = checks.whole("examples", examples, 1)
    _check_options(arguments, compute_metrics, make_trainer, ignore)
    with isolated(), _scratch(is_small=make_trainer is None) as scratch:
        name = check_factory(factory, "callback", has_hooks, "lambda: MyCallback(limit=3)")
        folder, errors = Path(scratch, "run"), []
        models = models_for(type(factory()))
        for model in models[:1] if make_trainer else models:
            tiny = partial(tiny_trainer, make_model=model, compute_metrics=compute_metrics)
            check = _Check(name, factory, tiny, make_trainer, ignore, folder)
            if not (failure := check.failure(dict(arguments or {}), examples, seed)):
                return
            if failure not in check.errors_without_a_kill:
                raise failure
            errors.append(failure)
        raise _most_telling(errors[0], errors[-1])


def _most_telling(first: Exception, last: Exception) -> Exception:
    """Choose between the errors on the two models. One may only be due to the wrong kind."""
    if isinstance(first, AttributeError) and (
        isinstance(first.obj, NumpyModel) or first.name == "params"
    ):
        return last
    if repr(first) != repr(last):
        first.add_note(f"It was tried on NumPy and on torch. The second model gave {last!r}.")
    return first


def _rounds(fixed: dict[str, Any], examples: int) -> Iterator[tuple[dict[str, Any], int]]:
    """Yield fixed arguments, and their share of the examples. Left alone, few runs get long."""
    has_length = fixed.keys() & {"max_steps", "num_train_epochs"}
    each_long = 0 if has_length else examples // 10
    yield fixed, examples - each_long * len(_LONG_RUNS)
    for steps in _LONG_RUNS if each_long else ():
        yield {"max_steps": steps, **fixed}, each_long


class _Case(NamedTuple):
    arguments: dict[str, Any]
    rows: int
    save_from_last: int
    events_since_save: int


@st.composite
def _cases(draw: st.DrawFn, fixed: dict[str, Any], *, has_own_job: bool) -> _Case:
    # Many callbacks refuse to run without a metric to watch.
    usual: dict[str, Any] = {"metric_for_best_model": "loss"}
    if fixed.get("eval_strategy") == "no":
        usual = {}
    if has_own_job and "num_train_epochs" not in fixed:  # its epochs may be long, or endless
        usual["max_steps"] = st.integers(2, MOST_STEPS)
    if not has_own_job:
        usual["learning_rate"] = LEARNING_RATE
    arguments = draw(training_arguments(**usual | fixed))
    if arguments["save_strategy"] == "no" and "save_strategy" not in fixed:
        arguments["save_strategy"] = "steps"  # or there would be nothing to resume from
    # A longer run gets longer epochs and intervals, and so no more saves.
    stretch = max(1, arguments.get("max_steps", 0) // MOST_STEPS)
    for name in () if "save_steps" in fixed else _INTERVALS:
        if name not in fixed and arguments[name] >= 1:
            arguments[name] *= stretch
    save, later = draw(st.integers(0, 7)), draw(st.integers(0, 30 * stretch))
    return _Case(arguments, TRAIN_ROWS * stretch, save, later)


@attrs.frozen
class _Check:
    name: str
    factory: Callable[[], Any]
    tiny_trainer: Callable[..., Trainer]
    make_trainer: MakeTrainer | None
    ignored: Collection[str]
    folder: Path
    errors_without_a_kill: list[Exception] = attrs.Factory(list)

    def failure(self, arguments: dict[str, Any], examples: int, seed: int) -> Exception | None:
        for fixed, count in _rounds(arguments, examples):
            cases = _cases(fixed, has_own_job=self.make_trainer is not None)
            if failure := smallest_failure(cases, self, examples=count, seed=seed):
                return failure
        return None

    def __call__(self, case: _Case) -> None:
        make_trainer = self.make_trainer or partial(self.tiny_trainer, rows=case.rows)
        script = Script(self.factory, make_trainer, self.folder, case.arguments, self.ignored)
        told = [self._schedule(case)]
        try:
            unbroken = _run_unbroken(script, told)
        except Exception as error:
            self.errors_without_a_kill.append(error)
            raise

        kill_at = _place_of_kill(case, unbroken.published)
        self._require_same(unbroken, script.run_anew(kill_at), told)
        resumed = script.run()
        if fault := _callback_faults.after_resume(unbroken, resumed, self.ignored):
            for _ in range(1 if fault.culprits else _RERUNS_TO_RULE_OUT_CHANCE):
                self._require_same(unbroken, script.run_anew(), told)
            told.append(_kill_in_words(unbroken.published[: kill_at + 1], resumed.resumed_from))
            failure = _callback_reports.inexact(self.name, fault, unbroken.exported, told)
            raise failure from resumed.error

    def _require_same(self, first: Observed, second: Observed, told: list[str]) -> None:
        if fault := _callback_faults.between_unbroken(first, second, self.ignored):
            raise _callback_reports.unrepeatable(self.name, fault, told) from second.error

    def _schedule(self, case: _Case) -> str:
        defaults = {field.name: field.default for field in dataclasses.fields(TrainingArguments)}
        given = [f"{name}={v!r}" for name, v in case.arguments.items() if v != defaults[name]]
        rows = "" if self.make_trainer else f" on {case.rows} rows"
        return f"Train{rows} with {', '.join(given)}"


def _run_unbroken(script: Script, told: list[str]) -> Observed:
    try:
        unbroken = script.run_anew()
        if unbroken.error:
            raise unbroken.error
    except Exception as error:
        error.add_note(
            f"check_callback met this in a run without a kill. {described(told)}\n"
            "If the callback needs other settings, metrics or a model of its own, give arguments=, "
            "compute_metrics= or make_trainer=."
        )
        raise
    return unbroken


def _place_of_kill(case: _Case, published: list[events.Event]) -> int:
    saves = [index for index, event in enumerate(published) if isinstance(event, events.Saved)]
    steps = [index for index, event in enumerate(published) if isinstance(event, events.StepEnded)]
    # The last save that a step follows has the most to lose, so it is the first choice.
    saves.sort(key=lambda index: (index > max(steps, default=0), -index))
    start = saves[case.save_from_last % len(saves)] if saves else 0
    return min(start + case.events_since_save, len(published) - 1)


def _kill_in_words(published: list[events.Event], resumed_from: str | None) -> str:
    steps = sum(isinstance(event, events.StepEnded) for event in published)
    when = f"after step {steps}" if steps else "before the first step"
    then = f"resume from {resumed_from}" if resumed_from else "start again"
    return f"Kill it {when}, at the event {type(published[-1]).__name__}, and {then}"


def _scratch(*, is_small: bool) -> tempfile.TemporaryDirectory[str]:
    """On a real disk, the tiny job spends most of its time in fsync."""
    in_memory = is_small and "TMPDIR" not in os.environ and os.access(_MEMORY_DISK, os.W_OK)
    return tempfile.TemporaryDirectory(dir=_MEMORY_DISK if in_memory else None)


def _check_options(arguments: Any, compute_metrics: Any, make_trainer: Any, ignore: Any) -> None:
    if not isinstance(arguments, Mapping | None):
        raise TypeError(
            f"arguments must be a dict of the TrainingArguments to fix, as in "
            f'{{"eval_strategy": "epoch"}}, but got a {type(arguments).__name__}.'
        )
    if arguments and "output_dir" in arguments:
        raise ValueError("check_callback trains in a scratch folder. Leave out output_dir.")
    training_arguments(**arguments or {})
    for name, function in {
        "compute_metrics": compute_metrics,
        "make_trainer": make_trainer,
    }.items():
        if not (function is None or callable(function)):
            raise TypeError(f"{name} must be a function, but got {function!r:.80}.")
    if compute_metrics and make_trainer:
        raise ValueError("Give compute_metrics to the Trainer that make_trainer builds.")
    is_list = isinstance(ignore, Collection) and not isinstance(ignore, str)
    if not (is_list and all(isinstance(name, str) for name in ignore)):
        raise TypeError(f'ignore must be a list of names, as in ["started"], but got {ignore!r}.')
