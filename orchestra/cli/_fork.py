"""`orchestra fork`."""

import click

from orchestra.checkpoint import CheckpointStore
from orchestra.cli._folders import PLACE, run_folder
from orchestra.cli._output import counted, json_option, say, say_json
from orchestra.runs import Run


@click.command()
@click.argument("run", type=PLACE)
@click.option(
    "--step", type=click.IntRange(0), required=True, metavar="N", help="The last step to keep."
)
@click.option(
    "--to", type=PLACE, required=True, metavar="DIR", help="A new or empty folder or URL."
)
@json_option
def fork(run: str, step: int, to: str, as_json: bool) -> None:
    """Branch a run after any step, with its history.

    The parent is left untouched. Your script then resumes in DIR, with other arguments. If
    the step has no checkpoint, it first redoes the steps since the one before, as the parent did.

    \b
    Examples:
      orchestra fork runs/digits --step 200 --to runs/digits-slower
    """
    Run(run_folder(run)).fork(step, to)
    saves = CheckpointStore(run_folder(to)).saves()
    redone = step - (saves[-1].step if saves else 0)
    if as_json:
        say_json({"parent": run, "step": step, "folder": to, "steps_to_redo": redone})
        return
    say(f"Forked {run} at step {step} into {to}.")
    say('Go on with that output_dir and train(resume_from_checkpoint="auto").')
    if redone:
        start = saves[-1].path.name if saves else "the start"
        say(f"That first redoes {counted(redone, 'step')} from {start}, as the parent took them.")
