"""Where the records of a CSV file begin and end.

Arrow parses the fields. It cannot tell on which line a record begins, and after a stray quote it
merges rows in silence, so it is given only the records that are found to be well formed here.
"""

import re
from collections.abc import Iterator

from orchestra.dataset._files import _lines
from orchestra.errors import PipelineError

_INSIDE_QUOTES = r'(?:[^"]++|"")*+'
_NOTHING = "(?!)"


class Grammar:
    """The patterns for one delimiter. With *padded*, spaces around a field are no part of it."""

    def __init__(self, delimiter: str, *, quoted: bool, padded: bool) -> None:
        self.delimiter = delimiter
        self.quoted = quoted
        self.padded = padded
        self._mark = mark = re.escape(delimiter)
        pad = " *+" if padded else ""
        opening = '"' if quoted else _NOTHING
        self._field = field = (
            rf'{pad}(?:{opening}{_INSIDE_QUOTES}"{pad}|(?!{opening})[^{mark}\n]*+)'
        )
        unfinished = rf"(?:{field}{mark})*+{pad}{opening}{_INSIDE_QUOTES}\Z"
        self._unfinished = re.compile(unfinished)
        self._each_field = re.compile(rf"({field})[{mark}\n]")
        self._record = re.compile(rf"{field}(?:{mark}{field})*+\n")
        # The first choice is only a quicker way to match a line that has no quotes.
        self._pieces = re.compile(rf'[^"\n]*+\n|{self._record.pattern}|{unfinished}|.*\n')

    def exactly(self, width: int, *, spare: bool) -> re.Pattern[str]:
        """Return a pattern whose group is *width* fields. With *spare*, empty ones may follow."""
        rest = f"[{self._mark} ]*+" if spare else ""
        return re.compile(rf"({self._field}(?:{self._mark}{self._field}){{{width - 1}}}){rest}\n")

    def split(self, text: str) -> list[str]:
        """Cut text into records and malformed lines. The last may end inside its quotes."""
        return self._pieces.findall(text)

    def fields(self, record: str) -> list[str] | None:
        """Return a record's fields, without quotes or outer spaces, or None if it is malformed."""
        if not self._record.fullmatch(record):
            return None
        fields = [field.strip() for field in self._each_field.findall(record)]
        if not self.quoted:
            return fields
        return [f[1:-1].replace('""', '"').strip() if f[:1] == '"' else f for f in fields]

    def unpadded(self, record: str) -> str:
        return self.delimiter.join(f.strip(" ") for f in self._each_field.findall(record + "\n"))

    def records(self, text: str, lines: _lines.Lines) -> list[str]:
        """Cut a chunk into records, reading on from *lines* if it ends inside quotes."""
        records = self.split(text)
        room = _lines.MAX_LINE
        while self._unfinished.match(records[-1]):
            last = records.pop()
            more = "".join(self._until_closed(lines, lines.number - last.count("\n"), room))
            room -= len(more)
            if not more:  # The quote is never closed, so its line is malformed.
                line, _, more = last.partition("\n")
                records.append(line + "\n")
                last = ""
                if not more:
                    break
            records += self.split(last + more)
        return records

    def _until_closed(self, lines: _lines.Lines, opened: int, room: int) -> Iterator[str]:
        while line := lines.read():
            # Each line is charged for more than its text, as it costs more to read and to hold.
            room -= max(len(line), 64)
            if room < 0:
                raise PipelineError(
                    f"{lines.path}, line {opened}: a quote is still open at line {lines.number}, "
                    "past the limit on a row's length. Close it, or give quoted=False."
                )
            yield line
            if '"' in line and not self._unfinished.match('"' + line):
                return
