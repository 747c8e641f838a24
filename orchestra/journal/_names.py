"""The names of a source's files. They can be many, so they lie beside the segments, once a run."""

import json
import re
from pathlib import Path

import xxhash

from orchestra.core import _files, _json
from orchestra.errors import JournalError
from orchestra.journal._segments import JOURNAL_NAME

_CHECKSUM = re.compile("[0-9a-f]{16}")


def store(run_folder: Path, names: list[str]) -> str:
    """Return the checksum by which `load` finds them."""
    text = json.dumps(names).encode()
    checksum = xxhash.xxh3_64_hexdigest(text)
    path = _path(run_folder, checksum)
    with _files.writing(path):
        if not path.exists() or _files.checksum(path, len(text) + 1) != checksum:
            with _files.scratch(path.with_name(".names")) as aside:
                _files.write(aside, text)
                _files.sync(aside, len(text), checksum)
                _files.rename(aside, path)
    return checksum


def load(run_folder: Path, checksum: str) -> list[str]:
    path = _path(run_folder, checksum if _CHECKSUM.fullmatch(checksum) else "")
    try:
        text = path.read_bytes()
    except OSError as error:
        raise JournalError(f"Cannot read the file names in {path}: {error.strerror}.") from error
    if xxhash.xxh3_64_hexdigest(text) != checksum:
        raise JournalError(f"{path} does not match its checksum. A resume writes it again.")
    names: list[str] = _json.decode(text)
    return names


def files_in(run_folder: Path) -> list[Path]:
    return sorted((run_folder / JOURNAL_NAME).glob("names-*.json"))


def _path(run_folder: Path, checksum: str) -> Path:
    return run_folder / JOURNAL_NAME / f"names-{checksum}.json"
