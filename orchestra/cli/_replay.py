"""`orchestra replay`."""

import sys
from contextlib import redirect_stdout

import attrs
import click

from orchestra.cli._callbacks import build_callback, failure
from orchestra.cli._folders import PLACE, run_folder
from orchestra.cli._output import json_option, pairs, say, say_field, say_json, shown
from orchestra.codec import to_plain
from orchestra.errors import OrchestraError
from orchestra.runs import Decision, Run

_ACTIONS = {
    "should_training_stop": "stopped training",
    "should_epoch_stop": "ended the epoch",
    "should_save": "saved",
    "should_evaluate": "evaluated",
    "should_log": "logged",
}


@click.command()
@click.argument("run", type=PLACE)
@click.option(
    "--callback",
    "name",
    required=True,
    metavar="NAME_OR_MODULE:CLASS",
    help="A plugin, one of Orchestra's callback classes, or a class of yours.",
)
@click.option(
    "--set",
    "settings",
    multiple=True,
    metavar="KEY=VALUE",
    help="An argument of its constructor: a Python literal, or else a string. Repeatable.",
)
@json_option
def replay(run: str, name: str, settings: tuple[str, ...], as_json: bool) -> None:
    """Tell what another callback would have decided.

    It is fed the recorded history, up to the first decision that differs. Exit with 1 if one does.
    MODULE may lie in the current directory.

    \b
    Examples:
      orchestra replay runs/digits --callback EarlyStoppingCallback --set early_stopping_patience=2
      orchestra replay runs/digits --callback my_callbacks:StopOnSpike --set factor=3.0
    """
    recorded = Run(run_folder(run))
    with redirect_stdout(sys.stderr if as_json else sys.stdout):  # callbacks print
        callback = build_callback(name, settings)
        try:
            result = recorded.replay([callback])
        except (OrchestraError, BrokenPipeError):
            raise
        except (Exception, SystemExit) as error:
            raise failure(f"Replaying {name}", error) from error
    difference = result.difference
    step = difference.step if difference else result.state.global_step
    if as_json:
        plain = difference and to_plain(attrs.asdict(difference), "the decision", is_new=False)
        say_json({"callback": name, "step": step, "difference": plain})
    elif difference:
        _say_difference(name, difference)
    else:
        say(f"{name} decides nothing differently, up to step {step}, where the history ends.")
    if difference:
        raise SystemExit(1)


def _say_difference(name: str, decision: Decision) -> None:
    if action := _ACTIONS.get(decision.name):
        would, did = ("would", "did not") if decision.replayed else ("would not", "did")
        say(f"At step {decision.step}, {name} {would} have {action}. The run {did}.")
    else:
        say(f"At step {decision.step}, {name} would have changed {decision.name}.")
    change = f"{decision.name}={shown(decision.replayed)} in {decision.hook}"
    say_field("decision", [change, f"recorded as {shown(decision.recorded)}"])
    say_field("evaluation", pairs(decision.metrics) or ["none by then"], "  ")
    if decision.best_metric is not None:
        say_field("best by then", [shown(decision.best_metric)])
    say("The history does not tell what would have followed.")
