"""The public file sources."""

from collections.abc import Mapping
from typing import Any, Literal

from orchestra.dataset import _validation
from orchestra.dataset._dataset import Dataset, Names, OnError, Workers
from orchestra.dataset._files import _options
from orchestra.dataset._files._json_lines import JSONLinesReader
from orchestra.dataset._files._paths import Files, expand
from orchestra.dataset._files._text import TextReader
from orchestra.dataset._stages.files import file_plan
from orchestra.support import checks, require


class TextFileDataset(Dataset):
    """A row for each line, without its line ending, in the one column "text".

    *files* is a path, a glob or a list of them; they may be gzipped. Rows come in order unless
    `shuffle=True`. With `on_error="skip"`, rows that cannot be read are dropped. *encoding* is
    needed only for files that are not UTF-8, UTF-16, UTF-32 or Windows-1252.
    """

    def __init__(
        self,
        files: Files,
        num_samples: int | None = None,
        num_parallel_workers: Workers = None,
        shuffle: bool | None = None,
        *,
        on_error: OnError = "raise",
        encoding: str | None = None,
        skip_blank_lines: bool = False,
    ) -> None:
        paths = expand(files)
        reader = TextReader(
            encoding=_options.encoding(encoding),
            skip_blank_lines=checks.flag("skip_blank_lines", skip_blank_lines),
        )
        plan = file_plan(paths, reader, num_samples, num_parallel_workers, shuffle, on_error)
        super().__init__(plan)


class CSVDataset(Dataset):
    """Rows of CSV files, with the columns that their header names. See `TextFileDataset` too.

    *delimiter*, *decimal* and *header_line* (from 1) are found from each file unless they are
    given. *column_names* names the columns of files that have no header, and *columns* chooses
    those to read. On first use, one pass over the files finds the type of each column that
    *column_types* does not give as `int`, `float`, `bool` or `str`. With `quoted=False`, a
    quote is an ordinary character.
    """

    def __init__(
        self,
        files: Files,
        num_samples: int | None = None,
        num_parallel_workers: Workers = None,
        shuffle: bool | None = None,
        *,
        on_error: OnError = "raise",
        encoding: str | None = None,
        delimiter: str | None = None,
        quoted: bool = True,
        decimal: Literal[".", ","] | None = None,
        header_line: int | None = None,
        column_names: Names = None,
        columns: Names = None,
        column_types: Mapping[str, type] | None = None,
    ) -> None:
        require("pyarrow", extra="tables", needed_by="CSVDataset")
        from orchestra.dataset._files._csv import CSVReader

        paths = expand(files)
        reader = CSVReader(
            paths=paths,
            encoding=_options.encoding(encoding),
            delimiter=_options.delimiter(delimiter),
            quoted=checks.flag("quoted", quoted),
            decimal=_options.decimal(decimal),
            header_line=None
            if header_line is None
            else checks.whole("header_line", header_line, 1),
            column_names=_validation.names("column_names", column_names),
            columns=_validation.names("columns", columns),
            column_types=_options.column_types(column_types, allow_lists=False),
        )
        plan = file_plan(paths, reader, num_samples, num_parallel_workers, shuffle, on_error)
        super().__init__(plan)


class JSONLinesDataset(Dataset):
    """A row for each line's object, with a column for each field. See `TextFileDataset` too.

    On first use, one pass over the files finds the fields and their types. It is not needed if
    *columns* chooses the fields and *column_types* gives each one's type, such as `list[int]`.
    """

    def __init__(
        self,
        files: Files,
        num_samples: int | None = None,
        num_parallel_workers: Workers = None,
        shuffle: bool | None = None,
        *,
        on_error: OnError = "raise",
        encoding: str | None = None,
        columns: Names = None,
        column_types: Mapping[str, Any] | None = None,
    ) -> None:
        paths = expand(files)
        reader = JSONLinesReader(
            paths=paths,
            encoding=_options.encoding(encoding),
            columns=_validation.names("columns", columns),
            column_types=_options.column_types(column_types, allow_lists=True),
        )
        plan = file_plan(paths, reader, num_samples, num_parallel_workers, shuffle, on_error)
        super().__init__(plan)


class ParquetDataset(Dataset):
    """Rows of Parquet files, in the types that they store. See `TextFileDataset` too.

    *columns* chooses those to read. Each field of a struct is a column, such as "image.bytes".
    """

    def __init__(
        self,
        files: Files,
        num_samples: int | None = None,
        num_parallel_workers: Workers = None,
        shuffle: bool | None = None,
        *,
        on_error: OnError = "raise",
        columns: Names = None,
    ) -> None:
        require("pyarrow", extra="tables", needed_by="ParquetDataset")
        from orchestra.dataset._files._parquet import ParquetReader

        paths = expand(files)
        reader = ParquetReader(paths=paths, columns=_validation.names("columns", columns))
        plan = file_plan(paths, reader, num_samples, num_parallel_workers, shuffle, on_error)
        super().__init__(plan)
