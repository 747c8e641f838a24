"""`examples/lora_distilgpt2.py`, on a tiny model in place of distilgpt2."""

import subprocess
import sys
from pathlib import Path

import pytest

from orchestra import Run
from tests.pretrained import parts

EXAMPLE = Path(__file__).parents[2] / "examples" / "lora_distilgpt2.py"


@pytest.mark.long
def test_it_resumes_bit_for_bit_after_a_kill_and_its_result_loads():
    tokenizer = parts.tokenizer()
    tokenizer.eos_token = "[MASK]"
    tokenizer.save_pretrained("tiny")
    parts.gpt2(dropout=0.1).save_pretrained("tiny")
    command = [sys.executable, "-u", EXAMPLE, "--model", "tiny", "--length", "32", "--folder"]

    with subprocess.Popen([*command, "killed"], stdout=subprocess.PIPE, text=True) as killed:
        for _ in range(5):
            killed.stdout.readline()
        killed.kill()
    texts = [
        subprocess.run([*command, folder], capture_output=True, check=True).stdout.splitlines()[-1]
        for folder in ("killed", "unbroken")
    ]

    adapters = [Path(run, "final/adapter_model.safetensors") for run in ("killed", "unbroken")]
    assert adapters[0].read_bytes() == adapters[1].read_bytes()
    assert texts[0] == texts[1]
    assert list(Run("killed").events()) == list(Run("unbroken").events())
    assert list(Run("killed").events("run.attempt_started"))[-1].step >= 12
