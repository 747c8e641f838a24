"""The files of a checkpoint folder."""

from pathlib import Path
from typing import Any

import attrs
import numpy as np

from orchestra.checkpoint import _tensors
from orchestra.core import _json
from orchestra.core._packing import Packer, unpack
from orchestra.core._plain import is_tensor
from orchestra.core._state import TRAINER_STATE_NAME, state_json

WEIGHTS_NAME = "model.safetensors"
_EXTRA_STATE = "model_extra"
_RECORD_NAME = "resume.json"


@attrs.frozen(kw_only=True)
class Contents:
    weights: dict[str, Any]
    parts: dict[str, Any]
    """State by name, such as the optimiser's. Each is kept as `<name>.json`, with its arrays in
    `<name>.safetensors`."""
    record: dict[str, Any]
    """Plain data on where the run stands."""
    trainer_state: dict[str, Any]

    def write(self, folder: Path) -> None:
        write_weights(folder, self.weights)
        for name, state in self.parts.items():
            _write_part(folder, name, state)
        write_record(folder, self.record)
        (folder / TRAINER_STATE_NAME).write_text(state_json(self.trainer_state), encoding="utf-8")


def write_weights(folder: Path, weights: dict[str, Any]) -> None:
    arrays = {name: value for name, value in weights.items() if is_array(value)}
    _tensors.save(folder / WEIGHTS_NAME, arrays)
    # A torch module's get_extra_state() may put anything in its state_dict.
    if extra := {name: value for name, value in weights.items() if name not in arrays}:
        _write_part(folder, _EXTRA_STATE, extra)


def _write_part(folder: Path, name: str, state: Any) -> None:
    packed, arrays = pack_part(name, state)
    (folder / f"{name}.json").write_bytes(_json.encode(packed))
    if arrays:
        _tensors.save(folder / f"{name}.safetensors", arrays)


def pack_part(name: str, state: Any) -> tuple[Any, dict[str, Any]]:
    packer = Packer(inline_bytes=16)
    return packer.pack(state, f"the {name} state"), packer.arrays


def read_weights(folder: Path) -> dict[str, Any]:
    has_extra = (folder / f"{_EXTRA_STATE}.json").exists()
    extra = read_part(folder, _EXTRA_STATE) if has_extra else {}
    return {**_tensors.load(folder / WEIGHTS_NAME), **extra}


def read_part(folder: Path, name: str) -> Any:
    arrays = folder / f"{name}.safetensors"
    packed = _json.decode((folder / f"{name}.json").read_bytes())
    return unpack(packed, _tensors.load(arrays) if arrays.exists() else {})


def write_record(folder: Path, record: dict[str, Any]) -> None:
    (folder / _RECORD_NAME).write_bytes(_json.encode(record))


def read_record(folder: Path) -> dict[str, Any]:
    record: dict[str, Any] = _json.decode((folder / _RECORD_NAME).read_bytes())
    return record


def is_array(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "biuf" or value.dtype.name == "bfloat16"
    return is_tensor(value)
