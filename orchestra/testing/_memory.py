"""Finds the places where a callback can remember something."""

import dis
import functools
import inspect
import types
from collections.abc import Iterator
from enum import StrEnum
from typing import Any, NamedTuple

from orchestra.testing._snapshots import Camera, Snapshot, attributes_of, closure_of


class Home(StrEnum):
    INSTANCE = "attribute"
    CLASS = "class attribute"
    CLOSURE = "closure variable"
    DEFAULT = "default argument"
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
            yield from _variables_of_method(method)
            if (
                isinstance(inside := inspect.unwrap(method), types.FunctionType)
                and inside != method
            ):
                yield from _variables_of_method(inside)
    for name, member in members.items():
        if not hasattr(member, "__get__"):
            yield name, Home.CLASS, member
    for name, value in attributes_of(callback).items():
        yield name, Home.INSTANCE, value


def _variables_of_method(method: types.FunctionType) -> Iterator[tuple[str, Home, Any]]:
    code = method.__code__
    for name in _used_globals(code):
        yield name, Home.MODULE, method.__globals__.get(name)
    for name, value in closure_of(method).items():
        yield name, Home.CLOSURE, value
    parameters = reversed(code.co_varnames[: code.co_argcount])
    defaults = dict(zip(parameters, reversed(method.__defaults__ or ()), strict=False))
    for name, value in (defaults | (method.__kwdefaults__ or {})).items():
        if isinstance(value, list | dict | set):
            yield name, Home.DEFAULT, value


@functools.lru_cache(maxsize=1024)
def _used_globals(code: types.CodeType) -> list[str]:
    """Those that are only read count too: a dict or a generator changes in place."""
    own = [each.argval for each in dis.get_instructions(code) if each.opname.endswith("_GLOBAL")]
    inner = (each for each in code.co_consts if isinstance(each, types.CodeType))
    return list(dict.fromkeys(own + [name for each in inner for name in _used_globals(each)]))
