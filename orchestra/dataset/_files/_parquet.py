"""Parquet files. Importing this loads Arrow."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import attrs
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from orchestra.dataset._files import _arrow_columns as arrow
from orchestra.dataset._files._arrays import MAX_EXACT
from orchestra.dataset._files._options import check_present
from orchestra.dataset._files._paths import open_bytes
from orchestra.dataset._files._protocol import Block
from orchestra.errors import PipelineError

BLOCK_BYTES = 2**21
BLOCK_ROWS = 4096
"""A second bound, because a file records its sizes with repeated values stored once."""


@attrs.define(eq=False, slots=False, kw_only=True)
class ParquetReader:
    unit: str = attrs.field(default="row", init=False)
    paths: tuple[Path, ...]
    columns: tuple[str, ...] | None

    def settings(self) -> dict[str, Any]:
        return {"format": "parquet", "columns": list(self.columns or ())}

    def blocks(self, path: Path, start: Any = None) -> Iterator[Block]:
        types = self._types
        for place, rows, table in _tables(path, list(types), start):
            columns = [arrow.column(_cast(path, table, name, types[name])) for name in types]
            yield Block(place, tuple(types), columns, rows)

    def count_rows(self) -> int:
        return self._row_count

    @functools.cached_property
    def _row_count(self) -> int:
        count = 0
        for path in self.paths:
            with _open(path) as file:
                count += file.metadata.num_rows
        return count

    @functools.cached_property
    def _types(self) -> dict[str, Any]:
        schemas, doubtful = {}, set()
        for path in self.paths:
            with _open(path) as file:
                schemas[path] = _flat(file.schema_arrow.empty_table()).schema
                doubtful |= _may_have_nulls(file.metadata, schemas[path].names)
        everywhere = (name for schema in schemas.values() for name in schema.names)
        names = self.columns or tuple(dict.fromkeys(everywhere))
        for path, schema in schemas.items():
            check_present(path, names, schema.names)
        types = {name: _common_type(name, schemas) for name in names}
        return types | self._widened({n: types[n] for n in names if n in doubtful})

    def _widened(self, types: dict[str, Any]) -> dict[str, Any]:
        """Return types for the integer and boolean columns that have nulls, which NumPy's lack."""
        leaves = {name: arrow.leaf_type(kind) for name, kind in types.items()}
        names = [n for n, leaf in leaves.items() if pa.types.is_integer(leaf) or leaf == pa.bool_()]
        with_nulls, inexact = set(), set()
        for path in self.paths if names else ():
            for _, _, table in _tables(path, names):
                for name in names:
                    values = arrow.leaves(_cast(path, table, name, types[name]))
                    if values.null_count:
                        with_nulls.add(name)
                    if any(
                        abs(end or 0) > MAX_EXACT for end in pc.min_max(values).as_py().values()
                    ):
                        inexact.add(name)
        return {
            name: arrow.with_leaf(
                types[name], pa.large_string() if name in inexact else pa.float64()
            )
            for name in with_nulls
        }


@contextlib.contextmanager
def _open(path: Path) -> Iterator[Any]:
    with open_bytes(path) as binary:
        try:
            # Without a buffer, or with read-ahead, Arrow holds a whole row group at once.
            yield pq.ParquetFile(binary, buffer_size=BLOCK_BYTES, pre_buffer=False)
        except pa.ArrowException as error:
            raise PipelineError(
                f"Cannot read {path} as Parquet: {error} Check that it is one, and complete."
            ) from error


def _tables(path: Path, names: list[str], start: Any = None) -> Iterator[tuple[Any, range, Any]]:
    """Yield runs of rows: where each starts, its rows' numbers, and its columns."""
    first_group, skipped = start or (0, 0)
    with _open(path) as file:
        groups = [file.metadata.row_group(index) for index in range(file.num_row_groups)]
        row = 1 + sum(group.num_rows for group in groups[:first_group])
        for index, group in islice(enumerate(groups), first_group, None):
            size = BLOCK_BYTES * group.num_rows // max(group.total_byte_size, 1)
            size = min(max(size, 1), BLOCK_ROWS)
            batches = file.iter_batches(size, [index], names, use_threads=False)
            for number, batch in enumerate(batches):
                rows = range(row, row := row + len(batch))
                if index > first_group or number >= skipped:
                    yield [index, number], rows, _flat(pa.Table.from_batches([batch]))


def _cast(path: Path, table: Any, name: str, kind: Any) -> Any:
    try:
        return table[name].combine_chunks().cast(kind)
    except pa.ArrowException as error:
        raise PipelineError(
            f"The column {name!r} of {path} does not fit {kind}, its type in the other files: "
            f"{error}. Convert the file, or leave the column out with columns=."
        ) from error


def _flat(table: Any) -> Any:
    """Return the table with a column, such as "image.bytes", for each field of a struct."""
    while any(map(pa.types.is_struct, table.schema.types)):
        table = table.flatten()
    return table


def _may_have_nulls(metadata: Any, names: Sequence[str]) -> set[str]:
    """Return the columns that the file's statistics do not show to be free of nulls."""
    doubtful = set()
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        for chunk in map(group.column, range(group.num_columns)):
            known = chunk.statistics
            if not (known and known.has_null_count and known.null_count == 0):
                doubtful.add(chunk.path_in_schema)
    return {n for n in names if any(f"{path}.".startswith(f"{n}.") for path in doubtful)}


def _common_type(name: str, schemas: dict[Path, Any]) -> Any:
    common = pa.schema({name: pa.null()})
    for path, schema in schemas.items():
        if schema.names.count(name) > 1:
            raise PipelineError(f"{path} has several columns named {name!r}. Rename them.")
        own = pa.schema({name: arrow.plain_type(schema.field(name).type)})
        try:
            common = pa.unify_schemas([common, own], promote_options="permissive")
        except pa.ArrowException as error:
            raise PipelineError(
                f"The column {name!r} is {schema.field(name).type} in {path}, but "
                f"{common.types[0]} in the files before it, and a column has one type. "
                "Convert the file, or leave the column out with columns=."
            ) from error
    return common.types[0]
