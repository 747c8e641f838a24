"""`orchestra run`."""

import builtins
import importlib.util
import os
import sys
from functools import partial
from importlib.machinery import SourceFileLoader
from types import ModuleType
from typing import Any

import click

from orchestra.cli._main import HandOver
from orchestra.integrations import adopt_every_trainer

_SECONDS = click.FloatRange(0, min_open=True)


def _seconds_or_auto(text: str) -> float | str:
    return text if text == "auto" else _SECONDS(text)


@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("script")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
@click.option("-m", "is_module", is_flag=True, help="SCRIPT names a module, as for python -m.")
@click.option("--save-async", is_flag=True, default=None, help="Write saves in the background.")
@click.option(
    "--save-every-seconds",
    type=_seconds_or_auto,
    metavar="S",
    help="Also save by the clock. S may be auto.",
)
@click.option(
    "--time-limit-seconds", type=_SECONDS, metavar="S", help="Then save, and exit with 124."
)
@click.option(
    "--on-divergence",
    type=click.Choice(["warn", "raise"]),
    help="What to do if a resume is not exact. The default is to warn.",
)
def run(script: str, arguments: tuple[str, ...], is_module: bool, **options: Any) -> None:
    """Run a Transformers script so that it resumes bit for bit.

    Every transformers.Trainer of the unchanged SCRIPT is adopted, and goes on from the newest save
    in its output_dir. Options come before SCRIPT; what follows it is the script's own.

    \b
    Examples:
      orchestra run --save-every-seconds 600 train.py --lr 3e-4
    """
    if not (is_module or os.path.isfile(script)):
        raise click.UsageError(
            f"There is no script {script!r}. Give its path without `python`, or -m and a module."
        )
    settings = {name: value for name, value in options.items() if value is not None}
    raise HandOver(partial(_run, script, arguments, settings, is_module=is_module))


def _run(
    script: str, arguments: tuple[str, ...], settings: dict[str, Any], *, is_module: bool
) -> None:
    sys.argv[:] = [script, *arguments]
    if not sys.flags.safe_path:
        sys.path[0] = os.getcwd() if is_module else os.path.dirname(os.path.realpath(script))
    with adopt_every_trainer(settings):
        # runpy would take it out of sys.modules again, before atexit and the last threads.
        main, code = _module_named(script) if is_module else _module_in(os.path.abspath(script))
        vars(main).update(__name__="__main__", __builtins__=builtins)
        sys.argv[0] = main.__file__ if is_module else script
        sys.modules["__main__"] = main
        exec(code, vars(main))


def _module_in(path: str) -> tuple[Any, Any]:
    main, loader = ModuleType("__main__"), SourceFileLoader("__main__", path)
    vars(main).update(__file__=path, __loader__=loader)
    return main, loader.source_to_code(loader.get_data(path), path)


def _module_named(name: str) -> tuple[Any, Any]:
    spec: Any = importlib.util.find_spec(name)
    if spec and spec.submodule_search_locations is not None:
        return _module_named(f"{name}.__main__")
    if not spec:
        sys.exit(f"Error: There is no module named {name!r}. Check its name, or install it.")
    return importlib.util.module_from_spec(spec), spec.loader.get_code(spec.name)
