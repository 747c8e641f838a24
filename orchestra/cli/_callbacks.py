"""Builds the callback that a user names on the command line."""

import ast
import importlib
import inspect
import operator
import os
import sys
from collections.abc import Iterable
from typing import Any

import click

from orchestra.callbacks import (
    DefaultFlowCallback,
    EarlyStoppingCallback,
    PrinterCallback,
    ProgressCallback,
)
from orchestra.errors import PluginError
from orchestra.support import checks, plugins, printable

_OWN = {
    cls.__name__: cls
    for cls in (EarlyStoppingCallback, DefaultFlowCallback, PrinterCallback, ProgressCallback)
}


def build_callback(name: str, settings: Iterable[str]) -> Any:
    keywords = dict(map(_setting, settings))
    make = _imported(name) if ":" in name else _named(name)
    _check_keywords(name, make, keywords)
    try:
        return make(**keywords)
    except Exception as error:
        raise failure(f"Building {name}", error) from error


def failure(doing: str, error: BaseException) -> click.ClickException:
    return click.ClickException(printable(f"{doing} raised {type(error).__name__}: {error}"))


def _setting(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not key or not equals:
        raise _bad("--set", f"{text!r} is not key=value.")
    try:
        return key, ast.literal_eval(value)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return key, value


def _named(name: str) -> Any:
    if name in _OWN:
        return _OWN[name]
    try:
        plugins.require_known(name, "--callback")
    except PluginError:
        hint = checks.suggestion(name, [*_OWN, *(offer.name for offer in plugins.offers())])
        raise _bad(
            "--callback",
            f"{name!r} is neither a plugin nor one of Orchestra's callbacks.{hint} "
            "Give a class of your own as MODULE:CLASS.",
        ) from None
    return plugins.load(name, "callback", "--callback")


def _imported(name: str) -> Any:
    module_name, _, attribute = name.partition(":")
    module_name = module_name.removesuffix(".py").replace("/", ".")
    # Last, so that no file here, which may be a run's, stands in for a module that we import.
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        module = importlib.import_module(module_name)
    except (Exception, SystemExit) as error:
        raise failure(f"Importing {module_name}", error) from error
    try:
        found = operator.attrgetter(attribute)(module)
    except AttributeError:
        place = getattr(module, "__file__", None) or module_name
        hint = checks.suggestion(attribute, dir(module))
        raise _bad("--callback", f"{place} has no {attribute!r}.{hint}") from None
    if not callable(found):
        raise _bad("--callback", f"{name} is a {type(found).__name__}, not a class.")
    return found


def _check_keywords(name: str, make: Any, keywords: dict[str, Any]) -> None:
    signature = inspect.signature(make)
    try:
        signature.bind_partial(**keywords)  # first, so that a misspelt key is what gets named
        signature.bind(**keywords)
    except TypeError as error:
        listed = (
            str(each.replace(annotation=each.empty)) for each in signature.parameters.values()
        )
        takes = ", ".join(listed) or "no parameters"
        raise _bad("--set", f"{name} takes {takes}: {error}.") from None


def _bad(option: str, message: str) -> click.BadParameter:
    return click.BadParameter(printable(message), param_hint=option)
