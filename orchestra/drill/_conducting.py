"""One drill: the unbroken run, the killed one, and their comparison."""

import os
import shlex
import shutil
import signal
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import attrs

from orchestra.drill import _diagnosis, _difference, _launching, _planning
from orchestra.drill._difference import Difference
from orchestra.drill._orders import Activity, Kill, Orders
from orchestra.drill._records import Began, Bounded, Killed, Record, history_folder, read_launch
from orchestra.drill._trace import Trace, Traces
from orchestra.errors import OrchestraError
from orchestra.runs._diff import diff


class DrillError(OrchestraError):
    """The drill has no verdict. *output* is the tail of the script's, if that may tell why."""

    def __init__(self, message: str, output: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.output = list(output)


@attrs.frozen
class Interruption:
    """A kill as it fell, and the save that the next launch went on from."""

    call: int
    step: int
    activity: Activity
    resumed_from: str | None


@attrs.frozen(kw_only=True)
class Verdict:
    calls: int
    steps: int
    kills: list[Interruption]
    notes: list[str]
    difference: Difference | None = None
    call: int | None = None
    """The one in which the runs differ, as are the two folders of *histories*."""
    histories: tuple[Path, Path] | None = None


class Drill:
    """*announce* gets the number of kills before the killed run, and *report* each of them."""

    def __init__(
        self,
        command: Sequence[str],
        *,
        max_steps: int | None,
        announce: Callable[[int, int], None],
        report: Callable[[Interruption], None],
    ) -> None:
        self._command = command
        self._max_steps = max_steps
        self._announce = announce
        self._report = report
        self.scratch = Path(tempfile.mkdtemp(prefix="orchestra-drill-")).resolve()
        self.keeps_scratch = False
        # Both runs work in one place, since its path can get into a log or a callback's state.
        self._live = self.scratch / "live"
        self._was_bounded = False

    def run(self, kills: int, seed: int) -> Verdict:
        try:
            unbroken = self._run_unbroken()
            planned = _planning.draw_kills(unbroken, kills, seed)
            intervals = _planning.save_intervals(unbroken, planned)
            self._announce(_steps(unbroken), len(planned))
            resumable = _planning.resumable_calls(unbroken)
            killed, fallen = self._run_killed(
                planned, save_intervals=intervals, resumable=resumable
            )
            notes = list(self._notes(unbroken, killed, gave_saves=bool(intervals)))
            verdict = Verdict(
                calls=len(unbroken), steps=_steps(unbroken), kills=fallen, notes=notes
            )
            return self._judge(unbroken, killed, verdict)
        finally:
            if not self.keeps_scratch:
                shutil.rmtree(self.scratch, ignore_errors=True)

    def _run_unbroken(self) -> Traces:
        if words := _launching.way_around_drill(self._command):
            raise DrillError(
                f"The drill reaches the script through PYTHONPATH, which `{words}` drops. Leave "
                "that out, and set any PYTHONPATH of your own before `orchestra drill`."
            )
        self._live.mkdir()
        traces: Traces = defaultdict(Trace)
        self._launch(1, traces)
        if not _steps(traces):
            raise DrillError(
                "The command took no step that the drill could see. It has to call "
                "Trainer.train(), or Model.fit() or Model.train() with an output_dir, in a Python "
                "that reads the PYTHONPATH that it inherits.",
                _launching.tail(self._log(1)),
            )
        self._live.rename(self.scratch / "unbroken")
        return traces

    def _run_killed(self, planned: list[Kill], **orders: Any) -> tuple[Traces, list[Interruption]]:
        self._live.mkdir()
        traces: Traces = defaultdict(Trace)
        fallen: list[Interruption] = []
        latest: tuple[int, Killed] | None = None
        for number, kill in enumerate([*planned, None], 1):
            records = self._launch(number, traces, kill=kill, **orders)
            if latest:
                fallen.append(_interruption(*latest, records))
                self._report(fallen[-1])
            latest = next(((c, each) for c, each in records if isinstance(each, Killed)), None)
            if latest is None:
                break
        self._live.rename(self.scratch / "killed")
        return traces, fallen

    def _launch(self, number: int, traces: Traces, **orders: Any) -> list[tuple[int, Record]]:
        given = Orders(
            drill_pid=os.getpid(),
            scratch=str(self._live),
            launch=number,
            max_steps=self._max_steps,
            **orders,
        )
        try:
            code = _launching.launch(self._command, given, self._log(number))
        except OSError as error:
            name = shlex.quote(self._command[0])
            raise DrillError(f"Cannot start {name}: {error.strerror or error}.") from error
        records = list(read_launch(self._live, number))
        for call, record in records:
            traces[call].add(record)
        self._was_bounded |= any(isinstance(record, Bounded) for _, record in records)
        if code and not any(isinstance(record, Killed | Bounded) for _, record in records):
            self.keeps_scratch = number > 1
            when = " when it was run again after a kill" if number > 1 else ""
            raise DrillError(
                f"The command {_ended(code)}{when}.", _launching.tail(self._log(number))
            )
        return records

    def _log(self, launch: int) -> Path:
        return self._live / f"launch-{launch}.log"

    def _judge(self, unbroken: Traces, killed: Traces, verdict: Verdict) -> Verdict:
        for call in sorted(unbroken.keys() | killed.keys()):
            ours, theirs = (
                history_folder(self.scratch / run, call) for run in ("unbroken", "killed")
            )
            difference: Difference | None = Difference(0, _difference.OTHER_CALLS)
            if call in unbroken and call in killed:
                parting = diff(ours, theirs).event
                difference = _diagnosis.diagnose(unbroken[call], killed[call], parting)
            if difference:
                self.keeps_scratch = True
                histories = (ours, theirs) if call in unbroken and call in killed else None
                return attrs.evolve(verdict, difference=difference, call=call, histories=histories)
        if not any(trace.resumes for trace in killed.values()):
            raise DrillError(
                "The runs are the same, but that proves nothing: no launch trained on from a "
                f"checkpoint. {_why_no_resume(unbroken, killed)}"
            )
        harmless = [
            f"The {name} differed from step {step}, with no effect on this run."
            for call, trace in unbroken.items()
            for name, step in _diagnosis.harmless_differences(trace, killed[call])
        ]
        return attrs.evolve(verdict, notes=verdict.notes + harmless)

    def _notes(self, unbroken: Traces, killed: Traces, *, gave_saves: bool) -> Iterator[str]:
        attempts = [attempt for trace in killed.values() for attempt in trace.attempts]
        if any(attempt.was_made_to_resume for attempt in attempts):
            yield (
                "Run again, this script would start over. The drill resumed it with "
                'resume_from_checkpoint="auto": pass that yourself.'
            )
        if gave_saves:
            yield (
                "The first half of training had no checkpoint, so the drill added its own saves. "
                "To lose less to a real kill, lower save_steps or set save_every_seconds."
            )
        if any(attempt.had_time_limit for attempt in attempts):
            yield "The drill ignored time_limit_seconds."
        if self._was_bounded:
            yield f"Nothing after step {self._max_steps} was run."
        untested = [call for call in unbroken if unbroken[call].updated and call in killed]
        if len(untested) > 1:
            for call in (call for call in untested if not killed[call].resumes):
                yield f"Call {call + 1} of train() never trained on from a checkpoint."


def _steps(traces: Traces) -> int:
    return sum(len(trace.updated) for trace in traces.values())


def _interruption(call: int, killed: Killed, later: list[tuple[int, Record]]) -> Interruption:
    starts = (each for number, each in later if number == call and isinstance(each, Began))
    resumed_from = next((start.checkpoint for start in starts), None)
    return Interruption(call, killed.step, killed.activity, resumed_from)


def _ended(code: int) -> str:
    if code > 0:
        return f"failed with exit code {code}"
    return f"was ended by signal {-code} ({signal.strsignal(-code)})"


def _why_no_resume(unbroken: Traces, killed: Traces) -> str:
    if any(len({each.output_dir for each in trace.attempts}) > 1 for trace in killed.values()):
        return "Each launch had another output_dir. Keep the time and the process id out of it."
    if len(_planning.resumable_calls(unbroken)) < len(unbroken):
        return 'Give each call of train() its own output_dir, and resume_from_checkpoint="auto".'
    return "Train for more steps, and see that the script does not empty its output_dir."
