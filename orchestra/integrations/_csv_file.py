"""A CSV file with one header, and one row for each step."""

import csv
import io
import re
from collections.abc import Iterable
from pathlib import Path

from orchestra.integrations._file_tracker import replacing
from orchestra.integrations._points import Row, Rows, Value

# In many locales a spreadsheet splits at semicolons or tabs, and then ignores our quotes.
_BEFORE_FORMULA = re.compile(r"(?:^|(?<=[;\t\r\n]))(?=[\s\"]*[=+\-@\uff1d\uff0b\uff0d\uff20])")


class CSVFile:
    """Replaces *path* atomically with *rows*, and can then add to it."""

    def __init__(self, path: Path, rows: Rows) -> None:
        self.path = path
        self._tags = dict.fromkeys(tag for row in rows.values() for tag in row)
        with replacing(path, f".{path.name}.partial") as file:
            file.write(_line(["step", *self._tags]))
            self._last_row_at = file.tell()
            for step, row in rows.items():
                self._last_row_at = file.tell()
                file.write(self._line_of(step, row))

    def put(self, step: int, row: Row, replaced: Row) -> bool:
        if not row.keys() <= self._tags.keys():
            return False
        with self.path.open("r+b") as file:
            self._last_row_at = (
                file.seek(self._last_row_at) if replaced else file.seek(0, io.SEEK_END)
            )
            file.write(self._line_of(step, row))
            file.truncate()
        return True

    def _line_of(self, step: int, row: Row) -> bytes:
        return _line([step, *(row.get(tag, "") for tag in self._tags)])


def _line(cells: Iterable[Value]) -> bytes:
    line = io.StringIO()
    csv.writer(line).writerow(
        _BEFORE_FORMULA.sub("'", cell) if isinstance(cell, str) else cell for cell in cells
    )
    return line.getvalue().encode()
