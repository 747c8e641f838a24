"""The public file sources."""

from collections.abc import Mapping
from typing import Any, Literal

from orchestra.dataset import _validation
from orchestra.dataset._dataset import Dataset, Names, OnError, Workers
from orchestra.dataset._files import _options
from orchestra.dataset._files._file import File
from orchestra.dataset._files._index import IndexingReader
from orchestra.dataset._files._json_lines import JSONLinesFormat
from orchestra.dataset._files._paths import Files, expand
from orchestra.dataset._files._protocol import Format
from orchestra.dataset._files._tar import TarFormat
from orchestra.dataset._files._text import TextFormat
from orchestra.dataset._stages.files import file_plan
from orchestra.support import checks, require


class TextFileDataset(Dataset):
    r"""A row for each line of some files, without its line ending, in the one column "text".

    On first use, one pass makes an index of the rows, which is cached. The dataset then has a
    length and a full shuffle. Compressed files cannot be indexed, and are streamed.

    Args:
        files: A path, a glob, an `s3://`, `gs://` or `az://` URL, or a list of them.
        num_samples: End each pass after this many rows.
        num_parallel_workers: Accepted, but files are read on one thread.
        shuffle: Give the rows in a new order in each pass. By default they are in file order.
            Streamed files and those in a bucket are shuffled a window at a time.
        on_error: `"skip"` drops a row that cannot be read. The dataset then has no length.
        index: False streams the files without making an index.
        encoding: Needed for files that are not UTF-8, UTF-16 or UTF-32.
        skip_blank_lines: Leave out blank lines, which are otherwise rows.

    Raises:
        ValueError: A glob matches no file.

    Examples:
        >>> import pathlib, orchestra.dataset as ds
        >>> size = pathlib.Path("notes.txt").write_text("one\ntwo\n")
        >>> [text.item() for [text] in ds.TextFileDataset("*.txt")]
        ['one', 'two']
    """

    def __init__(
        self,
        files: Files,
        num_samples: int | None = None,
        num_parallel_workers: Workers = None,
        shuffle: bool | None = None,
        *,
        on_error: OnError = "raise",
        index: bool = True,
        encoding: str | None = None,
        skip_blank_lines: bool = False,
    ) -> None:
        paths = expand(files)
        format = TextFormat(
            encoding=_options.encoding(encoding),
            skip_blank_lines=checks.flag("skip_blank_lines", skip_blank_lines),
        )
        reader = _reader(paths, format, index)
        plan = file_plan(paths, reader, num_samples, num_parallel_workers, shuffle, on_error)
        super().__init__(plan)


class CSVDataset(Dataset):
    """Rows of CSV files, with the columns that their header names. See `TextFileDataset` too.

    *delimiter*, *decimal* and *header_line* (from 1) are found from each file unless they are
    given. *column_names* names the columns of files that have no header, and *columns* chooses
    those to read. On first use, one pass over the files finds the type of each column that
    *column_types* does not give as `int`, `float`, `bool` or `str`. With `quoted=False`, a
    quote is an ordinary character. `quoted="multiline"` accepts quoted lines that look like rows.
    """

    def __init__(
        self,
        files: Files,
        num_samples: int | None = None,
        num_parallel_workers: Workers = None,
        shuffle: bool | None = None,
        *,
        on_error: OnError = "raise",
        index: bool = True,
        encoding: str | None = None,
        delimiter: str | None = None,
        quoted: bool | Literal["multiline"] = True,
        decimal: Literal[".", ","] | None = None,
        header_line: int | None = None,
        column_names: Names = None,
        columns: Names = None,
        column_types: Mapping[str, type] | None = None,
    ) -> None:
        require("pyarrow", extra="tables", needed_by="CSVDataset")
        from orchestra.dataset._files._csv import CSVFormat

        paths = expand(files)
        format = CSVFormat(
            paths=paths,
            encoding=_options.encoding(encoding),
            delimiter=_options.delimiter(delimiter),
            quoted=quoted if quoted == "multiline" else checks.flag("quoted", quoted),
            decimal=_options.decimal(decimal),
            header_line=None
            if header_line is None
            else checks.whole("header_line", header_line, 1),
            column_names=_validation.names("column_names", column_names),
            columns=_validation.names("columns", columns),
            column_types=_options.column_types(column_types, allow_lists=False),
            wants_index=index,
        )
        reader = _reader(paths, format, index)
        plan = file_plan(paths, reader, num_samples, num_parallel_workers, shuffle, on_error)
        super().__init__(plan)


