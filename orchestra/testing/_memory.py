"""Finds the places where a callback can remember something."""

import dis
import functools
import types
from collections.abc import Iterator
from enum import StrEnum
from typing import Any, NamedTuple

from orchestra.testing._snapshots import Camera, Snapshot, attributes_of, closure_of


class Home(StrEnum):
    INSTANCE = "attribute"
    CLASS = "class attribute"
    CLOSURE = "closure variable"
    MODULE = "global variable"


class Remembered(NamedTuple):
    home: Home
    value: Snapshot


Memory = dict[str, Remembered]


def memory_of(callback: object, camera: Camera) -> Memory:
    found = {name: (home, value) for name, home, value in _variables(callback, camera)}
    return {name: Remembered(home, camera.take(value)) for name, (home, value) in found.items()}


def _variables(callback: object, camera: Camera) -> Iterator[tuple[str, Home, Any]]:
    """Yield each after those that it hides."""
    members = {
        name: member
        for cls in filter(camera.is_users, reversed(type(callback).__mro__))
        for name, member in vars(cls).items()
        if not name.startswith("__") and name != "_abc_impl"
    }
    for method in members.values():
        if isinstance(method, types.FunctionType):
            for name in _assigned_globals(method.__code__):
                yield name, Home.MODULE, method.__globals__.get(name)
            for name, value in closure_of(method).items():
                yield name, Home.CLOSURE, value
    for name, member in members.items():
        if not hasattr(member, "__get__"):
            yield name, Home.CLASS, member
    for name, value in attributes_of(callback).items():
        yield name, Home.INSTANCE, value


@functools.lru_cache(maxsize=1024)
def _assigned_globals(code: types.CodeType) -> list[str]:
    return [each.argval for each in dis.get_instructions(code) if each.opname == "STORE_GLOBAL"]
