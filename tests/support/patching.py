"""Replaces a function of the standard library for Orchestra alone, wherever that imports it."""

import sys

import orchestra


def replace_everywhere(monkeypatch, function, replacement):
    orchestra.Trainer  # noqa: B018  so that its modules are loaded
    for name, module in list(sys.modules.items()):
        if name.startswith("orchestra.") and vars(module).get(function.__name__) is function:
            monkeypatch.setattr(module, function.__name__, replacement)