class JSONLinesDataset(Dataset):
    """A row for each line's object, with a column for each field. See `TextFileDataset` too.

    *columns* chooses the fields. The first pass finds the type of each that *column_types* does
    not give, such as `list[int]`. With `object`, a value's `item()` is Python's lists and dicts.
    """

    def __init__(
        self,
        files: Files,
        num_samples: int | None = None,
        num_parallel_workers: Workers = None,
        shuffle: bool | None = None,
        *,
        on_error: OnError = "raise",
        index: bool = True,
        encoding: str | None = None,
        columns: Names = None,
        column_types: Mapping[str, Any] | None = None,
    ) -> None:
        paths = expand(files)
        format = JSONLinesFormat(
            paths=paths,
            encoding=_options.encoding(encoding),
            columns=_validation.names("columns", columns),
            column_types=_options.column_types(column_types, allow_lists=True),
        )
        reader = _reader(paths, format, index)
        plan = file_plan(paths, reader, num_samples, num_parallel_workers, shuffle, on_error)
        super().__init__(plan)


class ParquetDataset(Dataset):
    """Rows of Parquet files, in the types that they store. See `TextFileDataset` too.

    *columns* chooses those to read. Each field of a struct is a column, such as "image.bytes",
    and so is the key of folders such as `label=0`. With `column_types={name: object}`, a value's
    `item()` is Python's lists and dicts.
    """

    def __init__(
        self,
        files: Files,
        num_samples: int | None = None,
        num_parallel_workers: Workers = None,
        shuffle: bool | None = None,
        *,
        on_error: OnError = "raise",
        index: bool = True,
        columns: Names = None,
        column_types: Mapping[str, type[object]] | None = None,
    ) -> None:
        require("pyarrow", extra="tables", needed_by="ParquetDataset")
        from orchestra.dataset._files._parquet import ParquetReader

        paths = expand(files)
        types = _options.column_types(column_types, allow_lists=True)
        if any(each.leaf is not object for each in types.values()):
            raise TypeError("Parquet has its own types, so column_types takes only object.")
        reader = ParquetReader(
            paths,
            _validation.names("columns", columns),
            tuple(types),
            wants_index=checks.flag("index", index),
        )
        plan = file_plan(paths, reader, num_samples, num_parallel_workers, shuffle, on_error)
        super().__init__(plan)


class TarDataset(Dataset):
    """Samples of WebDataset shards, with a column for each suffix. See `TextFileDataset` too.

    A sample is a run of members with one name, such as `cat/7.jpg` and `cat/7.cls`. `txt` comes as
    text, `cls` as an integer, `json` as a value whose `item()` is Python's lists and dicts, and any
    other as its bytes. *columns* chooses the suffixes, and may have `"__key__"` for that name.
    """

    def __init__(
        self,
        files: Files,
        num_samples: int | None = None,
        num_parallel_workers: Workers = None,
        shuffle: bool | None = None,
        *,
        on_error: OnError = "raise",
        index: bool = True,
        columns: Names = None,
    ) -> None:
        paths = expand(files)
        reader = _reader(paths, TarFormat(_validation.names("columns", columns)), index)
        plan = file_plan(paths, reader, num_samples, num_parallel_workers, shuffle, on_error)
        super().__init__(plan)


def _reader(paths: tuple[File, ...], format: Format, index: bool) -> IndexingReader:
    return IndexingReader(paths, format, wants_index=checks.flag("index", index))
