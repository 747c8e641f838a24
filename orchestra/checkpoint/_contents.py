"""Reads the files of a checkpoint folder."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, NotRequired, TypedDict

import msgspec
from safetensors import SafetensorError

from orchestra.checkpoint import _manifest, _shards, _tensors
from orchestra.checkpoint._manifest import RECORD_NAME as RECORD_NAME
from orchestra.checkpoint._manifest import WEIGHTS_NAME as WEIGHTS_NAME
from orchestra.checkpoint._shards import Place
from orchestra.codec import strict_json
from orchestra.codec.packing import unpack
from orchestra.disk import untrusted
from orchestra.errors import OrchestraError, ResumeError
from orchestra.journal import Bookmark, check_snapshot

EXTRA_STATE = "model_extra"

# Beside the usual errors, torch and JAX answer senseless state with these.
_REFUSALS = (*untrusted.MALFORMED, RuntimeError, AssertionError)


class _Record(TypedDict):
    """Other keys are optional, and their readers check them."""

    journal: dict[str, Any]
    fold: dict[str, Any]
    save_is_pending: bool
    stop_requested: bool
    arguments: dict[str, Any]
    kinds: dict[str, Any]
    data_identity: dict[str, Any]
    data: dict[str, Any]
    gradient_norm: float | None
    ranks: NotRequired[Annotated[int, msgspec.Meta(ge=1)]]
    callbacks: dict[str, dict[str, Any] | list[dict[str, Any]]]
    callback_arguments: dict[str, list[dict[str, Any] | None]]


def read_weights(folder: Path, place: Place = _shards.whole) -> dict[str, Any]:
    has_extra = (folder / f"{EXTRA_STATE}.json").exists()
    extra = read_part(folder, EXTRA_STATE) if has_extra else {}
    return {**_read_arrays(folder, WEIGHTS_NAME, place), **extra}


def read_part(folder: Path, name: str, place: Place = _shards.whole) -> Any:
    arrays = _read_arrays(folder, f"{name}.safetensors", place)
    with _reading(folder, f"{name}.json") as path:
        return unpack(strict_json.decode(untrusted.read_text(path)), arrays)


def rank_part(rank: int) -> str:
    """Name the part with what a rank other than 0 has of its own."""
    return f"rank-{rank:05d}"


def read_record(folder: Path) -> dict[str, Any]:
    manifest = _manifest.read(folder)
    with _reading(folder, RECORD_NAME) as path:
        record: dict[str, Any] = strict_json.decode(untrusted.read_text(path))
        msgspec.convert(record, _Record)
        check_snapshot(record["fold"])
        place = record["fold"]["state"]["global_step"], Bookmark.from_plain(record["journal"]).seq
        if place != (manifest.step, manifest.seq):
            raise ValueError("it is of another place in the run than the manifest")
        return record


@contextmanager
def restoring(folder: Path) -> Iterator[None]:
    """Name the checkpoint if a part of the job cannot take the state that it is given."""
    try:
        yield
    except OrchestraError:
        raise
    except _REFUSALS as error:
        raise ResumeError(
            f"Cannot resume from {folder}: its state does not fit this job ({error!r:.300}). "
            "Build the job as it was, or give an earlier checkpoint."
        ) from error


def _read_arrays(folder: Path, name: str, place: Place) -> dict[str, Any]:
    listed = _manifest.read(folder).files
    with _reading(folder, name) as path:
        if _shards.index_name(name) in listed:
            return _shards.load(path, listed.__contains__, place)
        return _tensors.load(path) if name in listed else {}


@contextmanager
def _reading(folder: Path, name: str) -> Iterator[Path]:
    try:
        yield folder / name
    except (*_REFUSALS, OSError, SafetensorError) as error:
        raise _manifest.damaged(folder, f"{name} cannot be read ({error!s:.300})") from error
