"""The pass over CSV files that finds each column's type and each file's decimal mark."""

import logging
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import attrs

from orchestra.dataset._files import _csv_cells
from orchestra.dataset._files._lines import Bad
from orchestra.errors import PipelineError

_log = logging.getLogger("orchestra")

_NUMBERS = {"int", "long", "float"}
# What the forms with a point or a comma are, under each decimal mark. The others are text.
_MEANINGS = {
    ".": {"1.234": "float", "point": "float", "1,234": "int", "1,234,567": "int"},
    ",": {"1,234": "float", "comma": "float", "1.234": "int", "1.234.567": "int"},
}


@attrs.frozen
class Cells:
    """A chunk of a file, parsed but not converted."""

    start: Any
    columns: dict[str, Any]
    lines: list[int]
    bad: Bad


@attrs.frozen
class _Example:
    path: Path
    line: int
    column: str
    value: str

    def __str__(self) -> str:
        return f"{self.path}, line {self.line}: {self.value[:80]!r} in the column {self.column!r}"


_Examples = dict[str, _Example]
"""The first cell of each form."""


class Survey:
    def __init__(self, names: Iterable[str], decimal: str | None) -> None:
        self._decimal = decimal
        self._counts = {name: Counter[str]() for name in names}
        self._first_text: dict[str, _Example] = {}

    def add(self, path: Path, chunks: Iterable[Cells], delimiter: str) -> str | None:
        """Take in a file, and return its decimal mark if that is known."""
        counts = {name: Counter[str]() for name in self._counts}
        examples: dict[str, _Examples] = {name: {} for name in counts}
        for cells in chunks:
            undecided = [name for name in counts if "text" not in counts[name]]
            if not undecided:
                break
            found = _csv_cells.forms([cells.columns[name] for name in undecided])
            for name, tally in zip(undecided, found, strict=True):
                for form, (count, row) in tally.items():
                    counts[name][form] += count
                    if form not in examples[name]:
                        value = cells.columns[name][row].as_py()
                        examples[name][form] = _Example(path, cells.lines[row], name, value)
        mark = self._decimal or _decimal_mark(examples.values(), delimiter)
        for name, forms in counts.items():
            for form, count in forms.items():
                meaning = _meaning(form, mark)
                self._counts[name][meaning] += count
                if meaning == "text":
                    self._first_text.setdefault(name, examples[name][form])
        return mark

    def column_type(self, name: str) -> type:
        """Return the type that holds all of a column's cells."""
        filled = self._counts[name].keys() - {"missing"}
        has_gaps = "missing" in self._counts[name]
        if filled == {"bool"}:
            return float if has_gaps else bool
        if not filled or not filled <= _NUMBERS:
            return str
        if "float" in filled:
            return float
        if has_gaps:
            return str if "long" in filled else float  # float64 would round long ids
        return int

    def warn_of_stray_text(self) -> None:
        """Point out where a few cells, such as a row of totals, turn numbers into text."""
        for name, example in self._first_text.items():
            counts = self._counts[name]
            is_code = example.value.strip(" +").isdigit()
            if not is_code and sum(counts[form] for form in _NUMBERS) >= 3 * counts["text"]:
                _log.warning(
                    f"{example} makes it text, though most of it is numbers. Give "
                    f"column_types={{{name!r}: float}} to make such rows bad rows, or str if it "
                    "is text."
                )


def _meaning(form: str, mark: str | None) -> str:
    if form in _NUMBERS or form in ("missing", "bool"):
        return form
    return _MEANINGS[mark or "."].get(form, "text")


def _decimal_mark(columns: Iterable[_Examples], delimiter: str) -> str | None:
    """Return the mark that a file's numbers show, if they have any. Raise if it is in doubt."""
    numeric = [forms for forms in columns if not forms.keys() & {"text", "bool"}]
    found = {form: example for forms in reversed(numeric) for form, example in forms.items()}
    # Spreadsheets use semicolons where the comma is taken. Elsewhere, 3,12 may be two labels.
    if "comma" in found and "point" not in found and delimiter == ";":
        return ","
    if "point" in found and "comma" not in found:
        return "."
    for form in ("comma", "1,234", "1,234,567", *["1.234"] * (delimiter == ";")):
        if example := found.get(form):
            raise PipelineError(
                f'{example} can be read in several ways. Give the decimal mark, decimal="," or '
                f'decimal=".", or keep it as text with column_types={{{example.column!r}: str}}.'
            )
    return None
