"""Reads back the rows that a W&B run already has, from its server or its offline files."""

import importlib
import json
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

# An offline file is a LevelDB log, for which W&B's Python package has no reader.
_FILE_HEADER_BYTES = 7
_BLOCK_BYTES = 32768
_CHUNK_HEAD = struct.Struct("<IHB")
_WHOLE, _LAST = 1, 4
_SPELLED_OUT = ("NaN", "Infinity", "-Infinity")


def earlier_rows(run: Any) -> Iterator[dict[str, Any]]:
    if run.disabled:
        return
    if run.offline:
        for path in sorted(Path(run.settings.wandb_dir).glob("offline-run-*/run-*.wandb")):
            if path.name == f"run-{run.id}.wandb":
                yield from _offline_rows(path)
    elif run.resumed:
        import wandb

        for row in wandb.Api().run(run.path).scan_history():
            yield {key: float(v) if v in _SPELLED_OUT else v for key, v in row.items()}


def _offline_rows(path: Path) -> Iterator[dict[str, Any]]:
    record = importlib.import_module("wandb.proto.wandb_internal_pb2").Record
    for data in _records(path):
        if items := record.FromString(data).history.item:
            yield {
                each.key or ".".join(each.nested_key): json.loads(each.value_json) for each in items
            }


def _records(path: Path) -> Iterator[bytes]:
    """Yield the records up to where a kill has torn the file."""
    record, at = b"", _FILE_HEADER_BYTES
    with path.open("rb") as file:
        while block := file.read(_BLOCK_BYTES):
            while at + _CHUNK_HEAD.size <= len(block):
                checksum, size, kind = _CHUNK_HEAD.unpack_from(block, at)
                at += _CHUNK_HEAD.size + size
                chunk = block[at - size : at]
                if zlib.crc32(bytes([kind]) + chunk) != checksum:
                    return
                record += chunk
                if kind in (_WHOLE, _LAST):
                    yield record
                    record = b""
            at = 0
