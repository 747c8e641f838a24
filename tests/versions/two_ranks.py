"""DDP and FSDP on whichever torch is installed. `make test` leaves this to `tests/ranks`."""

import json
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import torch

from tests.ranks.launching import LOOPBACK, PATIENCE, ROOT, free_port, results, torchrun
from tests.ranks.parts import fragile, outcome, trainer, whole_weights
from tests.ranks.scenarios import MODES
from tests.ranks.test_ranks import assert_close
from tests.support.toys import Crash, CrashAt

FIRST_WITH_FSDP = "2.9"


def play(mode):
    try:
        (plain := trainer(f"plain {mode}", **MODES[mode])).train()
    except Exception as error:
        return {"error": str(error)}
    whole = fragile(f"whole {mode}", **MODES[mode])
    whole[0].train()
    with suppress(Crash):
        fragile(f"broken {mode}", [CrashAt(3)], **MODES[mode])[0].train()
    resumed = fragile(f"broken {mode}", **MODES[mode])
    resumed[0].train(resume_from_checkpoint=True)
    return {"plain": whole_weights(plain), "whole": outcome(*whole), "resumed": outcome(*resumed)}


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    folder = tmp_path_factory.mktemp("two")
    variables = {
        "PYTHONPATH": str(ROOT),
        "GLOO_SOCKET_IFNAME": LOOPBACK,
        "CUDA_VISIBLE_DEVICES": "",
    }
    subprocess.run(
        [sys.executable, *torchrun(free_port(), "--nproc-per-node=2"), "-m", __name__],
        cwd=folder,
        env={**os.environ, **variables},
        timeout=PATIENCE,
        check=True,
    )
    return results(folder, "found")


@pytest.mark.parametrize("mode", MODES)
def test_two_ranks_equal_one_and_resume_exactly_or_are_refused(mode, two):
    (alone := trainer("alone")).train()
    assert len(two) == 2
    for found in (of_rank[mode] for of_rank in two):
        if mode == "fsdp" and torch.__version__ < FIRST_WITH_FSDP:
            assert FIRST_WITH_FSDP in found["error"]
        else:
            assert "error" not in found
            assert_close(found["plain"], whole_weights(alone))
            assert found["resumed"] == found["whole"]


if __name__ == "__main__":
    found = {mode: play(mode) for mode in MODES}
    Path(f"found-{os.environ['RANK']}.json").write_text(json.dumps(found))
