"""Ends a rank in good order.

A gloo thread lets go of a collective's tensors only after the caller has gone on, and needs the GIL
for that. If Python has begun to shut down by then, it ends that thread, and C++ aborts the process.
"""

import atexit
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import torch.distributed as dist

_PAUSE_SECONDS = 0.01
_MOST_PAUSES = 200


def at_exit(close_own_groups: Callable[[], None], *, ends_world: bool) -> None:
    @atexit.register
    def part() -> None:
        # After an error the others may be in a collective, for which NCCL would wait here.
        if not hasattr(sys, "last_value"):
            close_own_groups()
            if ends_world and dist.is_initialized():
                dist.destroy_process_group()
        # DDP, FSDP and the script keep the default group alive, and its threads with it.
        for _ in range(_MOST_PAUSES):
            time.sleep(_PAUSE_SECONDS)
            if not any(map(_is_busy_for_gloo, Path("/proc/self/task").glob("*/stat"))):
                break


def _is_busy_for_gloo(thread_status: Path) -> bool:
    with suppress(OSError):  # it has ended
        name, _, fields = thread_status.read_bytes().rpartition(b") ")
        return b"gloo" in name and fields.startswith(b"R")
    return False
