"""Copies a checkpoint's arrays, so that training can go on while they are written."""

from typing import Any

import numpy as np

from orchestra.checkpoint._contents import Contents
from orchestra.checkpoint.array_files import Arrays
from orchestra.codec import is_tensor


class Stager:
    """Reuses its buffers, since new memory costs several times as much as the copy itself."""

    def __init__(self) -> None:
        self._buffers: dict[str, Arrays] = {}

    def staged(self, contents: Contents) -> Contents:
        """Return a copy that lasts until the next call."""
        spare, self._buffers = self._buffers, {}
        for file, arrays in contents.arrays.items():
            buffers = spare.pop(file, {})
            self._buffers[file] = {
                name: _copied(array, buffers.pop(name, None)) for name, array in arrays.items()
            }
        _await_devices(contents)
        return Contents(contents.documents, self._buffers, contents.format)


def _copied(array: Any, buffer: Any) -> Any:
    fits = (
        buffer is not None
        and is_tensor(buffer) == is_tensor(array)
        and (buffer.shape, buffer.dtype) == (array.shape, array.dtype)
    )
    if not is_tensor(array):
        buffer = buffer if fits else np.empty(array.shape, array.dtype)
        np.copyto(buffer, array)
        return buffer
    import torch

    if not fits:
        buffer = torch.empty(array.shape, dtype=array.dtype, device="cpu", pin_memory=array.is_cuda)
    return buffer.copy_(array.detach(), non_blocking=array.is_cuda)


def _await_devices(contents: Contents) -> None:
    arrays = (array for file in contents.arrays.values() for array in file.values())
    for device in {array.device for array in arrays if is_tensor(array) and array.is_cuda}:
        import torch

        torch.cuda.synchronize(device)
