"""Safetensors files of NumPy arrays and torch tensors."""

from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from safetensors import safe_open

from orchestra.core._plain import is_tensor


def save(path: Path, arrays: dict[str, Any], notes: dict[str, str] | None = None) -> None:
    if any(map(is_tensor, arrays.values())):
        from safetensors.torch import save_file

        save_file(_apart_and_contiguous(arrays), path, {**(notes or {}), "format": "pt"})
    else:
        # safetensors takes an array's memory as it lies, whatever its strides say.
        contiguous = {name: np.require(array, requirements="C") for name, array in arrays.items()}
        safetensors.numpy.save_file(contiguous, path, {**(notes or {}), "format": "np"})
    # safetensors makes its files private, whatever the umask.
    path.chmod(path.parent.stat().st_mode & 0o666)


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


def _apart_and_contiguous(arrays: dict[str, Any]) -> dict[str, Any]:
    """Copy the tensors that share memory, such as tied weights, which safetensors refuses."""
    import torch

    tensors, storages = {}, set()
    for name, array in arrays.items():
        tensor = (array.detach() if is_tensor(array) else torch.tensor(array.copy())).contiguous()
        storage = (tensor.device, tensor.untyped_storage().data_ptr())
        tensors[name] = tensor.clone() if storage in storages else tensor
        storages.add(storage)
    return tensors
