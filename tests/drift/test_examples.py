"""Every example resumes without a warning, and its redone steps match."""

import runpy
import sys
from pathlib import Path

import pytest

import orchestra
from tests.drift.jobs import verdicts
from tests.pretrained import parts
from tests.support.toys import Crash

EXAMPLES = sorted((Path(__file__).parents[2] / "examples").glob("*.py"))


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_an_example(example, monkeypatch, warnings_logged):
    monkeypatch.setattr(sys, "argv", [str(example)])
    if example.stem == "lora_distilgpt2":
        tokenizer = parts.tokenizer()
        tokenizer.eos_token = "[MASK]"
        tokenizer.save_pretrained("tiny")
        parts.gpt2(dropout=0.1).save_pretrained("tiny")
        sys.argv += ["--model", "tiny", "--length", "32"]

    for steps_after_a_save in (2, 3):

        def crash(self, args, state, control, count=steps_after_a_save, **_):
            if Path(args.output_dir, f"checkpoint-{state.global_step - count}").exists():
                raise Crash(args.output_dir)

        for display in (orchestra.ProgressCallback, orchestra.PrinterCallback):
            monkeypatch.setattr(display, "on_step_begin", crash, raising=False)
        with pytest.raises(Crash) as crashed:
            runpy.run_path(str(example), run_name="__main__")

    assert verdicts(crashed.value.args[0]) == [("matched", 2, None)]
    assert warnings_logged() == []
