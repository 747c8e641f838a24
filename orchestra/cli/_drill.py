"""`orchestra drill`."""

import shlex
from pathlib import Path
from typing import Any, NoReturn

import click

from orchestra.cli._launching import say_failure, unwinding_on_signals
from orchestra.cli._output import counted, json_option, note, say, say_field, say_json
from orchestra.drill import (
    Activity,
    Difference,
    Drill,
    DrillError,
    FallenKill,
    Mismatch,
    Part,
    Verdict,
)
from orchestra.errors import OrchestraError

_DIFFERENT, _NO_VERDICT = 1, 2
_PLACES = {
    Activity.STEP: "in step",
    Activity.EVALUATION: "in the evaluation of step",
    Activity.SAVE: "in the save of step",
}


def _counts(_: click.Context, __: click.Parameter, text: str | None) -> list[int]:
    words = [] if text is None else [word.strip() for word in text.split(",")]
    if not all(word.isdecimal() and int(word) for word in words):
        raise click.BadParameter(f"{text!r} is no list of numbers from 1 on, such as 4,1,3,2.")
    return list(map(int, words))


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
@click.option(
    "--ranks",
    callback=_counts,
    metavar="N,N,...",
    help="Give torchrun these numbers of ranks in turn. It needs rank_invariant=True.",
)
@json_option
def drill(
    command: tuple[str, ...],
    kills: int,
    seed: int,
    max_steps: int | None,
    ranks: list[int],
    as_json: bool,
) -> None:
    """Test that a training script resumes bit for bit.

    It runs COMMAND once unbroken and once with SIGKILLs, with a scratch folder for its output_dir.
    Exit with 0 if weights and history are identical, with 1 and the cause if they differ, and with
    2 if the script fails or no resume could be tested. Under torchrun, each kill hits one rank.

    \b
    Examples:
      orchestra drill --max-steps 500 -- python train.py --lr 3e-4
      orchestra drill --ranks 4,1,3,2 -- torchrun --nproc-per-node 2 train.py
    """
    if len(ranks) > kills + 1:
        raise click.UsageError(
            f"--ranks has {len(ranks)} numbers, which need --kills {len(ranks) - 1} or more."
        )
    with unwinding_on_signals():
        exercise = Drill(
            command, max_steps=max_steps, ranks=ranks, announce=_announce, report=_report
        )
        note(f"Running unbroken: {shlex.join(command)}")
        try:
            verdict = exercise.run(kills, seed)
        except (OrchestraError, OSError, ValueError) as error:
            _fail(error, exercise.kept, as_json)
    if as_json:
        say_json(_plain(verdict, exercise.kept))
    else:
        _say_verdict(verdict, exercise.kept)
    if verdict.mismatch:
        raise SystemExit(_DIFFERENT)


def _announce(steps: int, kills: int) -> None:
    note(f"It took {counted(steps, 'step')}. Running it again with {counted(kills, 'kill')}.")


def _report(kill: FallenKill) -> None:
    call = f" of call {kill.call + 1}" if kill.call else ""
    start = kill.resumed_from or "the start"
    rank = f" rank {kill.rank} of {kill.ranks}" if kill.ranks > 1 else ""
    ranks = f" on {counted(kill.next_ranks, 'rank')}" if kill.next_ranks != kill.ranks else ""
    note(f"  killed{rank} {_PLACES[kill.activity]} {kill.step}{call}; went on from {start}{ranks}")


def _fail(error: Exception, kept: Path | None, as_json: bool) -> NoReturn:
    output = error.output if isinstance(error, DrillError) else []
    if as_json:
        scratch = kept and str(kept)
        say_json({"identical": None, "error": str(error), "output": output, "scratch": scratch})
    else:
        say_failure(error, output)
        if kept:
            note(f"The runs and their output are kept in {kept}.")
    raise SystemExit(_NO_VERDICT)


def _plain(verdict: Verdict, kept: Path | None) -> dict[str, Any]:
    kills = [
        {"call": k.call + 1, "step": k.step, "in": k.activity, "resumed_from": k.resumed_from}
        | {"rank": k.rank, "ranks": k.ranks}
        for k in verdict.kills
    ]
    return {
        "identical": verdict.mismatch is None,
        "steps": verdict.steps,
        "kills": kills,
        "difference": verdict.mismatch and _plain_mismatch(verdict.mismatch),
        "notes": verdict.notes,
        "scratch": kept and str(kept),
    }


def _plain_mismatch(mismatch: Mismatch) -> dict[str, Any]:
    found = mismatch.difference
    place = {"call": mismatch.call + 1, "step": found.step, "ranks": found.ranks}
    return {**place, **found.finding._asdict(), "names": found.names, "evidence": found.evidence}


def _say_verdict(verdict: Verdict, kept: Path | None) -> None:
    say()
    if mismatch := verdict.mismatch:
        found = mismatch.difference
        call = f" of {mismatch.call_name}" if verdict.calls > 1 else ""
        ranks = f", on rank{'s' * (len(found.ranks) > 1)} {', '.join(map(str, found.ranks))}"
        where = _subject(found) + ranks * bool(found.ranks)
        say(f"The runs differ at step {found.step}{call}, in {where}.")
        _say_paragraphs("evidence", *found.evidence)
        _say_paragraphs("likely cause", found.finding.cause)
        _say_paragraphs("remedy", found.finding.remedy)
    else:
        steps, kills = counted(verdict.steps, "step"), counted(len(verdict.kills), "kill")
        say(f"The weights and the history are identical, over {steps} and {kills}.")
    for text in verdict.notes:
        _say_paragraphs("note", text)
    if kept:
        say_field("kept in", [str(kept)])
    if mismatch and mismatch.histories:
        say_field("see also", [shlex.join(["orchestra", "diff", *map(str, mismatch.histories)])])


def _subject(found: Difference) -> str:
    part = found.finding.part
    subject = f"a {part}" if part in (Part.CALLBACK, Part.VARIABLE) else f"the {part}"
    return f"{subject}: {', '.join(found.names)}" if found.names else subject


def _say_paragraphs(label: str, *paragraphs: str) -> None:
    for paragraph in paragraphs:
        say_field(label, paragraph.split(" "), " ")
        label = ""
