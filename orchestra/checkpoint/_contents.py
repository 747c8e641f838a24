"""`Contents`: the files of a checkpoint, before they are written."""

from pathlib import Path
from typing import Any

import attrs

from orchestra.checkpoint import _shards, array_files
from orchestra.checkpoint._manifest import RECORD_NAME, WEIGHTS_NAME
from orchestra.checkpoint.array_files import Arrays
from orchestra.codec import is_sharded, strict_json
from orchestra.codec.packing import Packer
from orchestra.core import TRAINER_STATE_NAME, state_json
from orchestra.disk import durable

EXTRA_STATE = "model_extra"


@attrs.frozen
class Contents:
    """Files by name: those of plain data, and those of arrays, which may still be live."""

    documents: dict[str, Any] = attrs.Factory(dict)
    arrays: dict[str, Arrays] = attrs.Factory(dict)

    @classmethod
    def of_weights(cls, weights: dict[str, Any]) -> "Contents":
        arrays = {name: value for name, value in weights.items() if array_files.is_array(value)}
        # A torch module's get_extra_state() may put anything in its state_dict.
        extra = {name: value for name, value in weights.items() if name not in arrays}
        return cls({}, {WEIGHTS_NAME: arrays}) | (cls.of(EXTRA_STATE, extra) if extra else cls())

    @classmethod
    def of(cls, name: str, state: Any) -> "Contents":
        return cls.of_packed(name, *pack_state(name, state))

    @classmethod
    def of_packed(cls, name: str, packed: Any, arrays: Arrays) -> "Contents":
        """Keep a state as `<name>.json`, with its arrays in `<name>.safetensors`."""
        return cls({f"{name}.json": packed}, {f"{name}.safetensors": arrays} if arrays else {})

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
            array_files.write(folder / name, arrays)
        for name, plain in self.documents.items():
            is_public = name == TRAINER_STATE_NAME
            durable.write(
                folder / name,
                state_json(plain).encode() if is_public else strict_json.encode(plain),
            )


def pack_state(name: str, state: Any) -> tuple[Any, Arrays]:
    packer = Packer(inline_bytes=16)
    return packer.pack(state, f"the {name} state"), packer.arrays
