"""Starts the attempts of `jobs`."""

import json
import os
import subprocess
import sys
from pathlib import Path
from tempfile import mkdtemp

from orchestra import Run, events
from tests.ranks.launching import LOOPBACK, PATIENCE, ROOT, free_port, torchrun


def command(folder, ranks=0, **order):
    launcher = torchrun(free_port(), f"--nproc-per-node={ranks}") if ranks else []
    script = ["-m", "tests.gpu.jobs", json.dumps({"folder": folder, **order})]
    return [sys.executable, *launcher, *script]


def launch(words, kill_at=0):
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(ROOT), os.environ["PYTHONPATH"]]),
        "GLOO_SOCKET_IFNAME": LOOPBACK,
        "NCCL_SOCKET_IFNAME": LOOPBACK,
        "NCCL_NET": "Socket",
        "KILL_AT": str(kill_at),
        # As on another machine, which has to choose its compiled kernels anew.
        "TORCHINDUCTOR_CACHE_DIR": os.path.abspath(mkdtemp(dir=".")),
    }
    # Not a pipe, which a killed process's workers would keep open.
    with Path(environment["TORCHINDUCTOR_CACHE_DIR"], "output.txt").open("w+") as output:
        ended = subprocess.run(
            words, env=environment, stdout=output, stderr=output, timeout=PATIENCE, check=False
        )
        output.seek(0)
        printed = output.read()
    was_killed = ended.returncode == -9 or "SIGKILL" in printed
    assert was_killed if kill_at else not ended.returncode, printed[-6000:]
    return printed


def outcome(folder):
    return json.loads(Path(f"{folder}-0.json").read_text())


def verdicts(folder):
    return [each.outcome for each in Run(folder).events(events.ResumeChecked, operational=True)]
