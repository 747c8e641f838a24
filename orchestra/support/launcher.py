"""Which of a launch's processes this is, by torchrun's variables or the script's own group."""

import os
import sys
from typing import Any


def world_size() -> int:
    return int(dist.get_world_size()) if (dist := _initialized()) else _variable("WORLD_SIZE", 1)


def rank() -> int:
    if dist := _initialized():
        return int(dist.get_rank())
    return _variable("RANK", 0) if world_size() > 1 else 0


def local_rank() -> int:
    return _variable("LOCAL_RANK", rank()) if world_size() > 1 else 0


def on_this_machine() -> int:
    return _variable("LOCAL_WORLD_SIZE", 1)


def _initialized() -> Any:
    dist = sys.modules.get("torch.distributed")
    return dist if hasattr(dist, "is_initialized") and dist and dist.is_initialized() else None


def _variable(name: str, default: int) -> int:
    text = os.environ.get(name, "")
    return int(text) if text.isdecimal() else default
