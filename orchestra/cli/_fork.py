"""`orchestra fork`."""

from pathlib import Path

import click

from orchestra.cli._folders import PATH, run_folder
from orchestra.cli._output import json_option, say, say_json
from orchestra.runs import Run


@click.command()
@click.argument("run", type=PATH)
@click.option(
    "--step", type=click.IntRange(0), required=True, metavar="N", help="A step with a checkpoint."
)
@click.option("--to", type=PATH, required=True, metavar="DIR", help="A new or empty folder.")
@json_option
def fork(run: Path, step: int, to: Path, as_json: bool) -> None:
    """Branch a run at a checkpoint, with its history.

    The parent is left untouched. Your script then resumes in DIR, with other arguments.

    \b
    Example:
      orchestra fork runs/digits --step 200 --to runs/digits-slower
    """
    Run(run_folder(run)).fork(step, to)
    if as_json:
        say_json({"parent": str(run), "step": step, "folder": str(to)})
    else:
        say(f"Forked {run} at step {step} into {to}.")
        say('Go on with that output_dir and train(resume_from_checkpoint="auto").')
