"""The promise on a GPU, for real processes that get a real SIGKILL."""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from orchestra import Run, events
from tests.gpu.jobs import STEPS
from tests.gpu.launching import command, launch, outcome, verdicts

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]

KILL_AT, REVISITED = 12, 11
ADOPTED, OWN = {"job": "adopted", "setup": "mlm"}, {"job": "own loop"}
JOBS = {
    "compiled": {"torch_compile": True, "bf16": True},
    "float32": {"dataloader_num_workers": 2},
    "bf16": {"bf16": True},
    "fp16": {"fp16": True},
    "fused with fp16": {"optim": "adamw_torch_fused", "fp16": True},
    "background saves": {"optim": "adamw_torch_fused", "save_async": True},
    "own loop": {**OWN, "save_async": True},
    "adopted with fp16": {**ADOPTED, "fp16": True, "save_async": True},
    "adopted sft": {**ADOPTED, "setup": "sft with lora", "bf16": True},
    "adopted grpo": {**ADOPTED, "setup": "grpo with 3 iterations", "bf16": True},
    "own loop over nccl": {**OWN, "ranks": 1, "joins": True},
    "sharded over nccl": {"ranks": 1, "joins": True, "shards": True, "bf16": True},
    "adopted over nccl": {**ADOPTED, "ranks": 1},
    "ddp over nccl": {"ranks": 2, "bf16": True, "ddp_timeout": 60},
    "fsdp over nccl": {"ranks": 2, "bf16": True, "ddp_timeout": 60, "fsdp": True},
    "fsdp with fp16 over nccl": {"ranks": 2, "fp16": True, "fsdp": True, "save_async": True},
    "two ranks over gloo": {"ranks": 2, "ddp_backend": "gloo", "fp16": True},
}


@pytest.mark.parametrize("name", JOBS)
def test_a_killed_run_and_a_revisit_equal_the_unbroken_run(name):
    job = JOBS[name]
    revisits = job.get("job") != "own loop" and "ranks" not in job

    def unbroken():
        launch(command("unbroken", **job))
        ended = outcome("unbroken")
        if revisits:
            launch(command("unbroken", revisit=REVISITED, **job))
        return ended

    with ThreadPoolExecutor() as pool:
        expected = pool.submit(unbroken)
        launch(command("broken", **job), KILL_AT)
        launch(command("broken", **job))

    assert outcome("broken") == expected.result()
    assert list(Run("broken").events()) == list(Run("unbroken").events())
    assert (verdicts("broken"), Run("broken").verify()) == (["matched"], [])
    steps = list(Run("broken").events(events.StepEnded))
    assert len(steps) == STEPS
    if revisits:
        seen, step = outcome("unbroken"), steps[REVISITED - 1]
        assert seen["loss"] == step.loss
        assert seen["norm"] == pytest.approx(step.grad_norm, rel=1e-3)
        assert len(seen["losses"]) == seen["rows"] * ("grpo" not in name)
    assert (outcome("broken")["backend"] == "nccl") == ("nccl" in name)
    assert outcome("broken")["device"] == "cuda"


@pytest.mark.parametrize("is_deterministic", [True, False])
def test_the_self_check_names_kernels_that_are_not_deterministic(is_deterministic):
    words = command("run", scatters=True, full_determinism=is_deterministic, on_divergence="warn")

    launch(words, KILL_AT)
    printed = launch(words)

    assert verdicts("run") == ["matched" if is_deterministic else "diverged"]
    assert ("full_determinism=True" in printed) != is_deterministic


def test_a_drill_passes():
    drill = [sys.executable, "-m", "orchestra", "drill", "--kills=2", "--"]
    assert "are identical" in launch([*drill, *command("run", fp16=True)])


@pytest.mark.parametrize("name", ["bf16", "own loop"])
def test_the_command_revisits_a_step(name):
    launch(words := command("run", **JOBS[name]))
    revisit = [sys.executable, "-m", "orchestra", "revisit", "run", "--step=11", "--save=seen"]

    assert "3 redone steps matched" in launch([*revisit, "--", *words])
    assert Path("seen", "gradients.safetensors").exists()
