"""Copies of live values that can be compared later, and the words for where two of them differ."""

import datetime
import itertools
import math
import operator
import random
import sys
import sysconfig
import types
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from enum import Enum
from numbers import Number
from pathlib import PurePath
from typing import Any, NamedTuple
from uuid import UUID

import attrs
import numpy as np

from orchestra.codec import is_jax_array, is_tensor
from orchestra.codec.arrays import fingerprint
from orchestra.dataset import Knob
from orchestra.events.internal import is_timing

Snapshot = Any
"""A scalar, one of the classes below, a list of snapshots, or a dict of them by `.x` or `[x]`."""

_MOST_DEPTH = 8
_MOST_ITEMS = 2000
_MOST_ELEMENTS_KEPT = 4096
_INSTALLED = (sysconfig.get_path("purelib"), sysconfig.get_path("platlib"))
_TOLD_BY_REPR = (
    *(datetime.date, datetime.time, datetime.timedelta),
    *(Enum, Number, PurePath, UUID, itertools.count, range),
)
_SIZED_ITERATORS: tuple[type, ...] = (type(iter([])), type(iter(())), type(iter(range(0))))


class Special(Enum):
    HANDLE = "a live object"
    """A file, a lock, a client and the like. It says nothing, so it differs from nothing."""
    MISSING = "missing"
    NAN = "nan"


@attrs.frozen
class _Digest:
    checksum: str
    shown: str
    elements: Any = attrs.field(default=None, eq=False)
    """Those of a small array."""


class Difference(NamedTuple):
    path: str
    one: str
    other: str

    def told(self, first_run: str, second_run: str) -> str:
        if self.one == self.other:
            return f"{self.path}, {self.one}, differs between {first_run} and {second_run}"
        return f"{self.path} is {self.one} in {first_run}, but {self.other} in {second_run}"


class Camera:
    """Takes snapshots. It looks into the objects of the user's own code and of *packages*, except
    for the *handles*."""

    def __init__(self, packages: Collection[str] = (), handles: Collection[object] = ()) -> None:
        self._packages = packages
        self._handles = handles
        self._open: set[int] = set()

    def take(self, value: Any) -> Snapshot:
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, float) and math.isnan(value):
            return Special.NAN
        if value is None or isinstance(value, int | float | str | bytes):
            return value
        is_too_deep = id(value) in self._open or len(self._open) >= _MOST_DEPTH
        if is_too_deep or any(value is handle for handle in self._handles):
            return Special.HANDLE
        self._open.add(id(value))
        try:
            return self._inside(value)
        finally:
            self._open.remove(id(value))

    def is_users(self, cls: Any) -> bool:
        """Tell whether a class or a function is not just some library's."""
        name = getattr(cls, "__module__", None) or ""
        package, file = name.partition(".")[0], getattr(sys.modules.get(name), "__file__", None)
        is_library = package in sys.stdlib_module_names or str(file).startswith(_INSTALLED)
        return package in self._packages or not (is_library or package == "orchestra")

    def _inside(self, value: Any) -> Snapshot:
        if isinstance(value, np.ndarray) or is_tensor(value) or is_jax_array(value):
            return _array(value)
        if isinstance(value, Mapping):
            return self._entries(value)
        if isinstance(value, list | tuple | deque | bytearray):
            return list(map(self.take, itertools.islice(value, *_last_of(value))))
        if isinstance(value, set | frozenset):
            return sorted(map(self.take, value), key=repr)
        if isinstance(value, _TOLD_BY_REPR):
            return _Digest(repr(value), repr(value))
        if (state := _generator_state(value)) is not None:
            return _Digest(fingerprint(state), "a random generator")
        if (fields := self._fields(value)) is not None:
            return {f".{name}": self.take(field) for name, field in fields.items()}
        return Special.HANDLE

    def _entries(self, mapping: Mapping[Any, Any]) -> Snapshot:
        return {
            f"[{key!r}]": self.take(item)
            for key, item in itertools.islice(mapping.items(), *_last_of(mapping))
            if not (isinstance(key, str) and is_timing(key))
        }

    def _fields(self, value: Any) -> Mapping[str, Any] | None:
        if isinstance(value, Knob):
            return {"value": value.value}
        if isinstance(value, types.GeneratorType):
            return value.gi_frame.f_locals if value.gi_frame else {}
        if isinstance(value, _SIZED_ITERATORS):
            return {"items_left": operator.length_hint(value)}
        if isinstance(value, types.FunctionType) and self.is_users(value):
            return closure_of(value)
        if isinstance(value, types.SimpleNamespace):
            return vars(value)
        if isinstance(value, type | types.ModuleType):
            return None
        # A module, such as an averaged copy of the model.
        if hasattr(type(value), "named_parameters") and hasattr(type(value), "state_dict"):
            return dict(value.state_dict())
        return attributes_of(value) if self.is_users(type(value)) else None


