"""`orchestra drill`."""

import shlex
import signal
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import click

from orchestra.cli._output import WIDTH, counted, json_option, note, say, say_json
from orchestra.drill._conducting import Drill, DrillError, Interruption, Verdict
from orchestra.drill._difference import Difference, Part
from orchestra.drill._orders import Activity
from orchestra.errors import OrchestraError

_DIFFERENT, _NO_VERDICT = 1, 2
_LABEL_WIDTH = 13
_PLACES = {
    Activity.STEP: "in step",
    Activity.EVALUATION: "in the evaluation of step",
    Activity.SAVE: "in the save of step",
}


@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
@click.option(
    "--kills", type=click.IntRange(1), default=5, show_default=True, help="How many to send."
)
@click.option("--seed", type=int, default=0, show_default=True, help="Draws where they fall.")
@click.option(
    "--max-steps",
    type=click.IntRange(2),
    metavar="N",
    help="Leave the script after step N. Its schedule stays that of the whole run.",
)
@json_option
def drill(
    command: tuple[str, ...], kills: int, seed: int, max_steps: int | None, as_json: bool
) -> None:
    """Test that a training script resumes bit for bit.

    It runs COMMAND once unbroken and once with SIGKILLs, with a scratch folder for its output_dir.
    Exit with 0 if weights and history are identical, with 1 and the cause if they differ, and with
    2 if the script fails or no resume could be tested.

    \b
    Example:
      orchestra drill --max-steps 500 -- python train.py --lr 3e-4
    """
    with _unwinding_on_signals():
        exercise = Drill(command, max_steps=max_steps, announce=_announce, report=_report)
        note(f"Running unbroken: {shlex.join(command)}")
        try:
            verdict = exercise.run(kills, seed)
        except (OrchestraError, OSError) as error:
            _fail(error, exercise, as_json)
    if as_json:
        say_json(_plain(verdict, _kept(exercise)))
    else:
        _say_verdict(verdict, _kept(exercise))
    if verdict.difference:
        raise SystemExit(_DIFFERENT)


@contextmanager
def _unwinding_on_signals() -> Iterator[None]:
    """Have the drill end the script, which has a session of its own, and remove its scratch."""

    def leave(number: int, _: object) -> None:
        raise SystemExit(128 + number)

    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    heeded = [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]
    before = {number: signal.signal(number, leave) for number in heeded}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _announce(steps: int, kills: int) -> None:
    note(f"It took {counted(steps, 'step')}. Running it again with {counted(kills, 'kill')}.")


def _report(kill: Interruption) -> None:
    call = f" of call {kill.call + 1}" if kill.call else ""
    start = kill.resumed_from or "the start"
    note(f"  killed {_PLACES[kill.activity]} {kill.step}{call}; went on from {start}")


def _kept(exercise: Drill) -> str | None:
    return str(exercise.scratch) if exercise.keeps_scratch else None


def _fail(error: Exception, exercise: Drill, as_json: bool) -> NoReturn:
    output, scratch = error.output if isinstance(error, DrillError) else [], _kept(exercise)
    if as_json:
        say_json({"identical": None, "error": str(error), "output": output, "scratch": scratch})
    else:
        note(f"Error: {error}{' Its output ends with:' if output else ''}")
        for line in output:
            note(f"  | {line}")
        if scratch:
            note(f"The runs and their output are kept in {scratch}.")
    raise SystemExit(_NO_VERDICT)


def _plain(verdict: Verdict, scratch: str | None) -> dict[str, Any]:
    found = verdict.difference
    return {
        "identical": found is None,
        "steps": verdict.steps,
        "kills": [
            {"call": k.call + 1, "step": k.step, "in": k.activity, "resumed_from": k.resumed_from}
            for k in verdict.kills
        ],
        "difference": found
        and {
            "call": (verdict.call or 0) + 1,
            "step": found.step,
            **found.finding._asdict(),
            "names": found.names,
            "evidence": found.evidence,
        },
        "notes": verdict.notes,
        "scratch": scratch,
    }


def _say_verdict(verdict: Verdict, scratch: str | None) -> None:
    say()
    if found := verdict.difference:
        call = f" of call {(verdict.call or 0) + 1} of train()" if verdict.calls > 1 else ""
        say(f"The runs differ at step {found.step}{call}, in {_subject(found)}.")
        _say_paragraphs("evidence", *found.evidence)
        _say_paragraphs("likely cause", found.finding.cause)
        _say_paragraphs("remedy", found.finding.remedy)
    else:
        steps, kills = counted(verdict.steps, "step"), counted(len(verdict.kills), "kill")
        say(f"The weights and the history are identical, over {steps} and {kills}.")
    for text in verdict.notes:
        _say_paragraphs("note", text)
    if scratch:
        say(f"{'kept in':<{_LABEL_WIDTH}}{scratch}")
    if verdict.histories:
        say(f"{'see also':<{_LABEL_WIDTH}}orchestra diff {shlex.join(map(str, verdict.histories))}")


def _subject(found: Difference) -> str:
    part = found.finding.part
    subject = "a callback" if part == Part.CALLBACK else f"the {part}"
    return f"{subject}: {', '.join(found.names)}" if found.names else subject


def _say_paragraphs(label: str, *paragraphs: str) -> None:
    for paragraph in paragraphs:
        for line in textwrap.wrap(paragraph, WIDTH - _LABEL_WIDTH, break_on_hyphens=False):
            say(f"{label:<{_LABEL_WIDTH}}{line}")
            label = ""
