"""`orchestra rows`."""

from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import attrs
import click

from orchestra.cli._folders import PLACE, run_folder
from orchestra.cli._output import (
    WIDTH,
    clipped,
    counted,
    json_option,
    note,
    say,
    say_json,
    say_table,
    shown,
    wrapped,
)
from orchestra.journal import JournalReader
from orchestra.runs import Run, SourceRow, Spike, rolled_back_steps_with, shared_rows, worst_steps

_SHARED_SHOWN = 20


@click.command()
@click.argument("run", type=PLACE)
@click.option("--step", type=click.IntRange(1), metavar="N", help="Print the rows of this step.")
@click.option("--row", type=click.IntRange(0), metavar="I", help="Print the steps with this row.")
@click.option("--source", type=click.IntRange(0), metavar="S", help="With --row: of this source.")
@click.option("--file", metavar="PATH", help="With --row: of the file whose path ends like this.")
@click.option(
    "--worst",
    type=click.IntRange(1),
    metavar="K",
    help="Print the K steps whose loss stands out most, and the rows that they share.",
)
@json_option
def rows(
    run: str,
    step: int | None,
    row: int | None,
    source: int | None,
    file: str | None,
    worst: int | None,
    as_json: bool,
) -> None:
    """Trace a step to its rows, or a row to its steps.

    A row is its index in its source, or its line in a file. Steps count from 1.

    \b
    Examples:
      orchestra rows runs/digits --step 412
      orchestra rows runs/digits --row 77
      orchestra rows runs/digits --worst 20
    """
    if [step, row, worst].count(None) != 2:
        raise click.UsageError("Give exactly one of --step, --row and --worst.")
    if row is None and (source, file) != (None, None):
        raise click.UsageError("--source and --file narrow --row, and need it.")
    folder = run_folder(run)
    if step is not None:
        _say_step(step, Run(folder).rows(step), as_json)
    elif row is not None:
        _say_row(folder, row, source, file, as_json)
    elif worst is not None:
        _say_worst(worst_steps(JournalReader(folder).history(), worst), as_json)


def plain_row(row: SourceRow) -> dict[str, Any]:
    return {"row": int(row), "source": row.source, "file": row.file, "unit": row.unit}


def _say_row(run: Path, row: int, source: int | None, file: str | None, as_json: bool) -> None:
    steps, journal = Run(run).steps_with(row, source, file), JournalReader(run)
    undone = rolled_back_steps_with(journal, row, source, file)
    if (first := next(journal.history().steps(), None)) and first.number > 1:
        note(f"The journal starts at step {first.number}, so earlier steps are not known.")
    if as_json:
        rolled_back = {"rolled_back": undone} if undone else {}
        say_json({"row": row, "source": source, "file": file, "steps": steps, **rolled_back})
        return
    if steps or not undone:
        say(f"Row {row} was in {counted(len(steps), 'step')}{':' if steps else '.'}")
        _say_numbers(steps)
    if undone:
        subject, verb = (
            "It was also" if steps else f"Row {row} was",
            "were" if undone[1:] else "was",
        )
        say(f"{subject} in {counted(len(undone), 'step')} that {verb} rolled back:")
        _say_numbers(undone)


def _say_step(step: int, found: list[SourceRow], as_json: bool) -> None:
    if as_json:
        say_json({"step": step, "rows": list(map(plain_row, found))})
        return
    if not found:
        say(f"Step {step} had no rows that the journal knows of.")
        return
    units = {row.unit for row in found}
    say(f"Step {step} had {counted(len(found), units.pop() if len(units) == 1 else 'row')}:")
    if any(row.file or row.source for row in found):
        listed = ((row.source, f"{row.unit} {int(row)}", row.file or "") for row in found)
        has_files = any(row.file for row in found)
        say_table([("source", "place", "file" * has_files), *listed], "  ")
    else:
        _say_numbers(found)


def _say_numbers(numbers: Sequence[int]) -> None:
    for line in wrapped(map(str, numbers), WIDTH - 2, " "):
        say(f"  {line}")


def _say_worst(spikes: list[Spike], as_json: bool) -> None:
    shared = shared_rows(spikes)
    if as_json:
        steps = [{**attrs.asdict(s), "rows": list(map(plain_row, s.rows))} for s in spikes]
        say_json({"steps": steps, "shared": [{**plain_row(r), "steps": at} for r, at in shared]})
        return
    if not spikes:
        say("No step's loss stands out from its neighbours'.")
        return
    names_source = any(row.source for spike in spikes for row in spike.rows)
    listed = (_spike_cells(spike, names_source) for spike in spikes)
    say_table([("step", "loss", "usual", "rows"), *listed])
    say()
    if not shared:
        say("No row is in more than one of these steps.")
        return
    cells = (
        (_name(row, names_source), f"{len(at)} of {len(spikes)}", _some(list(map(str, at)), 56))
        for row, at in shared[:_SHARED_SHOWN]
    )
    say_table([("shared row", "in", "steps"), *cells])
    if len(shared) > _SHARED_SHOWN:
        say(f"and {len(shared) - _SHARED_SHOWN} more, which --json lists")


def _spike_cells(spike: Spike, names_source: bool) -> tuple[object, ...]:
    # A packed row can hold a source row several times over.
    names = [name for name, _ in groupby(_name(row, names_source) for row in spike.rows)]
    usual = "-" if spike.usual_loss is None else shown(spike.usual_loss)
    return spike.step, shown(spike.loss), usual, _some(names, 66)


def _name(row: SourceRow, names_source: bool) -> str:
    name = str(int(row)) if row.file is None else f"{int(row)} ({Path(row.file).name})"
    return clipped(f"source {row.source}: {name}" if names_source else name, 50)


def _some(items: list[str], width: int) -> str:
    """Join as many as fit, and count the others."""
    if len(text := ", ".join(items)) <= width:
        return text
    count = 1
    while len(", ".join(items[: count + 1])) <= width - len(f" and {len(items)} more"):
        count += 1
    return f"{', '.join(items[:count])} and {len(items) - count} more"
