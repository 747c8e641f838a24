"""`orchestra plugins`."""

from collections import Counter

import click

from orchestra.cli._output import note, say_json, say_table
from orchestra.errors import PluginError
from orchestra.support.plugins import find, offers


@click.command()
@click.option("--check", is_flag=True, help="Load each one, and exit with 1 if any is broken.")
@click.option("--json", "as_json", is_flag=True, help="Print a JSON list.")
def plugins(check: bool, as_json: bool) -> None:
    """List the built-in and the installed plugins, without loading any.

    \b
    Examples:
      orchestra plugins --check
    """
    offered = offers()
    claims = Counter(offer.name for offer in offered)
    listed = [
        {**offer._asdict(), **(_loaded(offer.name) if check or claims[offer.name] > 1 else {})}
        for offer in offered
    ]
    if as_json:
        say_json(listed)
    else:
        _print_table(listed, ["name", *["kind"] * check, "origin", "target"])
    if check and any("error" in entry for entry in listed):
        raise SystemExit(1)


def _loaded(name: str) -> dict[str, str]:
    try:
        return {"kind": find(name).kind}
    except PluginError as error:
        return {"error": str(error)}


def _print_table(listed: list[dict[str, str]], columns: list[str]) -> None:
    say_table([columns, *([entry.get(c, "broken") for c in columns] for entry in listed)])
    for error in dict.fromkeys(entry["error"] for entry in listed if "error" in entry):
        note(error)
