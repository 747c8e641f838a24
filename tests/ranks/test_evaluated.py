"""What two ranks made of the scenarios in `evaluated.py`."""

import pytest
import torch
from safetensors.numpy import load_file

from tests.ranks.evaluated import schedule_free_job
from tests.ranks.launching import results
from tests.ranks.parts import MODES, Tagger, token_rows, trainer, whole_weights
from tests.ranks.test_ranks import assert_close, logged


def test_a_loss_over_tokens_is_that_of_one_batch_in_one_process(two):
    alone = trainer("alone", Tagger, per_device_eval_batch_size=7).evaluate(token_rows(7))
    losses = [each["eval_loss"] for rank in results(two, "token_losses") for each in rank]
    assert losses == pytest.approx([alone["eval_loss"]] * 8)


@pytest.mark.parametrize("mode", MODES)
def test_a_schedule_free_optimiser_evaluates_resumes_and_exports_as_in_one_process(mode, two):
    with torch.compiler.set_stance("force_eager"):
        (alone := schedule_free_job("alone")).train()
    alone.save_model("final")
    folder = two / f"schedule-free {mode}"

    for unbroken, resumed in (each[mode] for each in results(two, "schedule_free")):
        assert resumed == unbroken
        assert_close(unbroken, whole_weights(alone))
    assert logged(folder, "eval_loss") == pytest.approx(logged("alone", "eval_loss"), abs=1e-5)
    exported = load_file(folder / "final/model.safetensors")
    assert_close(exported, load_file("final/model.safetensors"))
    assert "layers.0.0.weight" in exported
