"""`manifest.json`: whose checkpoint a folder is, and the size and checksum of each file in it."""

import json
from pathlib import Path
from typing import Any

import attrs
import xxhash

from orchestra.core import _checks, _files, _json
from orchestra.errors import DamagedCheckpointError

FORMAT_VERSION = 1
MANIFEST_NAME = "manifest.json"


@attrs.frozen
class Manifest:
    """*seq* is the number of the journal's next event, which orders the saves of one step."""

    run: str
    step: int
    seq: int
    files: dict[str, dict[str, Any]]


def encode(manifest: Manifest) -> bytes:
    return _text({"format": FORMAT_VERSION, **attrs.asdict(manifest)})


def read(folder: Path) -> Manifest:
    """Return the manifest, having checked it but not the files that it lists."""
    try:
        text = (folder / MANIFEST_NAME).read_bytes()
    except OSError as error:
        raise damaged(folder, f"{MANIFEST_NAME} cannot be read ({error.strerror})") from error
    try:
        fields = _json.decode(text)
        _checks.refuse_newer(folder, "checkpoint format", fields["format"], FORMAT_VERSION)
        del fields["checksum"]
        if text != _text(fields) or any(Path(name).name != name for name in fields["files"]):
            raise ValueError
        return Manifest(fields["run"], fields["step"], fields["seq"], fields["files"])
    except (ValueError, LookupError, TypeError) as error:
        raise damaged(folder, f"{MANIFEST_NAME} does not match its own checksum") from error


def verify(folder: Path) -> Manifest:
    """Return the manifest, having checked every file against it."""
    manifest = read(folder)
    for name, expected in manifest.files.items():
        try:
            size = (folder / name).stat().st_size
            if size != expected["size"]:
                raise damaged(folder, f"{name} has {size} bytes instead of {expected['size']}")
            if _files.checksum(folder / name, size) != expected["checksum"]:
                raise damaged(folder, f"{name} does not match its checksum")
        except OSError as error:
            raise damaged(folder, f"{name} cannot be read ({error.strerror})") from error
    return manifest


def damaged(folder: Path, reason: str) -> DamagedCheckpointError:
    return DamagedCheckpointError(f"{folder} is damaged, or no Orchestra checkpoint: {reason}.")


def _text(fields: dict[str, Any]) -> bytes:
    checksum = xxhash.xxh3_64_hexdigest(json.dumps(fields).encode())
    return json.dumps({**fields, "checksum": checksum}, indent=2).encode() + b"\n"
