"""`manifest.json`: whose checkpoint a folder is, and the size and checksum of each file in it."""

import json
import os
import re
from pathlib import Path
from typing import Annotated, Any, TypedDict

import attrs
import msgspec
import xxhash

from orchestra.checkpoint._shards import index_name
from orchestra.codec import strict_json
from orchestra.core import CHECKPOINT_NAME
from orchestra.disk import durable, untrusted
from orchestra.disk.untrusted import Count, RunId
from orchestra.errors import DamagedCheckpointError
from orchestra.support import checks

FORMAT_VERSION = 1
MANIFEST_NAME = "manifest.json"
WEIGHTS_NAME = "model.safetensors"
RECORD_NAME = "resume.json"

# A resume reads these if they are there. Any other file is a callback's or a library's affair.
_READ_IF_PRESENT = [
    f"{part}.{suffix}"
    for part in ("optimizer", "random", "callbacks", "model_extra", "run_context")
    for suffix in ("json", "safetensors")
]


@attrs.frozen
class Manifest:
    """*seq* is the number of the journal's next event, which orders the saves of one step."""

    run: str
    step: int
    seq: int
    files: dict[str, dict[str, Any]]


class _File(TypedDict):
    size: Count
    checksum: str


class _Stored(TypedDict):
    run: RunId
    step: Count
    seq: Count
    files: dict[Annotated[str, msgspec.Meta(pattern=r"\A[^/\x00]+\Z")], _File]


def encode(manifest: Manifest) -> bytes:
    return _text({"format": FORMAT_VERSION, **attrs.asdict(manifest)})


def read(folder: Path) -> Manifest:
    """Return the manifest, having checked it but not the files that it lists."""
    try:
        text = untrusted.read_text(folder / MANIFEST_NAME)
    except OSError as error:
        raise damaged(folder, f"{MANIFEST_NAME} cannot be read ({error.strerror})") from error
    try:
        fields = strict_json.decode(text)
        # Before the checksum, which a newer format may define in another way.
        if not _is_intact(re.sub(rb'(?<=\A{\n  "format": )[0-9]', b"%d" % FORMAT_VERSION, text)):
            checks.refuse_newer(folder, "checkpoint format", fields["format"], FORMAT_VERSION)
        if not _is_intact(text):
            raise ValueError
    except untrusted.MALFORMED as error:
        raise damaged(folder, f"{MANIFEST_NAME} does not match its own checksum") from error
    try:
        msgspec.convert(fields, _Stored)
    except ValueError as error:
        raise damaged(folder, f"{MANIFEST_NAME} is malformed ({error})") from error
    return Manifest(fields["run"], fields["step"], fields["seq"], fields["files"])


def verify(folder: Path) -> Manifest:
    """Return the manifest, having checked every file against it."""
    manifest = read(folder)
    if (named := CHECKPOINT_NAME.fullmatch(folder.name)) and int(named[2]) != manifest.step:
        raise damaged(folder, f"its {MANIFEST_NAME} is of step {manifest.step}, unlike its name")
    present = [name for name in _READ_IF_PRESENT if os.path.lexists(folder / name)]
    weights = index if (index := index_name(WEIGHTS_NAME)) in manifest.files else WEIGHTS_NAME
    if unlisted := [
        name for name in (weights, RECORD_NAME, *present) if name not in manifest.files
    ]:
        raise damaged(folder, f"{MANIFEST_NAME} does not list {unlisted[0]}, which a resume reads")
    for name, expected in manifest.files.items():
        try:
            size = untrusted.regular_size(folder / name)
            if size != expected["size"]:
                raise damaged(folder, f"{name} has {size} bytes instead of {expected['size']}")
            if durable.checksum(folder / name, size) != expected["checksum"]:
                raise damaged(folder, f"{name} does not match its checksum")
        except (OSError, UnicodeError) as error:
            cause = getattr(error, "strerror", error)
            raise damaged(folder, f"{name} cannot be read ({cause})") from error
    return manifest


def damaged(folder: Path, reason: str) -> DamagedCheckpointError:
    return DamagedCheckpointError(f"{folder} is damaged, or no Orchestra checkpoint: {reason}.")


def _is_intact(text: bytes) -> bool:
    fields = {**strict_json.decode(text)}
    fields.pop("checksum", None)
    return text == _text(fields)


def _text(fields: dict[str, Any]) -> bytes:
    checksum = xxhash.xxh3_64_hexdigest(json.dumps(fields).encode())
    return json.dumps({**fields, "checksum": checksum}, indent=2).encode() + b"\n"
