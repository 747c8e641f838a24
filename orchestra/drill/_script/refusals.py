"""Ends a launch that cannot be drilled, and tells the drill why."""

import os
from typing import NoReturn

from orchestra.drill._orders import Orders
from orchestra.drill._records import refusal_path


def refuse(reason: str) -> NoReturn:
    # Appended, since another rank may be killed just as it has emptied the file.
    with refusal_path(Orders.from_environment().folder).open("a") as file:
        file.write(f"{reason}\n")
    raise SystemExit(reason)


def refuse_several_ranks() -> None:
    """Each of them would pass for a call of `train()`."""
    ranks = os.environ.get("WORLD_SIZE", "")
    if ranks.isdecimal() and int(ranks) > 1:
        refuse(
            f"The command runs on {ranks} ranks (WORLD_SIZE={ranks}), but a drill can follow only "
            "one. Drill the script as a single process, without torchrun or WORLD_SIZE."
        )
