"""`orchestra show`."""

import sys
import time
from collections.abc import Iterator
from pathlib import Path

import attrs
import click

from orchestra.cli._folders import PLACE, poll_seconds, run_folder, sweep_at
from orchestra.cli._output import (
    WIDTH,
    clipped,
    counted,
    json_option,
    pairs,
    say,
    say_field,
    say_json,
    say_table,
)
from orchestra.cli._sweep import Sweep, best, clock, progress
from orchestra.journal import survey
from orchestra.runs import (
    Attempt,
    GivenCommand,
    Summary,
    command_text,
    folder_of,
    is_live,
    summarize,
)

_WATCH_SECONDS = 1.0
_COMMANDS_SHOWN = 20
_MEANINGS = {
    "dead": " (killed; no train() is live)",
    "interrupted": " (by a signal or the time limit; run it again to go on)",
    "failed": " (train() raised)",
    "forked": " (not yet resumed)",
}


@click.command()
@click.argument("run", type=PLACE)
@click.option(
    "--sort",
    metavar="METRIC",
    help="Order a folder's runs by a logged metric's latest value, an argument, best or step.",
)
@click.option("--reverse", is_flag=True, help="With --sort: put the highest first.")
@click.option("--watch", is_flag=True, help="Show each change, until no train() is live.")
@json_option
def show(run: str, sort: str | None, reverse: bool, watch: bool, as_json: bool) -> None:
    """Tell whether a run is live, finished or dead, and how far it got.

    Given a folder of runs, print a table of them, with the arguments in which they differ, and
    exit with 1 if any is damaged.

    \b
    Examples:
      orchestra show runs/digits --watch
      orchestra show runs --sort eval_accuracy --reverse
    """
    if reverse and not sort:
        raise click.UsageError("--reverse turns the order of --sort, and needs it.")
    indent = None if watch else 2
    for number, found in enumerate(_changes(run) if watch else [_look(run)[0]]):
        if watch and not as_json and sys.stdout.isatty():
            click.clear()
        elif number and not as_json:
            say()
        if isinstance(found, Sweep):
            sweep = found.by(sort, reverse=reverse, may_grow=watch) if sort else found
            if as_json:
                say_json(sweep.plain(), indent=indent)
            else:
                say_table(sweep.table())
        elif sort:
            raise click.UsageError(f"--sort orders a folder of runs, but {run} is a single run.")
        elif as_json:
            say_json(attrs.asdict(found), indent=indent)
        else:
            _show_one(found)
        sys.stdout.flush()
    if isinstance(found, Sweep) and found.has_damage:
        raise SystemExit(1)


def _look(place: str) -> tuple[Summary | Sweep, bool]:
    """Also tell whether a run was live before it was read."""
    if not survey.has_journal(folder := folder_of(place)):
        if runs := sweep_at(place):
            return (sweep := Sweep.of(runs)), sweep.is_live
        folder = run_folder(place)
    was_live = is_live(folder)
    return summarize(folder), was_live


def _changes(place: str) -> Iterator[Summary | Sweep]:
    # A new run has the lock before it has a journal.
    while is_live(folder := folder_of(place)) and not survey.has_journal(folder):
        time.sleep(poll_seconds(folder))
    before, was_live = None, True
    while was_live:
        began = time.monotonic()
        found, was_live = _look(place)
        took = time.monotonic() - began
        if (now := repr(found)) != before:  # NaN is to equal NaN
            before = now
            yield found
        if was_live:  # reading a long journal is not to take a core from the run
            time.sleep(max(_WATCH_SECONDS, 4 * took))


def _show_one(summary: Summary) -> None:
    say(f"{summary.folder}: {summary.status}{_MEANINGS.get(summary.status, '')}")
    share = f" ({summary.step / summary.max_steps:.0%})" if summary.max_steps else ""
    say_field("progress", [f"step {progress(summary)}{share}", f"epoch {summary.epoch:.2f}"])
    if fork := summary.forked_from:
        say_field("forked from", [f"{fork['folder']} at step {fork['step']}"])
    if summary.best_metric is not None:
        at = "" if summary.best_step is None else f" at step {summary.best_step}"
        say_field("best", [best(summary) + at])
    say_field("latest", pairs(summary.latest), "  ")
    if last := summary.last_rejected:
        latest = f"the last is {last['step']} ({last['reason']}, {last['action']})"
        say_field("rejected", [counted(summary.rejected_steps, "step"), latest])
    _show_commands(summary.commands)
    say_field("checkpoints", summary.checkpoints or ["none"])
    if summary.data_wait_share is not None:
        say_field("data wait", [f"{summary.data_wait_share:.0%} of the loop's time"])
    for attempt in summary.attempts:
        if attempt.check:
            say_field(f"attempt {attempt.number}", [attempt.check])
    say()
    heading = ("attempt", "started", "took", "from", "steps", "lost", "outcome")
    say_table([heading, *map(_attempt_row, summary.attempts)])
    for attempt in summary.attempts:
        if attempt.error:
            say(clipped(f"Attempt {attempt.number} raised {attempt.error}", 3 * WIDTH))


def _show_commands(commands: list[GivenCommand]) -> None:
    for status, label in {"applied": "commands", "scheduled": "", "waiting": ""}.items():
        texts = [_command(each) for each in commands if each.status == status]
        if (more := len(texts) - _COMMANDS_SHOWN) > 0:
            rest = f"{more} more, which --json lists"
            texts = [rest, *texts[more:]] if label else [*texts[:-more], rest]
        say_field(label or status, texts)


def _command(given: GivenCommand) -> str:
    when = "the next step" if given.step is None else f"step {given.step}"
    return f"{clipped(command_text(given.command, given.value), 60)} at {when}"


def _attempt_row(attempt: Attempt) -> tuple[object, ...]:
    has_stepped = attempt.last_step > attempt.first_step
    return (
        attempt.number,
        clock(attempt.started),
        _duration(attempt.last_written - attempt.started),
        Path(attempt.resumed_from).name if attempt.resumed_from else "the start",
        f"{attempt.first_step + 1}-{attempt.last_step}" if has_stepped else "none",
        attempt.lost_steps,
        attempt.outcome,
    )


def _duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f}s"
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes}m{seconds:02}s" if minutes < 60 else f"{minutes // 60}h{minutes % 60:02}m"
