"""JSON Lines files: a row for each object, and a column for each field."""

import functools
import json
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import attrs
import msgspec

from orchestra.dataset._files import _json_types
from orchestra.dataset._files._json_types import Kind
from orchestra.dataset._files._lines import Bad, numbered, open_lines
from orchestra.dataset._files._options import ColumnType, check_present
from orchestra.dataset._files._protocol import Block
from orchestra.errors import PipelineError

MAX_NESTING = 32
"""NumPy 1 has no arrays of more dimensions."""
MAX_FIELDS = 10_000

_TOO_DEEP = f"it is nested deeper than the limit of {MAX_NESTING} levels"
_ONE_A_LINE = "JSON Lines has one whole object on each line, with no commas or [ ] around them"

Objects = dict[int, dict[str, Any]]
"""Rows, by their line."""


@attrs.define(eq=False, slots=False, kw_only=True)
class JSONLinesReader:
    unit: str = attrs.field(default="line", init=False)
    paths: tuple[Path, ...]
    encoding: str | None
    columns: tuple[str, ...] | None
    column_types: dict[str, ColumnType]

    def settings(self) -> dict[str, Any]:
        return {
            "format": "jsonl",
            "encoding": self.encoding,
            "columns": list(self.columns or ()),
            "column_types": {name: str(given) for name, given in self.column_types.items()},
        }

    def blocks(self, path: Path, start: Any = None) -> Iterator[Block]:
        types = self._types
        for place, rows, bad in self._objects(path, start):
            misfits = self._misfits(rows)
            kept = {line: row for line, row in rows.items() if line not in misfits}
            columns = [_json_types.column(_field(kept, name), types[name]) for name in types]
            yield Block(place, tuple(types), columns, list(kept), sorted([*bad, *misfits.items()]))

    @functools.cached_property
    def _types(self) -> dict[str, ColumnType]:
        given = self.column_types
        if self.columns and given.keys() >= set(self.columns):
            return {name: given[name] for name in self.columns}
        survey = _Survey(self.columns, given)
        for path in self.paths:
            for _, rows, _ in self._objects(path):
                survey.add(path, rows)
        if survey.fields:
            where = self.paths[0] if len(self.paths) == 1 else "any of the files"
            check_present(where, [*(self.columns or ()), *given], list(survey.fields))
        return {
            name: given.get(name) or _json_types.column_type(survey.fields.get(name, ()))
            for name in self.columns or survey.fields
        }

    def _objects(self, path: Path, start: Any = None) -> Iterator[tuple[Any, Objects, Bad]]:
        with open_lines(path, self.encoding, start) as lines:
            for place, first, text in lines.chunks():
                numbers, texts, bad = numbered(text, first)
                rows = {}
                for number, line in zip(numbers, texts, strict=True):
                    try:
                        if line.strip():
                            rows[number] = _parse(line)
                    except ValueError as error:
                        bad.append((number, str(error)))
                yield place, rows, bad

    def _misfits(self, rows: Objects) -> dict[int, str]:
        misfits: dict[int, str] = {}
        for name, wanted in self._types.items():
            if not _json_types.misfit(_json_types.kinds(_field(rows, name)), wanted):
                continue
            for line, row in rows.items():
                if _json_types.misfit(_json_types.kinds([row.get(name)]), wanted):
                    shown = json.dumps(row.get(name), ensure_ascii=False)[:80]
                    why = f"the field {name!r} is {shown}, which does not fit its type, {wanted}"
                    misfits.setdefault(line, why)
        return misfits


class _Survey:
    """Finds every field, and the place where each kind of value first appears in it."""

    def __init__(self, columns: tuple[str, ...] | None, given: dict[str, ColumnType]) -> None:
        self.fields: dict[str, dict[Kind, str]] = {}
        self._columns = columns
        self._given = given
        self._has_rows = False

    def add(self, path: Path, rows: Objects) -> None:
        for name in dict.fromkeys(chain.from_iterable(rows.values())):
            if name not in self.fields and (len(self.fields) < MAX_FIELDS or self._wants(name)):
                # Earlier rows lacked the field, which is the same as a null.
                self.fields[name] = {(0, "null"): ""} if self._has_rows else {}
        if not self._columns and len(self.fields) > MAX_FIELDS:
            raise PipelineError(
                f"With {path}, the rows have more than the limit of {MAX_FIELDS:,} different "
                "fields. Choose those to read with columns=."
            )
        self._has_rows |= bool(rows)
        for name, seen in self.fields.items():
            is_open = self._wants(name) and name not in self._given
            if is_open and not _json_types.kinds(_field(rows, name)) <= seen.keys():
                for line, row in rows.items():
                    for kind in sorted(_json_types.kinds([row.get(name)]) - seen.keys()):
                        self._note(name, kind, f"{path}, line {line}")

    def _wants(self, name: str) -> bool:
        return not self._columns or name in self._columns

    def _note(self, name: str, kind: Kind, place: str) -> None:
        seen = self.fields[name]
        if other := _json_types.conflict(kind, seen):
            raise PipelineError(
                f"{place}: the field {name!r} has {_json_types.describe(kind)}, but it has "
                f"{_json_types.describe(other)} at {seen[other]}, and a column has one type. Give "
                f"column_types={{{name!r}: str}} to read it as text, or give another type to make "
                "the rows that differ bad rows."
            )
        seen[kind] = place


def _field(rows: Objects, name: str) -> list[Any]:
    return [row.get(name) for row in rows.values()]


def _parse(line: str) -> dict[str, Any]:
    """Return a line's object, or raise a ValueError that says why it has none."""
    try:
        row = _decode(line)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    if not isinstance(row, dict):
        raise ValueError(f"it is not an object. {_ONE_A_LINE}")
    if line.count("[") + line.count("{") > MAX_NESTING and _nesting(row) > MAX_NESTING:
        raise ValueError(_TOO_DEEP)
    return row


def _decode(line: str) -> Any:
    try:
        return msgspec.json.decode(line)
    except msgspec.DecodeError:
        pass  # The standard library is slower, but reads the NaN and Infinity that it writes.
    try:
        value = json.loads(line)
        json.dumps(value, ensure_ascii=False).encode()
    except json.JSONDecodeError as error:
        raise ValueError(
            f"it is not valid JSON ({error.msg}: column {error.colno}). {_ONE_A_LINE}"
        ) from None
    except UnicodeEncodeError:
        raise ValueError("it has a \\u escape that is only half of a character") from None
    return value


def _nesting(value: Any) -> int:
    depth, level = 0, [value]
    while level:
        inside = chain.from_iterable(v.values() if type(v) is dict else v for v in level)
        depth, level = depth + 1, [item for item in inside if type(item) in (dict, list)]
    return depth
