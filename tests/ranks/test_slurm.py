"""The SLURM script of docs/distributed.md, with real torchrun and real ranks."""

import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from orchestra import Run
from tests.ranks.launching import LOOPBACK, PATIENCE, ROOT, free_port
from tests.support.toys import saves

STAND_INS = """
srun() { exec "$@"; }
scontrol() { [[ $1 == show ]] && echo 127.0.0.1 || echo "$@" > scontrol.txt; }
SLURM_NNODES=1 SLURM_JOB_ID=7
"""
TRAIN = """
import os
from tests.ranks.parts import trainer
from tests.support.toys import on

def announce(state, control, **kwargs):
    if state.global_step == 1:
        os.write(1, b"training in %d\\n" % os.getpid())

trainer("run", callbacks=[on("on_step_end", announce)], max_steps=10**6, save_strategy="no",
        logging_strategy="no").train("auto")
"""


def script():
    page = (ROOT / "docs/distributed.md").read_text()
    [text] = re.findall(r"^```sh\n(#!.*?)^```", page, re.DOTALL | re.MULTILINE)
    assert "#SBATCH --signal=B:USR1@" in text  # to the script's own shell, and to nothing else
    return text.replace("per-node 8", "per-node 2").replace("29500", str(free_port()))


def test_at_the_time_limit_the_ranks_save_and_leave_and_the_job_is_requeued():
    Path("train.py").write_text(TRAIN)
    environment = os.environ | {
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        "PYTHONPATH": os.pathsep.join([str(ROOT), os.environ["PYTHONPATH"]]),
        "PET_LOCAL_ADDR": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": LOOPBACK,
        "CUDA_VISIBLE_DEVICES": "",
    }
    command = ["bash", "-c", STAND_INS + script()]

    with subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, start_new_session=True
    ) as job:
        try:
            ranks = [int(job.stdout.readline().split()[-1]) for _ in range(2)]
            job.send_signal(signal.SIGUSR1)
            assert job.wait(PATIENCE) == 0
        finally:
            with suppress(ProcessLookupError):
                os.killpg(job.pid, signal.SIGTERM)

    assert Path("scontrol.txt").read_text() == "requeue 7\n"
    assert saves() == [f"resume-{Run('run').state().global_step}"]
    assert Run("run").verify() == []
    for rank in ranks:
        with pytest.raises(ProcessLookupError):
            os.kill(rank, 0)


@pytest.mark.parametrize("status", [0, 1])
def test_a_job_that_ends_by_itself_keeps_its_status_and_is_not_requeued(status):
    command = ["bash", "-c", f"{STAND_INS}srun() {{ return {status}; }}\n{script()}"]

    assert subprocess.run(command, check=False).returncode == status
    assert not Path("scontrol.txt").exists()
