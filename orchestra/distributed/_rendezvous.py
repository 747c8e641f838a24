"""Makes the default process group, in a way that survives `torchrun --max-restarts`."""

import secrets
import time
from datetime import timedelta

import torch.distributed as dist
from torch.distributed import PrefixStore  # type: ignore[attr-defined]
from torch.distributed.rendezvous import rendezvous

from orchestra.errors import RankError

_POLL_SECONDS = 0.005


def init_process_group(backend: str, timeout: timedelta) -> None:
    """torchrun keeps its store over a restart, and a rank that reads a dead one's address hangs.

    So each start has a part of the store to itself. The restart count would not do as its name,
    since the nodes count apart.
    """
    try:
        store, rank, size = next(rendezvous("env://", timeout=timeout))
    except ValueError as error:
        raise RankError(
            f"WORLD_SIZE says that this is one of several ranks, but they cannot meet: {error}. "
            "Start them with torchrun, or unset WORLD_SIZE."
        ) from error
    greetings = PrefixStore("orchestra", store)
    name = _ask_name(greetings, rank) if rank else _tell_name(greetings, size, timeout)
    own = PrefixStore(name, store)
    dist.init_process_group(backend, store=own, rank=rank, world_size=size, timeout=timeout)


def _ask_name(store: PrefixStore, rank: int) -> str:
    store.set(f"question/{rank}", question := secrets.token_hex(8))
    name: str = store.get(f"answer/{question}").decode()
    store.set(f"{name}/{rank}", "heard")
    return name


def _tell_name(store: PrefixStore, size: int, timeout: timedelta) -> str:
    name, deadline = secrets.token_hex(8), time.monotonic() + timeout.total_seconds()
    missing = list(range(1, size))
    while missing:
        if time.monotonic() > deadline:
            raise RankError(
                f"Rank {missing[0]} has not come within ddp_timeout. Look for its error."
            )
        for rank in missing:  # a question may still be that of a dead process
            store.set(f"answer/{store.get(f'question/{rank}').decode()}", name)
        time.sleep(_POLL_SECONDS)
        missing = [rank for rank in missing if not store.check([f"{name}/{rank}"])]
    return name
