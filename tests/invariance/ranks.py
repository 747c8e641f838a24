"""Real ranks over gloo on 127.0.0.1. They are forked from one process that has imported torch."""

import multiprocessing
import os
import pickle
import tempfile
import traceback
from multiprocessing.connection import wait
from pathlib import Path

from tests.ranks.launching import LOOPBACK, PATIENCE, free_port

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["orchestra.training", "torch._dynamo", "torch.distributed.fsdp"])


class Killed(Exception):
    pass


def on_ranks(count, work, *arguments, variables=None, **keywords):
    """Return each rank's result. As under torchrun, a rank that dies ends the others."""
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": count}
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, str(rank)) for rank in range(count)]
        processes = [
            _CONTEXT.Process(
                target=_as_rank,
                args=(file, {**meeting, "RANK": rank, **(variables or {})}, work, arguments),
                kwargs=keywords,
            )
            for rank, file in enumerate(files)
        ]
        try:
            for process in processes:
                process.start()
            while not any(each.exitcode for each in processes) and (
                living := [each.sentinel for each in processes if each.exitcode is None]
            ):
                assert wait(living, PATIENCE), "the ranks hang"
        finally:
            was_killed = any(each.exitcode == -9 for each in processes)
            for process in processes:
                process.kill()
                process.join()
        if was_killed:
            raise Killed
        outcomes = [pickle.loads(file.read_bytes()) for file in files if file.exists()]
    errors = [each for each in outcomes if isinstance(each, BaseException)]
    for error in sorted(errors, key=lambda each: "has lost the others" in str(each)):
        raise error
    assert len(outcomes) == count, [each.exitcode for each in processes]
    return outcomes


def _as_rank(file, variables, work, arguments, **keywords):
    os.environ.pop("OMP_NUM_THREADS", None)
    own = {"GLOO_SOCKET_IFNAME": LOOPBACK, "CUDA_VISIBLE_DEVICES": "", **variables}
    os.environ.update({name: str(value) for name, value in own.items() if value is not None})
    try:
        outcome = work(*arguments, **keywords)
    except Exception as error:
        error.add_note(traceback.format_exc())
        outcome = error
    file.with_suffix(".part").write_bytes(pickle.dumps(outcome))
    file.with_suffix(".part").rename(file)
    os._exit(isinstance(outcome, BaseException))
