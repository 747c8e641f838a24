"""A disk that fails at a chosen operation, and knows what a power loss would leave of it."""

import errno
import os
import threading
from collections import Counter
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

from orchestra.disk import durable, syscalls
from tests.support.toys import Crash

OPERATIONS = [
    name
    for name, value in vars(syscalls).items()
    if getattr(value, "__module__", "") == syscalls.__name__
]
WRITES = ("write", "write_by")
_REAL = {name: getattr(syscalls, name) for name in OPERATIONS}
_LOCK_FILE = ".lock"  # it has no contents, and need not last


class File:
    def __init__(self, data=b""):
        self.data = self.synced = data
        self.is_forgotten = False
        """An fsync has failed, so the next one succeeds without writing, as on Linux."""


class Folder:
    def __init__(self):
        self.names, self.synced = {}, {}


def tree_of(path):
    """Return a file's bytes, or a dict of a folder's entries."""
    if path.is_file():
        return path.read_bytes()
    return {each.name: tree_of(each) for each in path.iterdir() if each.name != _LOCK_FILE}


def write_tree(path, tree):
    if isinstance(tree, bytes):
        path.write_bytes(tree)
        return
    path.mkdir()
    for name, entry in tree.items():
        write_tree(path / name, entry)


class FaultyDisk:
    """Passes operations under *root* on to the real disk, and keeps a model of both.

    At the operation *at*, the *fault* begins. It is "crash", "torn", "ENOSPC", "EIO" or "one EIO".
    An operation is known by its name, its path and its number there, so that threads don't matter.
    """

    def __init__(self, root, fault=None, at=None):
        self.root, self._fault, self._at = root, fault, at
        self.operations, self._counts = [], Counter()
        self.has_failed = False
        self._model = _model_of(tree_of(root))
        self._moves = []
        self._lock = threading.Lock()

    @contextmanager
    def installed(self):
        with ExitStack() as stack:
            stack.enter_context(mock.patch.object(durable, "_RETRY_PAUSES", (0, 0, 0)))
            for name in OPERATIONS:
                stack.enter_context(mock.patch.object(syscalls, name, partial(self._call, name)))
            yield self

    def tree(self, *, names="names", data="data"):
        """Return the tree by the model. With "synced", only that part of it has lasted."""

        def of(node):
            if isinstance(node, File):
                return getattr(node, data)
            return {name: of(each) for name, each in getattr(node, names).items()}

        return of(self._model)

    def _call(self, name, *arguments):
        with self._lock:
            subject = arguments[-1] if name in ("write_by", "rename") else arguments[0]
            is_open = isinstance(subject, int)
            path = Path(os.readlink(f"/proc/self/fd/{subject}") if is_open else subject)
            place = name, str(path.relative_to(self.root))
            self._counts[place] += 1
            self.operations.append((*place, self._counts[place]))
            begins = self.operations[-1] == self._at
            self.has_failed |= begins
            if begins and name in WRITES and self._fault in ("torn", "ENOSPC"):
                written = self._write_half(name, path, *arguments)
                if name == "write" and self._fault == "ENOSPC":
                    return written
            if begins or (self.has_failed and self._fault != "one EIO"):
                self._fail(name, path)
            # The model stands for the fsync, which would only take time.
            result = None if name == "fsync" else _REAL[name](*arguments)
            self._follow(name, path, arguments)
            return result

    def _write_half(self, name, path, first, second):
        if name == "write":
            written = os.write(first, second[: len(second) // 2])
        else:
            first(path)
            os.truncate(path, written := path.stat().st_size // 2)
        self._follow(name, path, ())
        return written

    def _fail(self, name, path):
        if self._fault in ("crash", "torn"):
            raise Crash
        if self._fault == "ENOSPC" and name.startswith("remove"):
            return
        if name == "fsync" and path.is_file():
            self._node(path).is_forgotten = True
        code = errno.ENOSPC if self._fault == "ENOSPC" else errno.EIO
        raise OSError(code, os.strerror(code))

    def _follow(self, name, path, arguments):
        if name == "fsync":
            self._sync(self._node(path))
            return
        names = self._node(path.parent).names
        if name == "make_folder":
            names[path.name] = Folder()
        elif name == "write_by":
            names[path.name] = File()
            names[path.name].data = path.read_bytes()
        elif name in ("create", "write"):
            file = names.setdefault(path.name, File())
            before, file.data = file.data, path.read_bytes()
            file.is_forgotten &= len(file.data) > len(before)  # an append leaves the old pages
        elif name == "rename":
            source = arguments[0]
            origin = self._node(source.parent)
            names[path.name] = moved = origin.names.pop(source.name)
            self._moves.append((moved, origin, source.name, self._node(path.parent), path.name))
        else:
            del names[path.name]

    def _sync(self, node):
        if isinstance(node, File):
            node.synced = node.synced if node.is_forgotten else node.data
            return
        # A rename is atomic, so it lasts in both folders or in neither.
        for move in [each for each in self._moves if node in (each[1], each[3])]:
            moved, origin, old, target, new = move
            origin.synced.pop(old, None)
            target.synced[new] = moved
            self._moves.remove(move)
        node.synced = dict(node.names)

    def _node(self, path):
        node = self._model
        for name in path.relative_to(self.root).parts:
            node = node.names[name]
        return node


def _model_of(tree):
    if isinstance(tree, bytes):
        return File(tree)
    folder = Folder()
    folder.names = {name: _model_of(entry) for name, entry in tree.items()}
    folder.synced = dict(folder.names)
    return folder
