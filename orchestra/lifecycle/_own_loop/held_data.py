"""Notices that the code which a resume runs again has put other data into a `DataLoader`."""

import sys
from collections.abc import Iterator
from itertools import islice
from math import prod
from typing import Any

import numpy as np

from orchestra.codec import is_tensor
from orchestra.codec.arrays import fingerprint
from orchestra.dataset.internal import LoaderSource
from orchestra.state import digests

_ELEMENTS, _ITEMS, _BRANCHES, _DEPTH = 1 << 16, 256, 16, 5


class HeldData:
    """Samples the arrays and lists of one loop's dataset. No row is fetched for it."""

    def __init__(self, saved: dict[str, Any] | None = None) -> None:
        self._dataset: Any = None
        self._digests: dict[str, Any] = saved["digests"] if saved else {}
        self._changing: set[str] = set(saved["changing"] if saved else ())
        """What has changed during a loop is a cache, or a part that the steps write to."""
        self.wrong: dict[str, Any] | None = None
        """By path, what is not as at the save. It is None unless a resume has yet to say so."""

    def open(self, data: Any, *, is_resumed: bool) -> None:
        self._dataset = data.dataset if LoaderSource.takes(data) else None
        before, self._digests = self._digests, self._taken()
        differing = {path for path, each in before.items() if self._digests.get(path, each) != each}
        if is_resumed:
            self.wrong = {p: each for p, each in self._found() if p in differing - self._changing}
        elif self.wrong:  # no step has read it yet, and the script may have made it anew
            self.wrong = {
                p: each
                for p, each in self._found()
                if self.wrong.get(p) is each and p not in differing
            }

    def leave(self) -> None:
        self.state()
        self._dataset = None

    def state(self) -> dict[str, Any]:
        if self._dataset is not None:
            now = self._taken()
            self._changing |= {
                path for path, each in now.items() if self._digests.get(path) != each
            }
        return {"digests": self._digests, "changing": sorted(self._changing)}

    def _taken(self) -> dict[str, Any]:
        return {path: _digest_of(each) for path, each in self._found()}

    def _found(self) -> Iterator[tuple[str, Any]]:
        return _data_in(self._dataset, "dataset", _DEPTH)


def _digest_of(value: Any) -> int | str:
    if isinstance(value, list | tuple):
        return digests.of_batch(_sample_of(value))
    return fingerprint(value[:: prod(value.shape) // _ELEMENTS + 1])


def _sample_of(items: Any) -> Any:
    return items[:: len(items) // _ITEMS + 1]


def _data_in(value: Any, path: str, depth: int) -> Iterator[tuple[str, Any]]:
    inside: dict[str, Any] = {}
    if is_tensor(value) or type(value) is np.ndarray:
        if _is_plain(value) and value.ndim:
            yield path, value
    elif type(value) in (list, tuple) and len(value) > _BRANCHES:
        if all(each is not None for each in _sample_of(value)):  # or it is a cache with gaps
            yield path, value
    elif type(value) in (list, tuple):
        if value and all(type(each) in (int, float) for each in value):
            yield path, value
        inside = {f"[{index}]": each for index, each in enumerate(value)}
    elif type(value) is dict:
        inside = {f"[{k!r}]": v for k, v in islice(value.items(), _BRANCHES) if type(k) is str}
    elif value is not None and (
        depth == _DEPTH or isinstance(value, sys.modules["torch"].utils.data.Dataset)
    ):
        inside = {f".{name}": each for name, each in getattr(value, "__dict__", {}).items()}
    for name, each in inside.items() if depth else ():
        yield from _data_in(each, path + name, depth - 1)


def _is_plain(array: Any) -> bool:
    if isinstance(array, np.ndarray):
        return array.dtype.kind in "biufc"
    is_odd = array.is_nested or array.is_meta or array.is_quantized
    return str(array.layout) == "torch.strided" and not is_odd
