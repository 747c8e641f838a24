"""What two ranks made of the scenarios in `fillers.py`."""

import numpy as np
import pytest

from orchestra import Run
from tests.ranks.fillers import Centring
from tests.ranks.launching import results
from tests.ranks.parts import rows, trainer, whole_weights
from tests.ranks.scenarios import MODES
from tests.ranks.test_ranks import assert_close, logged


@pytest.mark.parametrize("mode", MODES)
def test_a_lone_batch_with_collectives_counts_as_in_one_process(mode, two):
    sizes = {"per_device_train_batch_size": 3, "per_device_eval_batch_size": 3}
    (alone := trainer("alone", Centring, rows(3), optim="sgd", **sizes)).train()

    for found in results(two, "shared_statistics"):
        assert_close(found[mode]["weights"], whole_weights(alone))
        assert found[mode]["loss"] == pytest.approx(alone.evaluate(rows(3))["eval_loss"])
        assert found[mode]["predictions"] == pytest.approx(alone.predict(rows(3))[0], abs=1e-6)
    assert logged(two / f"lone {mode}", "loss") == pytest.approx(logged("alone", "loss"))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("accumulation", "steps"), [(1, 4), (2, 2)])
def test_three_batches_with_collectives_train_and_predict_on_two_ranks(
    mode, accumulation, steps, two
):
    first, second = (each[f"{mode} {accumulation}"] for each in results(two, "shared_statistics"))

    assert first == second
    assert first[1] == 9
    assert Run(two / f"uneven {mode} {accumulation}").state().global_step == steps


@pytest.mark.parametrize("mode", MODES)
def test_a_batch_without_labels_takes_part_in_backward_and_adds_no_nan(mode, two):
    first, second = (each[mode] for each in results(two, "batches_without_labels"))

    assert first == second
    assert all(np.isfinite(values).all() for values in first.values())


@pytest.mark.parametrize("kind", ["Trainer", "RawStep"])
def test_a_filler_changes_no_weight_and_no_log(kind, two):
    found = results(two, "unnoticed_fillers")[1]
    filled, idle = f"restless {kind} False", f"restless {kind} True"

    assert (found[filled]["passes"], found[idle]["passes"]) == (8, 4)
    assert found[filled]["weights"] == found[idle]["weights"]
    assert logged(two / filled, "loss") == logged(two / idle, "loss")


def test_under_bf16_fsdp_gathers_what_it_can_in_bfloat16_unless_the_run_is_of_format_1(two):
    in_float32 = ["layers.0.0 torch.float32", "layers.2 torch.float32"]
    beside_batch_norm = ["layers.0.0 torch.float32", "layers.2 torch.bfloat16"]

    for found in results(two, "gathered_dtypes"):
        assert found["float32"]["gathered"] == found["format 1"]["gathered"] == in_float32
        assert found["unbroken"]["gathered"] == found["called"]["gathered"] == beside_batch_norm
        assert found["unbroken"]["kept"] == ["torch.float32"]
        assert found["resumed"] == found["unbroken"]
    expected = logged(two / "float32", "loss")
    assert logged(two / "bf16 unbroken", "loss") == pytest.approx(expected, rel=0.05)


def test_a_compiled_model_is_cut_at_the_buckets_of_ddp_unless_the_run_is_of_format_1(two):
    for found in results(two, "compiled_pieces"):
        assert (found["new"]["pieces"], found["format 1"]["pieces"]) == (2, 1)
        assert found["new"]["bias"] == found["plain"]["bias"]


def test_a_compiled_model_that_cannot_be_cut_runs_whole_with_the_same_draws(two):
    for found in results(two, "compiled_pieces"):
        assert found["uncut"] == {"pieces": 1, "bias": found["plain"]["bias"]}
    assert (two / "output.txt").read_text().count("cannot cut the compiled model") in (1, 2)
