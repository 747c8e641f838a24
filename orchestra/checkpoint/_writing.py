"""Writes the files of a checkpoint folder, and seals it."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import attrs
import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from orchestra.checkpoint import _manifest, _shards
from orchestra.checkpoint._contents import EXTRA_STATE, RECORD_NAME, WEIGHTS_NAME
from orchestra.checkpoint._manifest import Manifest
from orchestra.codec import is_sharded, is_tensor, strict_json
from orchestra.codec.packing import Packer
from orchestra.core import TRAINER_STATE_NAME, state_json
from orchestra.disk import durable, syscalls

Arrays = dict[str, Any]

_OS_ERROR = re.compile(r"\(os error ([0-9]+)\)")


@attrs.frozen
class Contents:
    """Files by name: those of plain data, and those of arrays, which may still be live."""

    documents: dict[str, Any] = attrs.Factory(dict)
    arrays: dict[str, Arrays] = attrs.Factory(dict)

    @classmethod
    def of_weights(cls, weights: dict[str, Any]) -> "Contents":
        arrays = {name: value for name, value in weights.items() if is_array(value)}
        # A torch module's get_extra_state() may put anything in its state_dict.
        extra = {name: value for name, value in weights.items() if name not in arrays}
        return cls({}, {WEIGHTS_NAME: arrays}) | cls.of_parts({EXTRA_STATE: extra} if extra else {})

    @classmethod
    def of_parts(cls, parts: dict[str, Any]) -> "Contents":
        """Keep each state as `<name>.json`, with its arrays in `<name>.safetensors`."""
        contents = cls()
        for name, state in parts.items():
            contents.documents[f"{name}.json"], arrays = pack_part(name, state)
            if arrays:
                contents.arrays[f"{name}.safetensors"] = arrays
        return contents

    @classmethod
    def of_record(cls, record: dict[str, Any]) -> "Contents":
        """*record* is plain data on where the run stands."""
        state = {**record["fold"]["state"], "stateful_callbacks": record["callbacks"]}
        return cls({RECORD_NAME: record, TRAINER_STATE_NAME: state})

    def __or__(self, other: "Contents") -> "Contents":
        return Contents(self.documents | other.documents, self.arrays | other.arrays)

    def of_rank(self, rank: int, ranks: int) -> "Contents":
        """Return what that rank writes: its shards, and for rank 0 what the ranks have alike."""
        own = Contents({**self.documents} if rank == 0 else {})
        for file, arrays in self.arrays.items():
            if index := _shards.index_of(arrays, ranks):
                kept = {name: a for name, a in arrays.items() if rank == 0 or is_sharded(a)}
                local = {name: a.to_local() if is_sharded(a) else a for name, a in kept.items()}
                own.arrays[_shards.shard_name(file, rank, ranks)] = local
                own.documents.update({_shards.index_name(file): index} if rank == 0 else {})
            elif rank == 0:
                own.arrays[file] = arrays
        return own

    def names(self) -> list[str]:
        return [*self.arrays, *self.documents]

    def write(self, folder: Path) -> None:
        for name, arrays in self.arrays.items():
            write_arrays(folder / name, arrays)
        for name, plain in self.documents.items():
            is_public = name == TRAINER_STATE_NAME
            durable.write(
                folder / name,
                state_json(plain).encode() if is_public else strict_json.encode(plain),
            )


def seal(folder: Path, *, run: str, step: int, seq: int) -> None:
    """Put the folder's files on the disk, and then a manifest of them."""
    write_manifest(folder, Manifest(run, step, seq, synced(folder, names_in(folder))))


def names_in(folder: Path) -> list[str]:
    return [path.name for path in folder.iterdir() if path.is_file()]


def synced(folder: Path, names: Iterable[str]) -> dict[str, dict[str, Any]]:
    """Put these files on the disk, and return their entries for the manifest."""
    files = {}
    for name in sorted(names):
        size = (path := folder / name).stat().st_size
        checksum = durable.checksum(path, size)
        files[name] = {"size": size, "checksum": checksum}
        durable.sync(path, size, checksum)
    return files


def write_manifest(folder: Path, manifest: Manifest) -> None:
    durable.write(path := folder / _manifest.MANIFEST_NAME, _manifest.encode(manifest))
    durable.sync(path)
    durable.sync(folder)


def write_arrays(path: Path, arrays: Arrays, notes: dict[str, str] | None = None) -> None:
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
        # safetensors makes its files private, whatever the umask.
        target.chmod(target.parent.stat().st_mode & 0o666)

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


def pack_part(name: str, state: Any) -> tuple[Any, Arrays]:
    packer = Packer(inline_bytes=16)
    return packer.pack(state, f"the {name} state"), packer.arrays


def is_array(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "biuf" or value.dtype.name == "bfloat16"
    return is_tensor(value)


def _apart_and_contiguous(arrays: Arrays) -> Arrays:
    """Copy the tensors that share memory, such as tied weights, which safetensors refuses."""
    import torch

    tensors, storages = {}, set()
    for name, array in arrays.items():
        tensor = (array.detach() if is_tensor(array) else torch.tensor(array.copy())).contiguous()
        storage = (tensor.device, tensor.untyped_storage().data_ptr())
        tensors[name] = tensor.clone() if storage in storages else tensor
        storages.add(storage)
    return tensors
