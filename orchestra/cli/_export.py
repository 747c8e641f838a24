"""`orchestra export`."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import click

from orchestra.cli._folders import PATH, PLACE, is_stored_by, run_around, run_folder, sweep_at
from orchestra.cli._output import counted, json_text, say, say_json
from orchestra.integrations import EventFile, Rows, csv_of, replacing, rows_of
from orchestra.journal import survey
from orchestra.runs import Run
from orchestra.support import printable

Runs = dict[str | None, Rows]
"""By their names in a folder of runs. A run that was given by itself has none."""


@click.command()
@click.argument("run", type=PLACE)
@click.option(
    "--to", type=click.Choice(["csv", "jsonl", "tensorboard"]), required=True, help="The format."
)
@click.option(
    "-o",
    "--output",
    type=PATH,
    help="The file, in place of stdout; for tensorboard, the folder, which it needs.",
)
@click.option("--json", "as_json", is_flag=True, help="With -o, tell what was written as JSON.")
def export(run: str, to: str, output: Path | None, as_json: bool) -> None:
    """Rebuild a tracker's data from the journal.

    There is a row for each step that has logs. Given a folder of runs, each row also names its
    run, and TensorBoard gets a folder for each. Nothing in a run is ever overwritten.

    \b
    Examples:
      orchestra export runs/digits --to csv > digits.csv
      orchestra export runs/digits --to tensorboard -o boards/digits
    """
    output = None if output == Path("-") else output
    if output is None and to == "tensorboard":
        raise click.UsageError("--to tensorboard writes a folder. Name it with -o.")
    if output is None and to == "csv" and as_json:
        raise click.UsageError("--json and the CSV cannot share stdout. Add -o, or use --to jsonl.")
    places: dict[Any, str] = sweep_at(run) or {None: run}
    folders = {name: run_folder(place) for name, place in places.items()}
    runs = {name: rows_of(Run(folder).metrics()) for name, folder in folders.items()}
    if output is None:
        _stream(runs, to, sys.stdout.buffer)
        return
    if to == "tensorboard":
        written = _write_boards(folders, runs, output)
    else:
        _write_lines(written := output, runs, to)
    steps, of_sweep = sum(map(len, runs.values())), {} if None in runs else {"runs": list(runs)}
    if as_json:
        say_json({"format": to, "path": str(written), "steps": steps, **of_sweep})
    else:
        among = f" of {counted(len(runs), 'run')}" * bool(of_sweep)
        say(f"Wrote the logs of {counted(steps, 'step')}{among} to {written}.")


def _stream(runs: Runs, to: str, stream: BinaryIO) -> None:
    """A terminal gets an escape in place of what it would obey. A pipe gets the data as it is."""
    if to == "jsonl":
        stream.writelines(f"{json_text(each, indent=None)}\n".encode() for each in _records(runs))
        return
    lines = csv_of(["step"] if None in runs else ["run", "step"], list(_records(runs)))
    if stream.isatty():
        shown = (printable(line.decode().removesuffix("\r\n")) for line in lines)
        lines = (f"{line}\n".encode(sys.stdout.encoding, "backslashreplace") for line in shown)
    stream.writelines(lines)


def _records(runs: Runs) -> Iterator[dict[str, Any]]:
    for name, rows in runs.items():
        run = {} if name is None else {"run": name.encode(errors="backslashreplace").decode()}
        yield from ({**run, "step": step, **row} for step, row in rows.items())


def _write_boards(folders: dict[str | None, Path], runs: Runs, output: Path) -> Path:
    boards = {name: output / (name or "") for name in runs}
    for board in boards.values():
        _refuse_a_runs_own(board)
    for name, board in boards.items():
        # A name of its own, so that it can never be taken for the tracker's file and replace it.
        own = "export-" + re.sub(r"[^0-9a-z]", "", str(survey.run_id(folders[name])))[:32]
        path = EventFile(board, own, runs[name]).path
    return path if None in runs else output


def _refuse_a_runs_own(output: Path) -> None:
    if survey.has_journal(output):
        raise ValueError(f"Cannot export to {output}: it is a run. Choose a new path.")
    # Both as given and as resolved, since a link may lead into a run or out of one.
    for path in (output.parent.resolve() / output.name, output.resolve()):
        around = path.parent if survey.has_journal(path.parent) else run_around(path.parent)
        if around and (path.exists() or is_stored_by(around, path)):
            raise ValueError(
                f"Cannot export to {output}: it belongs to the run {around}. Choose a new path."
            )


def _write_lines(output: Path, runs: Runs, to: str) -> None:
    _refuse_a_runs_own(output)
    if output.exists() and not output.is_file():  # a pipe or a device must not be replaced
        with output.open("wb") as stream:
            _stream(runs, to, stream)
        return
    path = output.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path, f".{path.name}.partial") as file:
        _stream(runs, to, file)
