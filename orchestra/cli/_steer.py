"""`orchestra steer`."""

import json
import time
from contextlib import suppress
from typing import Any

import click

from orchestra import runs
from orchestra.cli._folders import PLACE, poll_seconds, run_folder
from orchestra.cli._output import json_option, note, say, say_json
from orchestra.journal.commands import Command
from orchestra.runs import command_text


# So that a negative VALUE is not taken for an option.
@click.command(context_settings={"ignore_unknown_options": True})
@click.argument("run", type=PLACE)
@click.argument("command")
@click.argument("value", required=False)
@click.option(
    "--step", type=click.IntRange(1), metavar="N", help="Act on this step, and not on the next."
)
@click.option("--no-wait", is_flag=True, help="Do not wait until a live run has taken it.")
@json_option
def steer(
    run: str, command: str, value: str | None, step: int | None, no_wait: bool, as_json: bool
) -> None:
    """Give a run a command, which every resume applies at the same step.

    It waits until a live run has taken the command, and exits with 1 if that refuses it or ends
    first. Any other run takes it when it is resumed.

    \b
    COMMAND is one of:
      save, evaluate, stop  Do so after the step.
      skip                  Drop the step's update.
      lr_scale FACTOR       Multiply the scheduled rate from the step on.
      knob NAME=VALUE       Set a knob of the data. VALUE is JSON, or else text.

    \b
    Examples:
      orchestra steer runs/digits lr_scale 0.5
      orchestra steer runs/digits-fork skip --step 87
    """
    plain = _value_of(command, value)
    was_live = runs.is_live(folder := run_folder(run))
    left = runs.steer(run, command, plain, step)
    is_live, what = was_live or left.step is None, command_text(left.name, left.value)
    if not is_live:
        status, text = (
            "waiting",
            f"{run} is not live. A resume will apply {what} at step {left.step}.",
        )
    elif no_wait:
        when = f"step {left.step}" if left.step else "its next step"
        status, text = "waiting", f"Left {what} for {run}, to apply at {when}."
    elif not (taken := _awaited(run, left, poll_seconds(folder))):
        status = "ended"
        text = f"{run} has ended or died without taking {what}. It stays there for a resume."
    elif (left := taken).refusal:
        status, text = "refused", f"{run} has refused {what}. {left.refusal}"
    else:
        status, text = "taken", f"{run} has taken {what}, for step {left.step}."
    has_failed = status in ("ended", "refused")
    if as_json:
        given = {"command": command, "value": plain, "step": left.step}
        say_json({**given, "status": status, "refusal": left.refusal})
    elif has_failed:
        note(f"Error: {text}")
    else:
        say(text)
    if has_failed:
        raise SystemExit(1)
    if left.step and left.step > (length := runs.summarize(folder).max_steps or left.step):
        note(f"The run ends at step {length}, so the command acts only if it is made longer.")


def _awaited(run: str, command: Command, seconds: float) -> Command | None:
    while True:
        # Asked first: whatever a run took before it ended is then found below.
        is_live = runs.is_live(runs.folder_of(run))
        if (taken := runs.taken(run, command)) or not is_live:
            return taken
        time.sleep(seconds)


def _value_of(command: str, text: str | None) -> Any:
    if command != "knob":
        return None if text is None else _parsed(text)
    name, separator, value = (text or "").partition("=")
    if not (name and separator):
        raise click.UsageError("knob takes NAME=VALUE, as in: knob noise=0.5")
    return {name: _parsed(value)}


def _parsed(text: str) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    with suppress(ValueError):  # JSON lacks numbers such as .5
        return float(text) if any(map(str.isdigit, text)) else text
    return text
