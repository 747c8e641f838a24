"""Messages between a parent and one worker, which take turns to speak.

Large arrays go through a memory file that both have open. It has no name, so nothing outlives a
kill, and it is not under /dev/shm, so a container's small limit there does not apply. Where there
is no such file, or it cannot grow, they go through the pipe.
"""

import os
import pickle
import weakref
from contextlib import suppress
from multiprocessing import reduction
from multiprocessing.connection import Connection, wait
from typing import Any

import numpy as np

from orchestra.dataset._context import describe
from orchestra.dataset._workers import tensors

_SHARED_FROM_BYTES = 16 << 10


class Unsendable(Exception):
    """A message could not be pickled or unpickled. The channel is still in order."""


class Channel:
    def __init__(self, connection: Connection, memory: int | None) -> None:
        self._connection = connection
        self._memory = memory
        if memory is not None:
            weakref.finalize(self, os.close, memory)

    @classmethod
    def offer(cls, connection: Connection) -> "Channel":
        memory = None
        if hasattr(os, "memfd_create"):
            with suppress(OSError):
                memory = os.memfd_create("orchestra-rows")
        with suppress(
            ConnectionError
        ):  # a worker that died at its start is found by its first task
            connection.send(memory is not None)
            if memory is not None:
                reduction.send_handle(connection, memory, 0)
        return cls(connection, memory)

    @classmethod
    def accept(cls, connection: Connection) -> "Channel":
        return cls(connection, reduction.recv_handle(connection) if connection.recv() else None)

    def send(self, message: Any) -> None:
        large: list[memoryview] = []

        def stays_in_pickle(buffer: pickle.PickleBuffer) -> bool:
            if buffer.raw().nbytes >= _SHARED_FROM_BYTES:
                large.append(buffer.raw())
            return buffer.raw().nbytes < _SHARED_FROM_BYTES

        try:
            pickled = tensors.pickled(message, stays_in_pickle)
        except Exception as error:
            raise Unsendable(describe(error)) from error
        is_shared = self._write(large)
        # After a failed send(), Python 3.14 prints errors about its buffer at the exit.
        self._connection.send_bytes(pickle.dumps((pickled, [b.nbytes for b in large], is_shared)))
        for buffer in () if is_shared else large:
            self._connection.send_bytes(buffer)

    def receive(self, sentinel: int | None = None) -> Any:
        """Return the next message. *sentinel* becomes readable if the other side has ended."""
        if sentinel is not None and self._connection not in wait([self._connection, sentinel]):
            raise EOFError
        pickled, sizes, is_shared = self._connection.recv()
        # Copied out, so that the memory can be used again and no array depends on a mapping.
        buffers = [np.empty(size, np.uint8).data for size in sizes]
        if is_shared:
            self._read(buffers)
        else:
            for buffer in buffers:
                self._connection.recv_bytes_into(buffer)
        try:
            return pickle.loads(pickled, buffers=buffers)
        except Exception as error:
            raise Unsendable(describe(error)) from error

    def _write(self, buffers: list[memoryview]) -> bool:
        if self._memory is None:
            return False
        offset = 0
        try:
            for buffer in buffers:
                end = offset + buffer.nbytes
                while offset < end:
                    offset += os.pwrite(self._memory, buffer[offset - end :], offset)
        except OSError:
            return False
        return True

    def _read(self, buffers: list[memoryview]) -> None:
        assert self._memory is not None
        offset = 0
        for buffer in buffers:
            end = offset + buffer.nbytes
            while offset < end:
                offset += os.preadv(self._memory, [buffer[offset - end :]], offset)
