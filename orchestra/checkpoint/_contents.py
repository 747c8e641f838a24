"""Reads the files of a checkpoint folder."""

from pathlib import Path
from typing import Any

from orchestra.checkpoint import _tensors
from orchestra.core import _json
from orchestra.core._packing import unpack

WEIGHTS_NAME = "model.safetensors"
EXTRA_STATE = "model_extra"
RECORD_NAME = "resume.json"


def read_weights(folder: Path) -> dict[str, Any]:
    has_extra = (folder / f"{EXTRA_STATE}.json").exists()
    extra = read_part(folder, EXTRA_STATE) if has_extra else {}
    return {**_tensors.load(folder / WEIGHTS_NAME), **extra}


def read_part(folder: Path, name: str) -> Any:
    arrays = folder / f"{name}.safetensors"
    packed = _json.decode((folder / f"{name}.json").read_bytes())
    return unpack(packed, _tensors.load(arrays) if arrays.exists() else {})


def read_record(folder: Path) -> dict[str, Any]:
    record: dict[str, Any] = _json.decode((folder / RECORD_NAME).read_bytes())
    return record
