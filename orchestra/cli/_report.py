"""`orchestra report`."""

from pathlib import Path

import click

from orchestra.cli._folders import PATH, is_stored_by, run_around, sweep_at
from orchestra.errors import OrchestraError
from orchestra.support import printable


@click.command()
@click.argument("runs", metavar="RUN...", nargs=-1, required=True, type=click.Path(readable=False))
@click.option(
    "-o",
    "--output",
    metavar="FILE",
    type=PATH,
    default="report.html",
    show_default=True,
    help="The page to write. An existing file is replaced.",
)
def report(runs: tuple[str, ...], output: Path) -> None:
    """Write one HTML page about the runs, which works offline.

    It has their curves, saves, crashes, commands and knobs, where the time went, the pipeline's
    profile, and the rows of the worst steps. A folder of runs stands for all of them. It needs the
    extra "report".

    \b
    Examples:
      orchestra report runs/baseline runs/noisy -o report.html
    """
    from orchestra.report import write_report  # slow to import, for the other commands

    for path in (output.parent.resolve() / output.name, output.resolve()):
        if (around := run_around(path)) and is_stored_by(around, path):
            raise ValueError(
                f"Cannot write {output}: it belongs to the run {around}. Choose a new path."
            )
    found = (run for place in runs for run in sweep_at(place).values() or [place])
    try:
        write_report(list(dict.fromkeys(found)), output)
    except ImportError as error:
        raise OrchestraError(str(error)) from error
    click.echo(f"Wrote {printable(str(output))}", err=True)
