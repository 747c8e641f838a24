"""`orchestra events`."""

import sys
import time
from collections.abc import Iterable
from functools import partial
from pathlib import Path

import attrs
import click

from orchestra import events as declared
from orchestra import runs
from orchestra.cli._folders import PLACE, poll_seconds, run_folder
from orchestra.cli._output import WIDTH, clipped, counted, note, pairs, say, say_json, wrapped
from orchestra.cli._steps import range_of
from orchestra.journal import fields_of
from orchestra.runs import Entry, EventFeed, Replaced, Selection, Superseded, kinds_in
from orchestra.support import checks, urls

_KINDS = {
    name: kind
    for name in declared.__all__
    if isinstance(kind := getattr(getattr(declared, name), "kind", None), str)
}


@click.command()
@click.argument("run", type=PLACE)
@click.option(
    "--kind", "kinds", multiple=True, metavar="KIND", help="Only this stored name. Repeatable."
)
@click.option(
    "--steps", default=":", metavar="A:B", help="Only these steps, inclusive. A or B may be absent."
)
@click.option("--abandoned", is_flag=True, help="Print what resumes superseded, not the history.")
@click.option("--operational", is_flag=True, help="Add attempts, commits and timings.")
@click.option("--follow", "-f", is_flag=True, help="Go on printing until no train() is live.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON Lines, with nothing cut short.")
def events(
    run: str,
    kinds: tuple[str, ...],
    steps: str,
    abandoned: bool,
    operational: bool,
    follow: bool,
    as_json: bool,
) -> None:
    """Print what happened, one event a line.

    A step runs from the fetching of its batches to the logs, evaluation and save that follow it.

    \b
    Examples:
      orchestra events runs/digits --steps 100:102
      orchestra events runs/digits --kind train.logged --follow
    """
    first, last = range_of(steps, "--steps")
    may_grow = follow and runs.is_live(folder := runs.folder_of(run))
    if not may_grow:
        folder = run_folder(run)
    _check_kinds(folder, kinds, may_grow)
    pause = partial(_pause, poll_seconds(folder))
    selection = Selection(
        kinds=frozenset(kinds), first=first, last=last, abandoned=abandoned, operational=operational
    )
    found: Iterable[Entry | Superseded | Replaced] = (
        runs.follow(folder, selection, pause) if follow else EventFeed(folder, selection).news()
    )
    is_empty = True
    for each in found:
        (_say_as_json if as_json else _say_as_text)(each)
        is_empty = False
    if is_empty and not as_json:
        note("No events match.")


def _pause(seconds: float) -> None:
    sys.stdout.flush()
    time.sleep(seconds)


def _check_kinds(folder: Path, kinds: Iterable[str], may_grow: bool) -> None:
    """A name that is not Orchestra's may be a user's, so only a near miss is an error."""
    run, known = urls.name_of(folder), set(_KINDS.values())
    if not known.issuperset(kinds):
        known |= kinds_in(folder)
    for kind in sorted(set(kinds) - known):
        meant = _KINDS.get(kind) or next((k for k in sorted(known) if k.endswith(f".{kind}")), None)
        hint = f" Did you mean {meant!r}?" if meant else checks.suggestion(kind, sorted(known))
        message = f"{run} has no event of the kind {kind!r}{' so far' * may_grow}.{hint}"
        if meant or (hint and not may_grow):
            raise click.BadParameter(clipped(message, 3 * WIDTH), param_hint="--kind")
        note(message)


def _say_as_json(found: Entry | Superseded | Replaced) -> None:
    if isinstance(found, Entry):
        place = {"step": found.step, "segment": found.segment, "seq": found.seq, "time": found.time}
        say_json({"kind": found.event.kind, **place, "data": fields_of(found.event)}, indent=None)
    else:
        kind = "follow.superseded" if isinstance(found, Superseded) else "follow.replaced"
        say_json({"kind": kind, "data": attrs.asdict(found)}, indent=None)


def _say_as_text(found: Entry | Superseded | Replaced) -> None:
    match found:
        case Entry(event=event, step=step):
            fields = {
                name: value
                for name, value in fields_of(event).items()
                if value is not None and (name, value) != ("step", step)
            }
            head = f"{step:>7}  {event.kind:<24}"
            if isinstance(event, declared.Logged | declared.Evaluated | declared.Predicted):
                # Logs are what people come to read, so they get as many lines as they need.
                values = pairs(fields.get("logs", fields.get("metrics", {})))
                for line in wrapped(values, WIDTH - len(head), " ") or [""]:
                    say(f"{head} {line}".rstrip())
                    head = " " * len(head)
            else:
                say(clipped(f"{head} {' '.join(pairs(fields))}".rstrip(), WIDTH))
        case Superseded():
            say(
                f"-- A resume has superseded {counted(found.count, 'event')} above, "
                f"of steps {found.first_step} to {found.last_step}."
            )
        case Replaced():
            say("-- Another journal has taken the place of the one above. Its events follow.")
