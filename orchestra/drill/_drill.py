"""One drill: the unbroken run, the killed one, and the verdict."""

import shutil
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import attrs

from orchestra.drill import _plan, _verdict
from orchestra.drill._launches import DrillError, Launches
from orchestra.drill._orders import Activity, Kill
from orchestra.drill._verdict import Mismatch


@attrs.frozen
class FallenKill:
    """Where a kill fell, and the save that the next launch went on from."""

    call: int
    step: int
    activity: Activity
    resumed_from: str | None


@attrs.frozen(kw_only=True)
class Verdict:
    calls: int
    steps: int
    kills: list[FallenKill]
    mismatch: Mismatch | None
    notes: list[str]


class Drill:
    """*announce* gets the numbers of steps and kills between the runs, and *report* each kill."""

    def __init__(
        self,
        command: Sequence[str],
        *,
        max_steps: int | None,
        announce: Callable[[int, int], None],
        report: Callable[[FallenKill], None],
    ) -> None:
        self._command = command
        self._max_steps = max_steps
        self._announce = announce
        self._report = report
        self._fallen: list[FallenKill] = []
        self.kept: Path | None = None
        """The scratch folder, if it is left for the user to look into."""

    def run(self, kills: int, seed: int) -> Verdict:
        scratch = Path(tempfile.mkdtemp(prefix="orchestra-drill-")).resolve()
        try:
            unbroken = self._run_unbroken(scratch)
            planned = _plan.draw_kills(unbroken.traces, kills, seed)
            self._announce(unbroken.steps, len(planned))
            return self._put_to_the_test(unbroken, planned, scratch)
        finally:
            if not self.kept:
                shutil.rmtree(scratch, ignore_errors=True)

    def _run_unbroken(self, scratch: Path) -> Launches:
        unbroken = Launches(self._command, scratch, self._max_steps)
        unbroken.launch()
        if not unbroken.steps:
            raise DrillError(
                "The command took no step that the drill could see. It has to loop in a LiveRun, "
                "or call Trainer.train(), or Model.fit() or Model.train() with an output_dir, in a "
                "Python that inherits the environment.",
                unbroken.output(),
            )
        unbroken.put_away("unbroken")
        return unbroken

    def _put_to_the_test(self, unbroken: Launches, planned: list[Kill], scratch: Path) -> Verdict:
        intervals = _plan.save_intervals(unbroken.traces, planned)
        killed, failure = Launches(self._command, scratch, self._max_steps), None
        try:
            self._run_killed(killed, planned, intervals, _plan.resumable_calls(unbroken.traces))
        except DrillError as error:
            failure = error  # what differed before it may be why a resume was refused
        killed.put_away("killed")
        mismatch = _verdict.first_mismatch(unbroken, killed, finished=failure is None)
        self.kept = scratch if mismatch or failure else None
        notes = list(_verdict.caveats(killed, gave_saves=bool(intervals)))
        if failure and not mismatch:
            raise failure
        if failure:
            notes.append(" ".join([str(failure), *failure.output[-1:]]))
        elif not mismatch:
            _verdict.require_a_resume(unbroken, killed)
            notes += _verdict.reservations(unbroken, killed)
        calls, steps = len(unbroken.traces), unbroken.steps
        return Verdict(calls=calls, steps=steps, kills=self._fallen, mismatch=mismatch, notes=notes)

    def _run_killed(
        self,
        killed: Launches,
        planned: list[Kill],
        intervals: dict[int, float],
        resumable: frozenset[int],
    ) -> None:
        kills = iter(planned)
        orders = {"save_intervals": intervals, "resumable": resumable}
        latest = killed.launch(kill=next(kills), **orders)
        while latest:
            call, place = latest
            attempts = killed.traces[call].attempts
            earlier = len(attempts)
            latest = killed.launch(kill=next(kills, None), **orders)
            resumed_from = next((each.checkpoint for each in attempts[earlier:]), None)
            self._fallen.append(FallenKill(call, place.step, place.activity, resumed_from))
            self._report(self._fallen[-1])
