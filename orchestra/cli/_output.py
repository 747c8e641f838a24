"""How commands print. Everything passes through here, so a run's text stays text."""

import json
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import click

from orchestra.codec import strict_json
from orchestra.support import printable

WIDTH = 100

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def say(text: str = "") -> None:
    sys.stdout.write(f"{text if text.isprintable() else printable(text)}\n")


def note(text: str) -> None:
    sys.stdout.flush()
    click.echo(printable(text), err=True)


def say_json(plain: Any, *, indent: int | None = 2) -> None:
    sys.stdout.write(f"{json_text(plain, indent=indent)}\n")


def json_text(plain: Any, *, indent: int | None) -> str:
    """Return strict JSON with NaN as the journal has it, in ASCII, which no terminal obeys."""
    encoded = strict_json.encode(plain)
    if indent is None and encoded.isascii() and b"\x7f" not in encoded:
        return encoded.decode()
    separators = None if indent else (",", ":")
    return json.dumps(json.loads(encoded), indent=indent, separators=separators)


def say_table(rows: Iterable[Sequence[object]], indent: str = "") -> None:
    """Align the columns. A row's last cell may overhang, so that one long text widens nothing."""
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [
        max(len(row[column]) for row in cells if column < len(row) - 1)
        for column in range(max(map(len, cells), default=1) - 1)
    ]
    for *first, last in cells:
        say((indent + "  ".join([*map(str.ljust, first, widths), last])).rstrip())


def say_field(label: str, items: Iterable[str], separator: str = ", ") -> None:
    """Print a label and its items, breaking lines only between items."""
    for line in wrapped(items, WIDTH - 13, separator):
        say(f"{label:<13}{line}")
        label = ""


def wrapped(items: Iterable[str], width: int, separator: str = ", ") -> list[str]:
    lines: list[str] = []
    for item in map(printable, items):
        if lines and len(lines[-1]) + len(separator) + len(item) < width:
            lines[-1] += separator + item
        else:
            lines[-1:] = [*(line + separator.rstrip() for line in lines[-1:]), item]
    return lines


def shown(value: Any) -> str:
    """Return a value for people: floats to five digits, and text in quotes."""
    if isinstance(value, float):
        return f"{value:.5g}"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {shown(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(shown, value)) + "]"
    return repr(value)


def pairs(values: dict[str, Any]) -> list[str]:
    return [clipped(f"{key}={shown(value)}", 80) for key, value in values.items()]


def clipped(text: str, width: int) -> str:
    text = text if text.isprintable() else printable(text)
    return text if len(text) <= width else f"{text[: width - 3]}..."


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 'es' if noun.endswith('ch') else 's'}"
