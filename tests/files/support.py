"""Writing small files, and reading datasets as plain values."""

import json
from pathlib import Path


def write(content, name="data", encoding="utf-8"):
    path = Path(name)
    path.write_bytes(content if isinstance(content, bytes) else content.encode(encoding))
    return path


def json_lines(rows, name="data"):
    return write("".join(json.dumps(row) + "\n" for row in rows), name)


def rows(dataset):
    return list(dataset.create_dict_iterator(num_epochs=1))


def columns(dataset):
    found = rows(dataset)
    return {name: [row[name].tolist() for row in found] for name in (found[0] if found else ())}


def assert_same(found, expected):
    """Unlike `==`, this tells 1 from 1.0 and from True, and takes NaN as equal to itself."""
    assert repr(found) == repr(expected)