def attributes_of(value: object) -> dict[str, Any]:
    slots = (
        name
        for cls in type(value).__mro__
        for name, member in vars(cls).items()
        if isinstance(member, types.MemberDescriptorType) and hasattr(value, name)
    )
    return {**{name: getattr(value, name) for name in slots}, **getattr(value, "__dict__", {})}


def closure_of(function: types.FunctionType) -> dict[str, Any]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    variables = {}
    for name, cell in cells:
        try:
            variables[name] = cell.cell_contents
        except ValueError:  # not assigned yet
            continue
    return variables


def differences(one: Snapshot, other: Snapshot, path: str) -> Iterator[Difference]:
    if one is Special.HANDLE or other is Special.HANDLE or one == other:
        return
    if isinstance(one, dict) and isinstance(other, dict):
        for key in one | other:
            mine, theirs = (side.get(key, Special.MISSING) for side in (one, other))
            yield from differences(mine, theirs, path + key)
    elif isinstance(one, list) and isinstance(other, list) and len(one) == len(other):
        for index, (mine, theirs) in enumerate(zip(one, other, strict=True)):
            yield from differences(mine, theirs, f"{path}[{index}]")
    elif isinstance(one, list) and isinstance(other, list) and _are_handles(one + other):
        return
    else:
        yield _element_difference(one, other, path) or Difference(path, _shown(one), _shown(other))


def _last_of(items: Collection[Any]) -> tuple[int, None]:
    """Large tables are seldom state, and a snapshot is taken at every step."""
    return max(0, len(items) - _MOST_ITEMS), None


def _are_handles(snapshots: list[Snapshot]) -> bool:
    return all(each is Special.HANDLE for each in snapshots)


def _array(array: Any) -> _Digest:
    is_kept = isinstance(array, np.ndarray) and array.size <= _MOST_ELEMENTS_KEPT
    shown = f"an array of {array.dtype} and shape {tuple(array.shape)}"
    return _Digest(fingerprint(array), shown, array.copy() if is_kept else None)


def _generator_state(value: Any) -> Any:
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        _, words, gaussian = value.getstate()
        return np.array(words, np.uint32), gaussian
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    if isinstance(value, np.random.RandomState):
        return value.get_state(legacy=False)
    torch = sys.modules.get("torch")
    return value.get_state() if torch and isinstance(value, torch.Generator) else None


def _element_difference(one: Snapshot, other: Snapshot, path: str) -> Difference | None:
    mine, theirs = (getattr(side, "elements", None) for side in (one, other))
    if mine is None or theirs is None or one.shown != other.shown:
        return None
    for index in np.ndindex(mine.shape):
        texts = repr(mine.item(index)), repr(theirs.item(index))
        if texts[0] != texts[1]:
            return Difference(path + (str(list(index)) if index else ""), *texts)
    return None


def _shown(snapshot: Snapshot) -> str:
    if isinstance(snapshot, Special):
        return snapshot.value
    if isinstance(snapshot, _Digest):
        return snapshot.shown
    if isinstance(snapshot, list | dict):
        return f"of length {len(snapshot)}"
    return f"{snapshot!r:.80}"
