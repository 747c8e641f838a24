"""Dataset sources by name."""

from collections.abc import Callable
from typing import Any, TypeVar

from orchestra.dataset._dataset import Dataset
from orchestra.dataset._sources import GeneratorDataset
from orchestra.support import plugins

T = TypeVar("T")


def register_source(name: str) -> Callable[[T], T]:
    """Let `ds.load(name, ...)` call a function or class.

    That returns a `Dataset`, or anything that `GeneratorDataset` takes.
    """

    def check(value: Any) -> None:
        if not callable(value):
            raise TypeError(f"Cannot register {value!r} as {name!r}: give a function or a class.")

    return plugins.registrar("source", name, check)


def load(name: str, /, *args: Any, **keywords: Any) -> Dataset:
    """Return the dataset that the source plugin *name* makes of the other arguments."""
    source = plugins.load(name, "source", "ds.load")(*args, **keywords)
    return source if isinstance(source, Dataset) else GeneratorDataset(source)
