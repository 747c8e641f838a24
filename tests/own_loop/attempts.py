"""Runs the loops of `jobs.py` in real processes, which it forks once torch is imported."""

import gc
import json
import os
import sys
import traceback
from importlib import import_module
from pathlib import Path

from tests.own_loop import jobs

# Or each attempt would import them.
LAZY = ("torch._dynamo", "orchestra.lifecycle", "orchestra.backends.pytorch")
LAZY += ("orchestra.state.torch_modules", "orchestra.distributed.torch_group")


def attempt(request, rank):
    os.chdir(request["folder"])
    with Path(f"output-{rank}.txt").open("w") as output:
        for descriptor in (1, 2):
            os.dup2(output.fileno(), descriptor)
    try:
        jobs.main(rank, **request)
    except SystemExit as leaving:
        return leaving.code
    except BaseException:
        traceback.print_exc()
        return 1
    return 0


def serve():
    """For each line of input, make an attempt, and print its ranks' exit statuses."""
    for name in LAZY:
        import_module(name)
    gc.freeze()
    for line in sys.stdin:
        request, children = json.loads(line), []
        for rank in range(request["ranks"]):
            if not (child := os.fork()):
                os._exit(attempt(request, rank))
            children.append(child)
        statuses = [os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children]
        print(json.dumps(statuses), flush=True)


if __name__ == "__main__":
    serve()
