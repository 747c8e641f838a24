"""Ends a launch that has several ranks, each of which would pass for a call of `train()`."""

import os
from pathlib import Path

from orchestra.drill._records import refusal_path


def refuse_several(scratch: Path) -> None:
    ranks = os.environ.get("WORLD_SIZE", "")
    if ranks.isdecimal() and int(ranks) > 1:
        reason = (
            f"The command runs on {ranks} ranks (WORLD_SIZE={ranks}), but a drill can follow only "
            "one. Drill the script as a single process, without torchrun or WORLD_SIZE."
        )
        # Appended, since another rank may be killed just as it has emptied the file.
        with refusal_path(scratch).open("a") as file:
            file.write(f"{reason}\n")
        raise SystemExit(reason)
