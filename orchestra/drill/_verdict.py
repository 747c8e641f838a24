"""Compares a drill's two runs, and says what the comparison is worth."""

from collections.abc import Iterator
from pathlib import Path

import attrs

from orchestra.drill import _diagnosis, _plan
from orchestra.drill._findings import IN_OWN_LOOP, OTHER_CALLS, STARTS_OVER, Difference
from orchestra.drill._launches import DrillError, Launches
from orchestra.drill._ranks import Pair
from orchestra.drill._trace import Trace
from orchestra.journal import JOURNAL_NAME
from orchestra.runs import diff


@attrs.frozen
class Mismatch:
    """The first call of `train()` that differs. *histories* is None if they would not show it."""

    call: int
    difference: Difference
    histories: tuple[Path, Path] | None
    call_name: str


def first_mismatch(unbroken: Launches, killed: Launches, *, finished: bool) -> Mismatch | None:
    """Unless the killed run has *finished*, what it merely lacks is no mismatch."""
    for call in sorted(unbroken.traces.keys() | killed.traces.keys()):
        histories = unbroken.history(call), killed.history(call)
        is_in_both = call in unbroken.traces and call in killed.traces
        if not is_in_both or not all((folder / JOURNAL_NAME).is_dir() for folder in histories):
            trace = unbroken.traces.get(call) or killed.traces[call]
            return _mismatch(call, trace, Difference(0, OTHER_CALLS), None) if finished else None
        parting = diff(*histories).event
        if parting and parting.values[1] is None and not finished:
            parting = None
        pair = Pair(unbroken.by_rank[call], killed.by_rank[call])
        if difference := _diagnosis.diagnose(*pair.joined(), parting):
            return _mismatch(call, killed.traces[call], pair.located(difference), histories)
    for call, trace in sorted(killed.traces.items()):
        for attempt in trace.attempts:
            # Unlike train(), a LiveRun resumes unless the script tells it not to.
            if attempt.is_own_loop and attempt.was_made_to_resume:
                evidence = f"The script would start over. The drill gave it {attempt.checkpoint}."
                difference = Difference(attempt.step + 1, STARTS_OVER, evidence=(evidence,))
                return _mismatch(call, trace, difference, None)
    return None


def _mismatch(
    call: int, trace: Trace, difference: Difference, histories: tuple[Path, Path] | None
) -> Mismatch:
    if trace.is_own_loop and difference.finding in IN_OWN_LOOP:
        difference = attrs.evolve(difference, finding=IN_OWN_LOOP[difference.finding])
    return Mismatch(call, difference, histories, _name(call, trace))


def _name(call: int, trace: Trace) -> str:
    return f"LiveRun {call + 1}" if trace.is_own_loop else f"call {call + 1} of train()"


def require_a_resume(unbroken: Launches, killed: Launches) -> None:
    traces = killed.traces.values()
    if any(trace.has_trained_on for trace in traces):
        return
    if any(len({each.output_dir for each in trace.attempts}) > 1 for trace in traces):
        why = "Each launch had another output_dir. Keep the time and the process id out of it."
    elif len(_plan.resumable_calls(unbroken.traces)) < len(unbroken.traces):
        each = "LiveRun" if all(trace.is_own_loop for trace in traces) else "call of train()"
        why = f'Give each {each} its own output_dir, and resume_from_checkpoint="auto".'
    else:
        why = "Train for more steps, and see that the script does not empty its output_dir."
    raise DrillError(
        "The runs are the same, but that proves nothing: no launch trained on from a "
        f"checkpoint. {why}"
    )


def caveats(killed: Launches, *, gave_saves: bool) -> Iterator[str]:
    """Yield each way in which the drill was not the script as it would really run."""
    attempts = [attempt for trace in killed.traces.values() for attempt in trace.attempts]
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
    if killed.was_bounded:
        yield f"Nothing after step {killed.max_steps} was run."


def reservations(unbroken: Launches, killed: Launches) -> Iterator[str]:
    """Of runs that came out the same, yield what might yet make longer ones differ."""
    for call, trace in killed.traces.items():
        if trace.updated and not trace.has_trained_on:
            yield f"No resume was tested in {_name(call, trace)}."
        joined = Pair(unbroken.by_rank[call], killed.by_rank[call]).joined()
        for name, step in _diagnosis.harmless_differences(*joined):
            yield f"The {name} differed from step {step}, with no effect on this run."
        if names := _diagnosis.lost_variables(*joined):
            yield (
                f"A resume lost {', '.join(names)}, with no effect on the parts or the history. "
                "If the script uses that afterwards, put it among the parts."
            )
