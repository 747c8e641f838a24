"""The script that an elastic torchrun starts. It waits for the test at two of its steps."""

import json
import os
import signal
from pathlib import Path

from orchestra import events
from tests.invariance import jobs

JOB = {"count": 23, "num_train_epochs": 4, "save_steps": 3}


def wait_for_the_test(event):
    ranks, has_left = int(os.environ["WORLD_SIZE"]), Path("may leave").exists()
    if ranks == 2 and not has_left:  # the other agent has yet to come
        signal.pause()
    elif event.step == 5 and os.environ["AGENT"] == "leaving" and not Path("may return").exists():
        Path("may leave").touch()
        signal.pause()
    elif event.step == 8 and ranks == 2:
        Path("may return").touch()
        signal.pause()  # until torchrun ends these ranks, to make room for the others


if __name__ == "__main__":
    built = jobs.gpt("run", fsdp=os.environ["MODE"] == "fsdp", **JOB)
    built.bus.subscribe(events.StepBegan, wait_for_the_test)
    built.train("auto")
    outcome = jobs.outcome_of(built)
    if built.is_world_process_zero():
        Path("outcome.json").write_text(json.dumps(outcome))
