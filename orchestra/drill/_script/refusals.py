"""Ends a launch that cannot be drilled, and tells the drill why."""

import os
from collections.abc import Mapping
from typing import Any, NoReturn

from orchestra.drill._orders import Orders
from orchestra.drill._records import RESTARTED, note_refusal, survivors


def refuse(reason: str) -> NoReturn:
    note_refusal(Orders.from_environment(), reason)
    raise SystemExit(reason)


def check_launcher(orders: Orders) -> None:
    if survivors(orders):  # the drill is about to end this launch, and restarts the ranks itself
        raise SystemExit(1)
    if os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0":
        refuse(RESTARTED)
    if (nodes := os.environ.get("GROUP_WORLD_SIZE", "1")) != "1":
        refuse(
            f"The command runs on {nodes} nodes, but a drill follows the ranks of only one. "
            "Drill it with --nnodes 1."
        )


def check_ranks(orders: Orders, arguments: Mapping[str, Any]) -> None:
    """*arguments* are those that the run records."""
    if orders.changes_ranks and not arguments.get("rank_invariant"):
        refuse(
            "--ranks needs a Trainer with TrainingArguments(rank_invariant=True), which this run "
            "lacks: on another number of ranks it would have other sums and draws. Set that, or "
            "leave --ranks out."
        )
    if orders.ranks not in (None, size := arguments["world_size"]):
        refuse(
            f"The number of ranks is {size}, but --ranks asked for {orders.ranks}. Give the drill "
            "the torchrun command itself, or a wrapper whose torchrun has no --nproc-per-node."
        )
