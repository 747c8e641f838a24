"""`orchestra revisit`."""

import math
import shlex
from pathlib import Path
from typing import Any, NoReturn

import click

from orchestra.cli._folders import PATH, PLACE, is_stored_by, run_around, run_folder
from orchestra.cli._launching import say_failure, unwinding_on_signals
from orchestra.cli._output import (
    WIDTH,
    clipped,
    counted,
    json_option,
    note,
    say,
    say_field,
    say_json,
    say_table,
    shown,
    wrapped,
)
from orchestra.cli._steps import range_of
from orchestra.drill import Differs, DrillError, Visiting, revisit_script
from orchestra.runs import summarize
from orchestra.support import urls

_GRADIENTS_SHOWN, _VALUES_SHOWN, _TEXT_LINES = 10, 6, 3


@click.command()
@click.argument("run", type=PLACE)
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
@click.option(
    "--step",
    "steps",
    required=True,
    metavar="N|A:B",
    help="The step to look into, or a range to audit. A or B may be absent.",
)
@click.option(
    "--save",
    type=PATH,
    metavar="DIR",
    help="Write the weights, the batch and the gradients to this new or empty folder.",
)
@click.option("--debug", is_flag=True, help="Open the debugger as the step begins.")
@click.option(
    "--call",
    type=click.IntRange(1),
    metavar="K",
    help="Which of the script's runs RUN is, from 1, if their output_dir does not tell.",
)
@json_option
def revisit(
    run: str,
    command: tuple[str, ...],
    steps: str,
    save: Path | None,
    debug: bool,
    call: int | None,
    as_json: bool,
) -> None:
    """Take a step again, and print its rows, their losses and its gradients.

    COMMAND is the one that trained RUN. It redoes the steps from the checkpoint before, with a
    scratch folder for its output_dir, and is ended after the step. Exit with 1 if the script fails,
    or if a step differs from the journal's.

    \b
    Examples:
      orchestra revisit runs/digits --step 87 -- python train.py
      orchestra revisit runs/digits --step 1:500 -- python train.py
    """
    (first, last), is_audit = range_of(steps, "--step"), ":" in steps
    folder = run_folder(run)
    if last is None:
        last = max(first, 1, summarize(folder).step)
    if save:
        _check_vacant(save)
    visiting = Visiting(
        run=urls.name_of(run),
        first=max(1, first),
        last=last,
        call=call,
        describes=not is_audit,
        saves=bool(save),
        debugs=debug,
    )
    with unwinding_on_signals(but_for_ctrl_c=debug):
        note(f"Running up to step {last}: {shlex.join(command)}")
        try:
            found = revisit_script(command, visiting, save)
        except DrillError as error:
            _fail(error, as_json)
    if as_json:
        say_json(found)
        return
    if is_audit:
        span = f"{found['first_step']} to {last}" if found["matched"] > 1 else last
        say(f"{counted(found['matched'], 'step')} of {run} matched the journal: {span}.")
    else:
        _say_step(run, found)
    if save:
        say()
        say_field("saved", [str(save / name) for name in found["saved"]] or ["nothing"])
        say_field("not arrays", found["not_saved"])


def _check_vacant(folder: Path) -> None:
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise FileExistsError(f"Cannot save to {folder}: it is not empty. Choose a new folder.")
    if (around := run_around(folder.resolve())) and is_stored_by(around, folder.resolve()):
        raise ValueError(f"Cannot save to {folder}: it belongs to {around}. Choose a new folder.")


def _fail(error: DrillError, as_json: bool) -> NoReturn:
    if not as_json:
        say_failure(error, error.output)
    elif isinstance(error, Differs):
        difference = {"step": error.step, "in": error.what}
        say_json({"error": str(error), "matched": error.matched, "difference": difference})
    else:
        say_json({"error": str(error), "output": error.output})
    raise SystemExit(1)


def _say_step(run: str, found: dict[str, Any]) -> None:
    loss = "" if found["loss"] is None else f" Its loss is {shown(found['loss'])}."
    redone = counted(found["matched"], "redone step")
    say(f"Step {found['step']} of {run}: {redone} matched the journal.{loss}")
    if found["rows"]:
        say()
        _say_rows(found)
    say()
    if not (norms := list(found["gradient_norms"].items())):
        say("No gradients were seen: only those of a trainer's model and of torch's parts are.")
        return
    listed = ((clipped(name, 70), shown(norm)) for name, norm in norms[:_GRADIENTS_SHOWN])
    say_table([("parameter", "gradient norm"), *listed])
    if len(norms) > _GRADIENTS_SHOWN:
        say(f"and {len(norms) - _GRADIENTS_SHOWN} more, which --json lists")


def _say_rows(found: dict[str, Any]) -> None:
    rows, sources = found["rows"], found["source_rows"]
    is_mixed, is_paired = any(each["source"] for each in sources), rows[0]["row"] is not None
    names = [_name(row, is_mixed) if is_paired else f"#{at}" for at, row in enumerate(rows)]
    has_losses = not found["no_row_losses"]
    width = max(40, WIDTH - max(map(len, names)) - 4 - 12 * has_losses)
    table = [("row", *["loss"] * has_losses, "content")]
    for name, row in zip(names, rows, strict=True):
        lead = (name, *[shown(row["loss"])] * has_losses)
        for line in _content_lines(row["content"], width) or [""]:
            table.append((*lead, line))
            lead = ("",) * len(lead)
    say_table(table)
    say()
    if has_losses:
        losses = [row["loss"] for row in rows]
        at = max(range(len(rows)), key=lambda at: (math.isnan(losses[at]), losses[at]))
        say_field("highest loss", [f"{shown(losses[at])}, of row {names[at]}"])
    else:
        say_field("no row loss", found["no_row_losses"].split(" "), " ")
    if sources and not is_paired:
        say_field("made of", dict.fromkeys(_name(each, is_mixed) for each in sources))


def _name(row: dict[str, Any], is_mixed: bool) -> str:
    place = f"batch {row['row']}" if row["unit"] == "batch" else str(row["row"])
    file = "" if row["file"] is None else f" ({Path(row['file']).name})"
    return clipped(f"source {row['source']}: " * is_mixed + place + file, 50)


def _content_lines(content: dict[str, Any], width: int) -> list[str]:
    items, texts = [], dict[str, str]()
    for name, value in content.items():
        label = f"[{name}]" if name.isdecimal() else clipped(name, 30)
        is_text = isinstance(value, dict) and "text" in value
        first = texts.setdefault(value["text"], label) if is_text else label
        items.append(f"{label}={_value(value) if first == label else f'(as {first})'}")
    lines = wrapped((clipped(item, _TEXT_LINES * width) for item in items), width + 1, "  ")
    return [line[at : at + width] for line in lines for at in range(0, len(line), width)]


def _value(value: Any) -> str:
    if not isinstance(value, dict):
        return shown(value)
    if "text" in value:
        return shown(value["text"])
    shape, first = value["shape"], value["first"]
    if len(shape) == 1 and shape[0] <= _VALUES_SHOWN:
        return shown(first)
    facts = [f"{'x'.join(map(str, shape))} values"]
    facts += [f"{shown(value['min'])} to {shown(value['max'])}"] * (value["min"] is not None)
    facts += [f"{value['not_finite']} not finite"] * bool(value["not_finite"])
    more = ", ..." * (math.prod(shape) > _VALUES_SHOWN // 2)
    return f"{shown(first[: _VALUES_SHOWN // 2])[:-1]}{more}] ({', '.join(facts)})"
