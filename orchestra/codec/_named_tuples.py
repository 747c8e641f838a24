"""Names the class of a named tuple, and finds it again without importing anything."""

from collections import namedtuple
from collections.abc import Iterator
from typing import Any


def is_named_tuple(value: object) -> bool:
    return isinstance(value, tuple) and hasattr(value, "_fields")


def described(kind: Any) -> list[Any]:
    return [kind.__module__, kind.__name__, list(kind._fields)]


def named_tuple(description: list[Any]) -> Any:
    """Return the newest such class, perhaps of another module; or else a plain one like it."""
    module, name, fields = description
    alike = [
        each
        for each in _below(tuple)
        if hasattr(each, "_fields") and described(each)[1:] == [name, fields]
    ]
    alike.sort(key=lambda each: each.__module__ == module)
    return alike[-1] if alike else namedtuple(name, fields, rename=True, module="")


def _below(base: Any) -> Iterator[Any]:
    for kind in base.__subclasses__():
        yield kind
        yield from _below(kind)
