"""Starts real ranks, with gloo and a rendezvous on 127.0.0.1."""

import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

ROOT = Path(__file__).parents[2]
PATIENCE = 300
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun(port, *options):
    place = ["--master-addr=127.0.0.1", f"--master-port={port}", "--local-addr=127.0.0.1"]
    return ["-m", "torch.distributed.run", *place, "--monitor-interval=0.05", *options]


@contextmanager
def started(folder, launcher, scenarios, module="tests.ranks.scenarios", **variables):
    paths = os.pathsep.join([str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])])
    environment = {
        **os.environ,
        "PYTHONPATH": paths,
        "GLOO_SOCKET_IFNAME": LOOPBACK,
        "CUDA_VISIBLE_DEVICES": "",
        **variables,
    }
    command = [sys.executable, *launcher, "-m", module, *scenarios]
    with (
        (folder / "output.txt").open("a") as output,
        subprocess.Popen(
            command, cwd=folder, env=environment, stdout=output, stderr=output
        ) as process,
    ):
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                process.send_signal(signal.SIGTERM)  # torchrun ends its ranks


def play(folder, launchers, scenarios):
    with ExitStack() as stack:
        processes = [stack.enter_context(started(folder, each, scenarios)) for each in launchers]
        statuses = [process.wait(PATIENCE) for process in processes]
    assert not any(statuses), (folder / "output.txt").read_text()[-8000:]


def results(folder, scenario):
    """Return what each rank made of a scenario."""
    return [json.loads(path.read_text()) for path in sorted(folder.glob(f"{scenario}-*.json"))]
