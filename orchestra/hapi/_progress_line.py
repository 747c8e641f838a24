"""The text of `ProgBarLogger`'s progress lines."""

import shutil
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from orchestra.codec import is_tensor
from orchestra.support import printable

_WIDEST_BAR = 30
_NARROWEST_BAR = 5
_COLUMNS_BESIDE_BAR = 50


def progress_line(
    count: int,
    total: int | None,
    names: Iterable[str],
    logs: Mapping[str, Any],
    *,
    seconds_per_step: float,
    with_bar: bool,
) -> str:
    """Return the line for *count* batches of *total*, with those of *names* that *logs* has."""
    head = f"step {count:3}" if total is None else f"step {count:{len(str(total))}}/{total}"
    parts = [
        " ".join([f"{printable(str(name))}:", *_values(logs[name])])
        for name in names
        if name in logs
    ]
    if with_bar and total:
        head += f" [{_bar(count, total)}]"
        if count < total:
            parts.append(f"ETA: {_time_left(seconds_per_step * (total - count))}")
    return " - ".join([head, *parts, _pace(seconds_per_step)])


def _bar(count: int, total: int) -> str:
    room = shutil.get_terminal_size().columns - _COLUMNS_BESIDE_BAR
    width = max(_NARROWEST_BAR, min(_WIDEST_BAR, room))
    if count >= total:
        return "=" * width
    filled = width * count // total
    return ("=" * (filled - 1) + ">" if filled else "").ljust(width, ".")


def _values(value: Any) -> Iterator[str]:
    if isinstance(value, np.ndarray) or is_tensor(value):
        value = value.tolist()
    if isinstance(value, list | tuple):
        for item in value:
            yield from _values(item)
    elif isinstance(value, float | np.floating):
        yield format(float(value), ".4f" if abs(float(value)) > 0.001 else ".4e")
    else:
        yield printable(str(value))


def _time_left(seconds: float) -> str:
    minutes, second = divmod(int(seconds), 60)
    if seconds > 3600:
        return f"{minutes // 60}:{minutes % 60:02}:{second:02}"
    return f"{minutes}:{second:02}" if seconds > 60 else f"{int(seconds)}s"


def _pace(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.0f}s/step"
    return f"{seconds * 1e3:.0f}ms/step" if seconds >= 1e-3 else f"{seconds * 1e6:.0f}us/step"
