"""A folder of image files, with a subfolder for each class."""

import os
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from orchestra.dataset._dataset import Dataset, OnError, Workers
from orchestra.dataset._listing import Listing
from orchestra.dataset._sources import builtin_items_plan
from orchestra.dataset.vision import Decode
from orchestra.support import checks, logger, urls

_EXTENSIONS = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".avif", ".bmp", ".gif"),
    *(".tif", ".tiff", ".jp2", ".ppm", ".pgm", ".pbm", ".pnm"),
)
# Photographs that Decode cannot read. Unlike stray files, they are not left out in silence.
_UNREADABLE = (".heic", ".heif", ".jxl")
_ARCHIVE_LITTER = "__MACOSX"
_MOST_COMPARED = 512


class ImageFolderDataset(Dataset):
    """The images under *dataset_dir*, shuffled unless `shuffle=False`.

    Each subfolder is a class, labelled from 0 in name order, unless *class_indexing* names the
    subfolders to read and their labels. The columns are `image`, the file's bytes as 1-d uint8
    or its RGB pixels if *decode*, and `label`. Hidden files and folders are left out, as are
    files without one of the *extensions*, in any case.
    """

    def __init__(
        self,
        dataset_dir: str | os.PathLike[str],
        num_samples: int | None = None,
        num_parallel_workers: Workers = None,
        shuffle: bool | None = None,
        *,
        extensions: Sequence[str] | None = None,
        class_indexing: Mapping[str, int] | None = None,
        decode: bool = False,
        on_error: OnError = "raise",
    ) -> None:
        then = Decode() if checks.flag("decode", decode) else None
        suffixes, root = _suffixes(extensions), _folder(dataset_dir)
        folders = _class_folders(root)
        self._class_indexing = _labels(root, folders, class_indexing)
        classes = {
            name: self._class_indexing[name] for name in folders if name in self._class_indexing
        }
        super().__init__(
            builtin_items_plan(
                _image_files(root, classes, suffixes),
                ("image", "label"),
                then=then,
                shuffle=shuffle,
                num_samples=num_samples,
                num_parallel_workers=num_parallel_workers,
                on_error=on_error,
            )
        )

    def get_class_indexing(self) -> dict[str, int]:
        """Return the label of each class, by its folder's name."""
        return dict(self._class_indexing)


class _ImageFiles:
    """The rows. Their names share one buffer: a forked worker would copy a list as it read it."""

    def __init__(self, root: Path, names: list[bytes], labels: list[int]) -> None:
        self._root = os.fsencode(root)
        self._names = b"".join(names)
        self._bounds = np.cumsum([0, *map(len, names)], dtype="<i8")
        self._labels = np.array(labels, "<i4")

    def __len__(self) -> int:
        return len(self._labels)

    def __getitem__(self, row: int) -> tuple[NDArray[np.uint8], NDArray[np.int32]]:
        label = np.array(self._labels[row], np.int32)
        with open(os.fsdecode(self._path(row)), "rb", buffering=0) as file:
            return np.frombuffer(file.readall(), np.uint8), label

    def name_row(self, row: int) -> str:
        # A name need not be valid UTF-8, but messages and the journal must be.
        return self._path(row).decode(errors="backslashreplace")

    def settings(self) -> dict[str, Any]:
        checksum = xxhash.xxh3_64(self._names)
        checksum.update(self._bounds.tobytes())
        checksum.update(self._labels.tobytes())
        return {"files": len(self), "names_and_labels": checksum.hexdigest()}

    def listing(self, *, by_name: bool) -> Listing:
        root = os.path.join(os.fsdecode(self._root), "")
        names = [os.fsdecode(self._names[a:b]) for a, b in pairwise(self._bounds.tolist())]
        return Listing([root + name for name in names], names, 0 if by_name else _MOST_COMPARED)

    def _path(self, row: int) -> bytes:
        return os.path.join(self._root, self._names[self._bounds[row] : self._bounds[row + 1]])


def _folder(dataset_dir: Any) -> Path:
    if not isinstance(dataset_dir, str | os.PathLike):
        raise TypeError(f"dataset_dir must be a path, but got {dataset_dir!r}.")
    if not os.path.isdir(dataset_dir) and urls.parse(dataset_dir):
        raise ValueError(
            "ImageFolderDataset reads only local folders, since each image in a bucket would cost "
            "a request. Pack the images into tar shards, and give their URL to TarDataset."
        )
    root = Path(dataset_dir).expanduser().absolute()
    if not root.is_dir():
        problem = "is not a folder" if root.exists() else "does not exist"
        raise ValueError(f"{root} {problem}. Give the folder that has a subfolder for each class.")
    return root


