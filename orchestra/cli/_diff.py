"""`orchestra diff`."""

from typing import Any

import attrs
import click

from orchestra.cli._folders import PLACE, run_folder
from orchestra.cli._output import clipped, json_option, say, say_json, say_table, shown
from orchestra.cli._rows import plain_row
from orchestra.codec import strict_json
from orchestra.events import Event
from orchestra.journal import fields_of
from orchestra.runs import Diff, Parting, Run, SourceRow, command_text

_CELL_WIDTH = 32


@click.command()
@click.argument("a", type=PLACE)
@click.argument("b", type=PLACE)
@json_option
def diff(a: str, b: str, as_json: bool) -> None:
    """Tell why two runs differ.

    It compares arguments, versions, git commits and commands, and finds the first step at which
    rows, rate or loss part. Exit with 0 if the histories are the same, and else with 1.

    \b
    Examples:
      orchestra diff runs/digits runs/digits-slower
    """
    found = Run(run_folder(a)).diff(run_folder(b))
    if as_json:
        say_json(_plain(found))
    else:
        _say_diff(found, a, b)
    if not found.same_history:
        raise SystemExit(1)


def _plain(value: Any) -> Any:
    match value:
        case SourceRow():
            return plain_row(value)
        case Event():
            return {"kind": value.kind, "data": fields_of(value)}
        case Diff() | Parting():
            return {k: _plain(v) for k, v in attrs.asdict(value, recurse=False).items()}
        case list() | tuple():
            return list(map(_plain, value))
    return value


def _say_diff(found: Diff, a: str, b: str) -> None:
    if found.event and None in found.event.values:
        shorter = a if found.event.values[0] is None else b
        say(f"The histories are the same until that of {shorter} ends.")
    elif found.event:
        say(f"The histories part at step {found.event.step}.")
    else:
        say(f"The histories are the same, over {found.steps[0]} steps.")
    rows = [_row(*each) for each in _leaves(found.arguments) + _leaves(found.environment)]
    if found.steps[0] != found.steps[1]:
        rows.append(_row("steps taken", *found.steps))
    rows += _command_rows(found)
    partings = {"rows": found.rows, "learning rate": found.learning_rate, "loss": found.loss}
    rows += [_row(f"{name} at step {p.step}", *p.values) for name, p in partings.items() if p]
    if found.event:
        rows += _event_rows(found.event)
    if rows:
        say()
        say_table([("", a, b), *rows])
    if found.event and (alike := [name for name, parting in partings.items() if not parting]):
        say()
        say(f"The same at every step that both have: {', '.join(alike)}.")


def _command_rows(found: Diff) -> list[tuple[str, ...]]:
    """Give the steps at which the runs were steered differently."""
    by_step: dict[int, tuple[list[str], list[str]]] = {}
    for side, commands in enumerate(found.commands):
        for each in commands:
            texts = by_step.setdefault(each.step, ([], []))[side]
            texts.append(command_text(each.command, each.value))
    return [
        (
            f"command at step {step}",
            *(clipped("; ".join(t) or "none", 2 * _CELL_WIDTH) for t in pair),
        )
        for step, pair in sorted(by_step.items())
        if pair[0] != pair[1]
    ]


def _leaves(differing: dict[str, Any], prefix: str = "") -> list[tuple[str, Any, Any]]:
    """Of two dicts, such as the versions, give only the items that differ."""
    found: list[tuple[str, Any, Any]] = []
    for name, (one, other) in differing.items():
        if isinstance(one, dict) and isinstance(other, dict):
            found += _leaves(_differing(one, other), f"{prefix}{name}.")
        else:
            found.append((prefix + name, one, other))
    return found


def _differing(one: dict[str, Any], other: dict[str, Any]) -> dict[str, Any]:
    names = {**strict_json.differing(one, other), **strict_json.differing(other, one)}
    return {name: (one.get(name), other.get(name)) for name in names}


def _event_rows(parting: Parting) -> list[tuple[str, ...]]:
    one, other = parting.values
    kinds = ["(the end)" if event is None else event.kind for event in parting.values]
    rows: list[tuple[str, ...]] = [("first other event", *(clipped(k, _CELL_WIDTH) for k in kinds))]
    if one is not None and other is not None and one.kind == other.kind:
        fields = _leaves(_differing(fields_of(one), fields_of(other)), "  ")
        rows += [_row(*each) for each in fields]
    return rows


def _row(name: str, one: Any, other: Any) -> tuple[str, ...]:
    cells = [shown(one), shown(other)]
    if cells[0] == cells[1]:  # they differ in a later digit, or in what `shown` leaves out
        cells = [repr(one), repr(other)]
    short = [clipped(cell, _CELL_WIDTH) for cell in cells]
    return clipped(name, _CELL_WIDTH), *(cells if short[0] == short[1] else short)
