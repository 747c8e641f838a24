"""The names of a source's files. They can be many, so they lie beside the segments, once a run."""

import json
import os
import re
from contextlib import suppress
from pathlib import Path

import msgspec
import xxhash

from orchestra.codec import strict_json
from orchestra.disk import durable, untrusted
from orchestra.errors import JournalError
from orchestra.journal._segments import JOURNAL_NAME

_CHECKSUM = re.compile("[0-9a-f]{16}")


def store(run_folder: Path, names: list[str]) -> str:
    """Return the checksum by which `load` finds them."""
    text = json.dumps(names).encode()
    checksum = xxhash.xxh3_64_hexdigest(text)
    path = _path(run_folder, checksum)
    with suppress(JournalError):
        _text(run_folder, checksum)
        return checksum
    with durable.writing(path), durable.scratch(path.with_name(".names")) as aside:
        if os.path.lexists(path):
            durable.remove_tree(path)
        durable.write(aside, text)
        durable.sync(aside, len(text), checksum)
        durable.rename(aside, path)
    return checksum


def load(run_folder: Path, checksum: str) -> list[str]:
    try:
        return msgspec.convert(strict_json.decode(_text(run_folder, checksum)), list[str])
    except ValueError as error:
        raise JournalError(
            f"{_path(run_folder, checksum)} is no list of names. Restore the journal from a copy."
        ) from error


def copy(source_run: Path, target_run: Path) -> None:
    for path in sorted((source_run / JOURNAL_NAME).glob("names-*.json")):
        if _CHECKSUM.fullmatch(checksum := path.stem.removeprefix("names-")):
            durable.write(target := _path(target_run, checksum), _text(source_run, checksum))
            durable.sync(target)


def _text(run_folder: Path, checksum: str) -> bytes:
    path = _path(run_folder, checksum if _CHECKSUM.fullmatch(checksum) else "")
    try:
        text = untrusted.read_text(path)
    except OSError as error:
        raise JournalError(
            f"Cannot read the file names in {path}: {error.strerror}. A resume writes it again."
        ) from error
    if xxhash.xxh3_64_hexdigest(text) != checksum:
        raise JournalError(f"{path} does not match its checksum. A resume writes it again.")
    return text


def _path(run_folder: Path, checksum: str) -> Path:
    return run_folder / JOURNAL_NAME / f"names-{checksum}.json"
