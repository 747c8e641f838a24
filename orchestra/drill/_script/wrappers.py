"""Changes what functions are given, without loading their modules any sooner."""

import functools
import importlib.util
import inspect
import os
import sys
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any, NoReturn

from orchestra.drill._script.refusals import refuse
from orchestra.support import when_imported

Wrapper = Callable[[Any], Any]

# Only Linux has extended attributes in `os`.
_OPTIONAL = {"os.listxattr", "os.getxattr", "os.setxattr"}
_awaited: list[str] = []


def wrap(wrappers: Mapping[str, Mapping[str, Wrapper]]) -> None:
    """For each module, replace the named functions and methods by what their wrappers return."""
    for module, by_name in wrappers.items():
        when_imported(module, functools.partial(_wrap_in, by_name))
        _awaited.append(module)


def check_awaited_modules() -> None:
    """A module that its library no longer has is never imported, so `wrap` cannot miss it."""
    for module in _awaited:
        is_due = sys.modules.get(module.partition(".")[0]) and module not in sys.modules
        if is_due and not importlib.util.find_spec(module):
            _refuse_without(module)


def wrap_everywhere(wrappers: Mapping[str, Mapping[str, Wrapper]]) -> None:
    """As `wrap`, but at once, and also where a module has done `from shutil import rmtree`."""
    replacements: dict[int, Any] = {}
    for module_name, by_name in wrappers.items():
        module = importlib.import_module(module_name)
        before = dict(vars(module))
        _wrap_in(by_name, module)
        replacements |= {id(before[n]): vars(module)[n] for n in by_name.keys() & before.keys()}
    for module_name, module in list(sys.modules.items()):
        # The import system calls the built-in modules directly, and has no need of a wrapper.
        if isinstance(module, ModuleType) and module_name not in sys.builtin_module_names:
            names = object.__getattribute__(module, "__dict__")  # vars() would load a lazy module
            names |= {n: replacements[id(v)] for n, v in names.items() if id(v) in replacements}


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
        if function := inspect.getattr_static(owner, attribute, None):
            setattr(owner, attribute, _wrapped(function, wrapper))
        elif (target := f"{module.__name__}.{name}") not in _OPTIONAL:
            _refuse_without(target)


def _refuse_without(target: str) -> NoReturn:
    refuse(
        f"The drill has to wrap {target} to keep the script out of your real files and services, "
        "but it is missing. Install another release of that library, or of Orchestra."
    )


def _wrapped(function: Any, wrapper: Wrapper) -> Any:
    if isinstance(function, classmethod):
        return classmethod(_wrapped(function.__func__, wrapper))
    wrapped = functools.wraps(function)(wrapper(function))
    # shutil asks these sets what a function of `os` can do.
    for able in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
        if function in able:
            able.add(wrapped)
    return wrapped
