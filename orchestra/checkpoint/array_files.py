"""Reads and writes safetensors files of NumPy arrays and torch tensors."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError, safe_open

from orchestra.codec import is_tensor
from orchestra.codec.arrays import fits_safetensors
from orchestra.disk import durable, syscalls

Arrays = dict[str, Any]

_OS_ERROR = re.compile(r"\(os error ([0-9]+)\)")


class ArrayFile(Mapping[str, Any]):
    """Reads an array each time that it is asked for, so that no whole file is in memory."""

    def __init__(self, shapes: dict[str, list[int]], read: Callable[[str], Any]) -> None:
        self.shapes = shapes
        self._read = read

    @classmethod
    @contextmanager
    def opened(cls, path: Path) -> Iterator["ArrayFile"]:
        """It gives tensors if any were saved, and arrays otherwise."""
        has_tensors = notes(path).get("format") != "np"
        # Mapped pages would count as the process's memory until the file is closed.
        with safe_open(path, "pt" if has_tensors else "np", backend="pread") as file:

            def read(name: str) -> Any:
                array = file.get_tensor(name)
                return array.clone() if has_tensors else array  # aligned and resizable, as torch's

            yield cls({name: file.get_slice(name).get_shape() for name in file.keys()}, read)  # noqa: SIM118

    def __getitem__(self, name: str) -> Any:
        if name not in self.shapes:
            raise KeyError(name)
        return self._read(name)

    def __contains__(self, name: object) -> bool:
        return name in self.shapes

    def __iter__(self) -> Iterator[str]:
        return iter(self.shapes)

    def __len__(self) -> int:
        return len(self.shapes)


def notes(path: Path) -> dict[str, str]:
    with safe_open(path, "np") as file:
        return dict(file.metadata() or {})


def write(path: Path, arrays: Arrays, notes: dict[str, str] | None = None) -> None:
    """Write a safetensors file of NumPy arrays and torch tensors."""
    save_file: Any = safetensors.numpy.save_file
    if has_tensors := any(map(is_tensor, arrays.values())):
        from safetensors.torch import save_file

        arrays = _apart_and_contiguous(arrays)
    else:
        # safetensors takes an array's memory as it lies, whatever its strides say.
        arrays = {name: np.require(array, requirements="C") for name, array in arrays.items()}

    def save(target: Path) -> None:
        with os_errors():
            save_file(arrays, target, {**(notes or {}), "format": "pt" if has_tensors else "np"})
        durable.share_like_folder(target, target.parent)

    durable.retrying(path, syscalls.write_by, save, path)


@contextmanager
def os_errors() -> Iterator[None]:
    """Raise an OSError for that of a library in Rust, which has the errno only in its text."""
    try:
        yield
    except Exception as error:
        if found := _OS_ERROR.search(str(error)):
            raise OSError(int(found[1]), os.strerror(int(found[1]))) from error
        if isinstance(error, SafetensorError):
            raise OSError(str(error)) from error
        raise


def is_array(value: Any) -> bool:
    """Tell what such a file holds as it is."""
    if isinstance(value, np.ndarray):
        return fits_safetensors(value) or value.dtype.name == "bfloat16"
    return is_tensor(value) and fits_safetensors(value)


def _apart_and_contiguous(arrays: Arrays) -> Arrays:
    """Copy the tensors that share memory, such as tied weights, which safetensors refuses."""
    import torch

    tensors, storages = {}, set()
    for name, array in arrays.items():
        tensor = array.detach() if is_tensor(array) else torch.tensor(array.copy())
        tensor = tensor.resolve_conj().resolve_neg().contiguous()  # safetensors sees only memory
        storage = (tensor.device, tensor.untyped_storage().data_ptr())
        tensors[name] = tensor.clone() if storage in storages else tensor
        storages.add(storage)
    return tensors
