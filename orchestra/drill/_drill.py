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
    """Where a kill fell, and on which save and how many ranks the next launch went on."""

    call: int
    step: int
    activity: Activity
    resumed_from: str | None
    rank: int
    ranks: int
    next_ranks: int


@attrs.frozen(kw_only=True)
class Verdict:
    calls: int
    steps: int
    kills: list[FallenKill]
    mismatch: Mismatch | None
    notes: list[str]


class Drill:
    """*announce* gets the numbers of steps and kills between the runs, and *report* each kill.

    The launches of the killed run take turns among the numbers of *ranks*, if there are any.
    """

    def __init__(
        self,
        command: Sequence[str],
        *,
        max_steps: int | None,
        ranks: Sequence[int],
        announce: Callable[[int, int], None],
        report: Callable[[FallenKill], None],
    ) -> None:
        self._command = command
        self._max_steps = max_steps
        self._ranks = ranks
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
            sizes = [
                self._ranks_in(launch) or unbroken.traces[kill.call].ranks
                for launch, kill in enumerate(planned)
            ]
            planned = _plan.aim(planned, sizes, seed)
            self._announce(unbroken.steps, len(planned))
            return self._put_to_the_test(unbroken, planned, scratch)
        finally:
            if not self.kept:
                shutil.rmtree(scratch, ignore_errors=True)

    def _launches(self, scratch: Path) -> Launches:
        return Launches(self._command, scratch, self._max_steps, changes_ranks=bool(self._ranks))

    def _ranks_in(self, launch: int) -> int | None:
        return self._ranks[launch % len(self._ranks)] if self._ranks else None

    def _run_unbroken(self, scratch: Path) -> Launches:
        unbroken = self._launches(scratch)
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
        killed, failure = self._launches(scratch), None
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
        latest = killed.launch(kill=next(kills), ranks=self._ranks_in(0), **orders)
        while latest:
            call, rank, place = latest
            attempts = (trace := killed.by_rank[call][0]).attempts
            earlier, ranks = len(attempts), trace.ranks
            chosen = self._ranks_in(len(self._fallen) + 1)
            latest = killed.launch(kill=next(kills, None), ranks=chosen, **orders)
            save = next((each.checkpoint for each in attempts[earlier:]), None)
            fallen = FallenKill(call, place.step, place.activity, save, rank, ranks, trace.ranks)
            self._fallen.append(fallen)
            self._report(fallen)