def _suffixes(extensions: Any) -> tuple[str, ...]:
    if extensions is None:
        return _EXTENSIONS
    given = [extensions] if isinstance(extensions, str) else extensions
    if not isinstance(given, list | tuple | set) or not all(isinstance(e, str) for e in given):
        raise TypeError(f'extensions must be a list such as [".jpg"], but got {extensions!r}.')
    if not given:
        raise ValueError("extensions is empty. Leave it out to read every kind of image.")
    return tuple(sorted("." + extension.lower().lstrip("*.") for extension in given))


def _labels(root: Path, folders: list[str], class_indexing: Any) -> dict[str, int]:
    if class_indexing is None:
        return {name: label for label, name in enumerate(folders)}
    if not isinstance(class_indexing, Mapping) or not all(
        isinstance(k, str) for k in class_indexing
    ):
        raise TypeError(
            f"class_indexing must map names of subfolders to labels, but got {class_indexing!r}."
        )
    labels = {
        name: checks.whole(f"class_indexing[{name!r}]", label, -(2**31), 2**31 - 1)
        for name, label in class_indexing.items()
    }
    absent, unlisted = sorted(labels.keys() - folders), sorted(folders - labels.keys())
    if len(absent) == len(labels):
        raise ValueError(
            f"class_indexing names no subfolder of {root}. Use names such as {folders[:5]}."
        )
    # A held-out folder may lack a class, but with another folder unused this may be a slip.
    if absent and unlisted:
        hint = checks.suggestion(absent[0], unlisted)
        logger.warning("class_indexing names %r, which is not in %s.%s", absent[0], root, hint)
    return labels


def _class_folders(root: Path) -> list[str]:
    above = _lineage(root)
    folders = [e.name for e in _entries(root) if _is_folder(e) and _identity(e) not in above]
    if not folders:
        raise ValueError(
            f"{root} has no subfolders, so no classes. Put the images in a subfolder for each "
            "class, or give the folder above it."
        )
    return folders


def _image_files(root: Path, classes: dict[str, int], suffixes: tuple[str, ...]) -> _ImageFiles:
    names, labels, unreadable = [], [], []
    for folder, label in classes.items():
        for name in _walk(root, folder, _lineage(root)):
            if name.lower().endswith(suffixes):
                names.append(os.fsencode(name))
                labels.append(label)
            elif suffixes is _EXTENSIONS and name.lower().endswith(_UNREADABLE):
                unreadable.append(name)
    if unreadable:
        logger.warning(
            "%d image(s) in %s, such as %s, are left out: Decode cannot read their format. "
            "Convert them to JPEG or PNG.",
            *(len(unreadable), root, unreadable[0]),
        )
    if not names:
        raise ValueError(
            f"The subfolders of {root} hold no file that ends in {', '.join(suffixes)}. Put the "
            "images in a subfolder for each class, or name their endings with extensions=."
        )
    return _ImageFiles(root, names, labels)


def _walk(root: Path, folder: str, above: frozenset[tuple[int, int]]) -> Iterator[str]:
    """Yield the relative names of the files in *folder*, at any depth."""
    identity = _identity(root / folder)
    if identity in above:  # a link back up
        return
    for entry in _entries(root / folder):
        name = f"{folder}/{entry.name}"
        if _is_folder(entry):
            yield from _walk(root, name, above | {identity})
        # A broken link stays a row, so that the missing file is reported.
        elif entry.is_symlink() or entry.is_file():
            yield name


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as found:
        shown = [e for e in found if not e.name.startswith(".") and e.name != _ARCHIVE_LITTER]
    return sorted(shown, key=lambda entry: os.fsencode(entry.name))  # the same in every locale


def _is_folder(entry: os.DirEntry[str]) -> bool:
    # is_dir() needs no system call, but raises for a link to itself.
    return os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()


def _lineage(folder: Path) -> frozenset[tuple[int, int]]:
    real = folder.resolve()
    return frozenset(map(_identity, [real, *real.parents]))


def _identity(folder: os.PathLike[str]) -> tuple[int, int]:
    status = os.stat(folder)
    return status.st_dev, status.st_ino
