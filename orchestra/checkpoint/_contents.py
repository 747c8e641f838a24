"""`Contents`: the files of a checkpoint, before they are written."""

from functools import partial
from pathlib import Path
from typing import Any

import attrs

from orchestra.checkpoint import _shards, array_files
from orchestra.checkpoint._log import EncodedLog
from orchestra.checkpoint._manifest import RECORD_NAME
from orchestra.checkpoint.array_files import Arrays
from orchestra.codec import is_sharded, strict_json
from orchestra.codec.packing import Packer
from orchestra.core import TRAINER_STATE_NAME
from orchestra.disk import durable

EXTRA_STATE = "model_extra"
_INLINE_BYTES = 16


@attrs.frozen
class Contents:
    """Files by name: those of plain data, and those of arrays, which may still be live.

    A document may also be what returns its text, in parts.
    """

    documents: dict[str, Any] = attrs.Factory(dict)
    arrays: dict[str, Arrays] = attrs.Factory(dict)
    format: int = 1
    """The earliest that has all which is in them."""

    @classmethod
    def of_weights(cls, weights: dict[str, Any], file: str = "model") -> "Contents":
        """Keep them as `<file>.safetensors`, and what that cannot hold as `<file>_extra`."""
        arrays = {name: value for name, value in weights.items() if array_files.is_array(value)}
        # Such as sparse tensors; and a module's get_extra_state() may return anything.
        extra = {name: value for name, value in weights.items() if name not in arrays}
        of_arrays = cls({}, {f"{file}.safetensors": arrays})
        return of_arrays | cls.of(f"{file}_extra", extra) if extra else of_arrays

    @classmethod
    def of(cls, name: str, state: Any) -> "Contents":
        packer = Packer(inline_bytes=_INLINE_BYTES)
        packed = cls.of_packed(name, packer.pack(state, f"the {name} state"), packer.arrays)
        return attrs.evolve(packed, format=2 if packer.needs_format_2 else 1)

    @classmethod
    def of_packed(cls, name: str, packed: Any, arrays: Arrays) -> "Contents":
        """Keep a state as `<name>.json`, with its arrays in `<name>.safetensors`."""
        return cls({f"{name}.json": packed}, {f"{name}.safetensors": arrays} if arrays else {})

    @classmethod
    def of_record(cls, record: dict[str, Any], log: EncodedLog) -> "Contents":
        """*record* is plain data on where the run stands, but for the *log* history."""
        state = {**record["fold"]["state"], "stateful_callbacks": record["callbacks"]}
        of_record, of_state = partial(log.in_record, record), partial(log.in_state, state)
        return cls({RECORD_NAME: of_record, TRAINER_STATE_NAME: of_state})

    def __or__(self, other: "Contents") -> "Contents":
        format = max(self.format, other.format)
        return Contents(self.documents | other.documents, self.arrays | other.arrays, format)

    def of_rank(self, rank: int, ranks: int) -> "Contents":
        """Return what that rank writes: its shards, and for rank 0 what the ranks have alike."""
        own = Contents({**self.documents} if rank == 0 else {}, format=self.format)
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
            array_files.write(folder / name, arrays)
        for name, document in self.documents.items():
            parts = document() if callable(document) else [strict_json.encode(document)]
            durable.write(folder / name, *parts)


def pack_state(name: str, state: Any) -> tuple[Any, Arrays]:
    packer = Packer(inline_bytes=_INLINE_BYTES)
    return packer.pack(state, f"the {name} state"), packer.arrays
