"""Reads safetensors files of NumPy arrays and torch tensors."""

from pathlib import Path
from typing import Any

from safetensors import safe_open


def load(path: Path) -> dict[str, Any]:
    """Return tensors if any were saved, and arrays otherwise. None of them maps the file."""
    if notes(path).get("format") == "np":
        with safe_open(path, "np") as file:
            return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    with safe_open(path, "pt") as file:
        return {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118


def notes(path: Path) -> dict[str, str]:
    with safe_open(path, "np") as file:
        return dict(file.metadata() or {})
