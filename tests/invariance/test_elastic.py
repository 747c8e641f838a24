"""A real elastic torchrun, whose two agents meet on 127.0.0.1."""

import json
import time
from contextlib import ExitStack

import psutil
import pytest

import orchestra
from orchestra import events
from tests.invariance import elastic, jobs
from tests.invariance.ranks import on_ranks
from tests.ranks.launching import PATIENCE, free_port, started


def unbroken(folder):
    (built := jobs.gpt(folder, **elastic.JOB)).train()
    return jobs.outcome_of(built)


@pytest.mark.long
@pytest.mark.parametrize("mode", ["ddp", "fsdp"])
def test_one_of_two_agents_leaves_and_returns(tmp_path, mode):
    endpoint = f"127.0.0.1:{free_port()}"

    def agent(name):
        meeting = f"is_host={name == 'staying'},last_call_timeout=1,keep_alive_interval=2"
        torchrun = [
            *("-m", "torch.distributed.run", "--nnodes=1:4", "--nproc-per-node=2"),
            *("--max-restarts=9", "--local-addr=127.0.0.1", "--rdzv-backend=c10d"),
            *(f"--rdzv-endpoint={endpoint}", "--rdzv-id=elastic", f"--rdzv-conf={meeting}"),
        ]
        variables = {"AGENT": name, "MODE": mode, "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
        launch = started(tmp_path, torchrun, [], elastic.__name__, **variables)
        return agents.enter_context(launch)

    def wait_for(name):
        deadline = time.monotonic() + PATIENCE
        while not (tmp_path / name).exists():
            is_alive = staying.poll() is None and time.monotonic() < deadline
            assert is_alive, (tmp_path / "output.txt").read_text()[-8000:]
            time.sleep(0.05)

    with ExitStack() as agents:
        staying, leaving = agent("staying"), psutil.Process(agent("leaving").pid)
        wait_for("may leave")
        for process in [leaving, *leaving.children(recursive=True)]:
            process.kill()
        wait_for("may return")
        returned = agent("leaving")
        wait_for("outcome.json")
        assert staying.wait(PATIENCE) == 0
        returned.wait(PATIENCE)

    attempts = orchestra.Run(tmp_path / "run").events(events.AttemptStarted, operational=True)
    ranks = {each.step: each.arguments["world_size"] for each in attempts}
    assert (ranks[3], ranks[8]) == (2, 4)
    outcome = json.loads((tmp_path / "outcome.json").read_text())
    assert [outcome] == on_ranks(1, unbroken, tmp_path / "unbroken")
    assert jobs.history_of(tmp_path / "run") == jobs.history_of(tmp_path / "unbroken")
