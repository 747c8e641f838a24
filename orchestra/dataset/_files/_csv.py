"""CSV files: a column for each name in the header. Importing this loads Arrow."""

import functools
import re
from collections.abc import Iterator
from itertools import compress
from pathlib import Path
from typing import Any

import attrs
import numpy as np
import pyarrow as pa
import pyarrow.csv

from orchestra.dataset._files import _csv_cells, _encodings
from orchestra.dataset._files._arrays import text_column
from orchestra.dataset._files._csv_layout import Layout, find_layout
from orchestra.dataset._files._csv_survey import Cells, Survey
from orchestra.dataset._files._lines import Bad, open_lines
from orchestra.dataset._files._options import ColumnType, check_present
from orchestra.dataset._files._protocol import Block
from orchestra.dataset._rows import Column


@attrs.frozen
class _Schema:
    types: dict[str, type]
    decimal_marks: dict[Path, str | None]


@attrs.define(eq=False, slots=False, kw_only=True)
class CSVReader:
    unit: str = attrs.field(default="line", init=False)
    paths: tuple[Path, ...]
    encoding: str | None
    delimiter: str | None
    quoted: bool
    decimal: str | None
    header_line: int | None
    column_names: tuple[str, ...] | None
    columns: tuple[str, ...] | None
    column_types: dict[str, ColumnType]

    def settings(self) -> dict[str, Any]:
        return {
            "format": "csv",
            "encoding": self.encoding,
            "delimiter": self.delimiter,
            "quoted": self.quoted,
            "decimal": self.decimal,
            "header_line": self.header_line,
            "column_names": list(self.column_names or ()),
            "columns": list(self.columns or ()),
            "column_types": {name: str(given) for name, given in self.column_types.items()},
        }

    def blocks(self, path: Path, start: Any = None) -> Iterator[Block]:
        schema = self._schema
        for cells in self._cells(path, start):
            yield _converted(cells, schema.types, schema.decimal_marks.get(path, self.decimal))

    @functools.cached_property
    def _layouts(self) -> dict[Path, Layout]:
        """The layout of each file that is not empty."""
        find = functools.partial(
            find_layout,
            encoding=self.encoding,
            delimiter=self.delimiter,
            quoted=self.quoted,
            header_line=self.header_line,
            column_names=self.column_names,
        )
        return {path: layout for path in self.paths if (layout := find(path))}

    @functools.cached_property
    def _names(self) -> tuple[str, ...]:
        everywhere = (name for layout in self._layouts.values() for name in layout.names)
        names = self.columns or tuple(dict.fromkeys(everywhere))
        for path, layout in self._layouts.items():
            check_present(path, [*names, *self.column_types], layout.names)
        return names

    @functools.cached_property
    def _schema(self) -> _Schema:
        given = {name: each.leaf for name, each in self.column_types.items()}
        inferred = [name for name in self._names if name not in given]
        survey, marks = Survey(inferred, self.decimal), {}
        for path, layout in self._layouts.items() if inferred else ():
            marks[path] = survey.add(path, self._cells(path), layout.grammar.delimiter)
        survey.warn_of_stray_text()
        return _Schema({n: given.get(n) or survey.column_type(n) for n in self._names}, marks)

    def _cells(self, path: Path, start: Any = None) -> Iterator[Cells]:
        if not (layout := self._layouts.get(path)):
            return
        with open_lines(path, self.encoding, start) as lines:
            while lines.number < layout.first_line and lines.read():
                pass
            for place, first, text in lines.chunks():
                rows, numbers, bad = _sifted(layout, layout.grammar.records(text, lines), first)
                columns = _parsed(layout, rows, self._names)
                yield Cells(place, columns, numbers, bad)


def _sifted(layout: Layout, records: list[str], line: int) -> tuple[list[str], list[int], Bad]:
    """Return the records that are rows, their lines, and the bad ones. Blank ones are dropped."""
    grammar, width = layout.grammar, len(layout.names)
    as_row = grammar.exactly(width, spare=layout.spare).fullmatch
    mark = re.escape(grammar.delimiter)
    # In a file of one column, "" is the way to write an empty value.
    is_blank = re.compile(rf'(?:[\s{mark}]|""(?={mark})|(?<={mark})"")*+').fullmatch
    header = layout.header if width > 1 else None
    is_intact = _encodings.is_intact("".join(records))
    rows, numbers, bad = [], [], []
    for record in records:
        if is_blank(record) or record == header:
            pass
        elif not is_intact and (problem := _encodings.problem(record)):
            bad.append((line, problem))
        elif row := as_row(record):
            rows.append(grammar.unpadded(row[1]) if grammar.padded else row[1])
            numbers.append(line)
        else:
            bad.append((line, _malformed(layout, record)))
        line += record.count("\n")
    return rows, numbers, bad


def _malformed(layout: Layout, record: str) -> str:
    fields = layout.grammar.fields(record)
    if fields is None:
        return (
            'a quote is not closed where its field ends. Inside quotes, write a quote as "", or '
            "give quoted=False if quotes are ordinary characters in this file"
        )
    return (
        f"it has {len(fields)} field(s), but there are {len(layout.names)} column(s): "
        f"{', '.join(layout.names)[:200]}. Quote fields that hold {layout.grammar.delimiter!r}, or "
        "if those are not the columns, give delimiter= or header_line="
    )


def _parsed(layout: Layout, rows: list[str], names: tuple[str, ...]) -> dict[str, Any]:
    if not rows:
        return {name: pa.array([], pa.string()) for name in names}
    data = "\n".join([*rows, ""]).encode()
    table = pyarrow.csv.read_csv(
        pa.BufferReader(data),
        pyarrow.csv.ReadOptions(
            column_names=layout.names, use_threads=False, block_size=len(data) + 1
        ),
        pyarrow.csv.ParseOptions(
            delimiter=layout.grammar.delimiter,
            quote_char=layout.grammar.quoted and '"',
            newlines_in_values=True,
            ignore_empty_lines=False,
        ),
        pyarrow.csv.ConvertOptions(
            column_types=dict.fromkeys(names, pa.string()), include_columns=names
        ),
    )
    return {name: table[name].combine_chunks() for name in names}


def _converted(cells: Cells, types: dict[str, type], mark: str | None) -> Block:
    numbers: dict[str, Any] = {}
    misfits: dict[int, str] = {}
    kept = np.ones(len(cells.lines), dtype=bool)
    for wanted in (int, float, bool):
        if not (names := [name for name in types if types[name] is wanted]):
            continue
        values, valid = _csv_cells.convert([cells.columns[name] for name in names], wanted, mark)
        numbers |= zip(names, values, strict=True)
        for index, row in np.argwhere(~valid):
            value = cells.columns[names[index]][row].as_py()
            misfits.setdefault(cells.lines[row], _misfit(names[index], value, wanted))
        kept &= valid.all(axis=0)
    columns: list[Column] = [
        numbers[name][kept]
        if name in numbers
        else text_column(cells.columns[name].filter(kept).to_pylist())
        for name in types
    ]
    lines = list(compress(cells.lines, kept.tolist()))
    return Block(cells.start, tuple(types), columns, lines, sorted([*cells.bad, *misfits.items()]))


def _misfit(name: str, value: str, wanted: type) -> str:
    advice = ". Give the decimal mark with decimal=" if wanted is float and "," in value else ""
    return f"the column {name!r} is {value[:80]!r}, which is no {wanted.__name__}{advice}"
