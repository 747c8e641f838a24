"""Changes what functions are given, without loading their modules any sooner."""

import functools
import os
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

from orchestra.core._import_hook import when_imported

Wrapper = Callable[[Any], Any]


def wrap(wrappers: Mapping[str, Mapping[str, Wrapper]]) -> None:
    """For each module, replace the named functions and methods by what their wrappers return."""
    for module, by_name in wrappers.items():
        when_imported(module, functools.partial(_wrap_in, by_name))


def changing(position: int, keyword: str, change: Callable[[Any], Any]) -> Wrapper:
    """Return a wrapper that passes one argument through *change*, if it is given."""

    def wrapper(function: Callable[..., Any]) -> Callable[..., Any]:
        def changed(*args: Any, **keywords: Any) -> Any:
            if len(args) > position:
                args = (*args[:position], change(args[position]), *args[position + 1 :])
            elif keyword in keywords:
                keywords[keyword] = change(keywords[keyword])
            return function(*args, **keywords)

        return changed

    return wrapper


def _wrap_in(wrappers: Mapping[str, Wrapper], module: ModuleType) -> None:
    for name, wrapper in wrappers.items():
        class_name, _, attribute = name.rpartition(".")
        owner = getattr(module, class_name, None) if class_name else module
        if (function := getattr(owner, attribute, None)) is None:
            continue  # another platform, or another release of that library
        wrapped = functools.wraps(function)(wrapper(function))
        setattr(owner, attribute, wrapped)
        # shutil asks these sets what a function of `os` can do.
        for able in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
            if function in able:
                able.add(wrapped)
