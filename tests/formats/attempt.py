"""One process of `write.py`: `JOB [SIGNAL STEP]` trains in this folder, perhaps until a signal."""

import json
import os
import signal
import sys
from pathlib import Path

from tests.formats.observing import train
from tests.support.toys import on


def main(job, signal_name=None, step=None):
    def interrupt(state, control, **keywords):
        if signal_name and state.global_step == int(step):
            signal.raise_signal(signal.Signals[signal_name])

    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if ranks > 1:
        import torch.distributed as dist

        # Through a file, so that no rendezvous listens on a port.
        meeting = Path("rendezvous").resolve().as_uri()
        dist.init_process_group("gloo", init_method=meeting, rank=rank, world_size=ranks)
    try:
        weights = train(job, on("on_step_end", interrupt))
    finally:
        if ranks > 1:
            dist.destroy_process_group()
    if rank == 0:
        Path("weights.json").write_text(json.dumps(weights))


if __name__ == "__main__":
    main(*sys.argv[1:])
