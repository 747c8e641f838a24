"""Every call by which a run changes its folder, so that a test can fail each of them in turn."""

import os
from collections.abc import Callable
from pathlib import Path


def create(path: Path) -> int:
    """Return the descriptor of an empty file at *path*."""
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)


def write(descriptor: int, data: bytes) -> int:
    return os.write(descriptor, data)


def write_by(library: Callable[[Path], object], path: Path) -> None:
    """Let another library write a file."""
    library(path)


def fsync(descriptor: int) -> None:
    os.fsync(descriptor)


def rename(source: Path, target: Path) -> None:
    os.rename(source, target)


def make_folder(path: Path) -> None:
    os.mkdir(path)


def remove_folder(path: Path) -> None:
    os.rmdir(path)


def remove_file(path: Path) -> None:
    os.unlink(path)
