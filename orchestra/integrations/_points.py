"""Turns entries of the log history into what trackers show: one value for each step and tag."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from orchestra.codec import to_plain

Value = int | float | str
Row = dict[str, Value]
Rows = dict[int, Row]
"""By step, in rising order."""

_LARGEST_INT = 2**63 - 1


def rows_of(entries: Iterable[Any]) -> Rows:
    """Merge the entries of each step. Where two have one key, the later value wins."""
    rows: Rows = {}
    for entry in entries:
        # A callback may have appended anything to the history.
        if isinstance(entry, Mapping) and isinstance(step := entry.get("step"), int):
            for key, value in to_plain(entry, "logs", is_new=False).items():
                if key != "step" and value is not None:
                    rows.setdefault(step, {})[tag_of(key)] = _shown(value)
    return dict(sorted(rows.items()))


def tag_of(key: str) -> str:
    """Return the name that Transformers' trackers give to a key of the logs."""
    section, separator, name = _encodable(key).partition("_")
    is_sectioned = separator and section in ("eval", "test")
    return f"{section}/{name}" if is_sectioned else f"train/{section}{separator}{name}"


def same(a: Value | None, b: Value | None) -> bool:
    """Compare so that NaN equals NaN."""
    return a == b or (a != a and b != b)


def _shown(value: Any) -> Value:
    if isinstance(value, float):
        return value
    if isinstance(value, int) and abs(value) <= _LARGEST_INT:
        return int(value)
    return _encodable(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))


def _encodable(text: str) -> str:
    """Escape lone surrogates, which undecodable file names have and UTF-8 refuses."""
    return text.encode(errors="backslashreplace").decode()
