"""Python runs this at start-up in a drilled command, whose PYTHONPATH begins with this folder.

It loads nothing of Orchestra before the script does, so that imports keep their order.
"""

import importlib.machinery
import importlib.util
import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))


def _await_orchestra() -> None:
    import runpy

    hook = runpy.run_path(os.path.join(_HERE, os.pardir, os.pardir, "core", "_import_hook.py"))
    hook["when_imported"]("orchestra", _install)


def _install(_: object) -> None:
    from orchestra.drill._inside.installing import install

    install()


def _run_the_shadowed_one() -> None:
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if spec and spec.loader:
        sys.modules["sitecustomize"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["sitecustomize"])


sys.path[:] = [folder for folder in sys.path if folder != _HERE]
if sys.version_info >= (3, 11):  # noqa: UP036  a wrapper may call an older Python on its way
    _await_orchestra()
_run_the_shadowed_one()
