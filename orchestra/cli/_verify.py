"""`orchestra verify`."""

import click

from orchestra.cli._folders import PLACE, run_folder
from orchestra.cli._output import counted, json_option, note, say, say_json
from orchestra.runs import findings_in


@click.command()
@click.argument("run", type=PLACE)
@json_option
def verify(run: str, as_json: bool) -> None:
    """Check that the journal and the checkpoints are intact.

    It reads every byte. Exit with 1, and name each part that is not intact, if there is one.

    \b
    Examples:
      orchestra verify runs/digits
    """
    problems, checked, others, gone = findings_in(run_folder(run))
    if gone:
        note(f"The run has deleted {', '.join(gone)} meanwhile, so that is unchecked.")
    if as_json:
        say_json({"folder": run, "intact": not problems, "problems": problems})
    elif problems:
        say(f"{run} has {counted(len(problems), 'problem')}:")
        for problem in problems:
            say(f"- {problem}")
    else:
        say(f"{run} is intact: its journal and {counted(len(checked), 'checkpoint')}.")
        if others:
            say(f"Transformers saved {', '.join(others)} without checksums, so that is unchecked.")
    if problems:
        raise SystemExit(1)
