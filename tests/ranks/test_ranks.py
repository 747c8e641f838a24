"""What real ranks under torchrun have left. `scenarios.py` has what they did."""

import os
import sys
from collections import Counter
from contextlib import ExitStack
from functools import partial

import numpy as np
import pytest
from safetensors.numpy import load_file

from orchestra import Run, events
from tests.ranks.launching import PATIENCE, free_port, results, started
from tests.ranks.parts import whole_weights
from tests.ranks.scenarios import DDP_JOBS, JOBS, MODES, elastic_job
from tests.support.toys import saves

long = partial(pytest.param, marks=pytest.mark.long)


def assert_close(found, expected):
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_allclose(found[name], values, atol=1e-5, rtol=0, err_msg=name)


def rows_by_step(folder):
    run = Run(folder)
    return [run.rows(step) for step in range(1, run.state().global_step + 1)]


def logged(folder, key):
    return [entry[key] for entry in Run(folder).metrics() if key in entry]


def steps_of(folder, kind):
    return [event.step for event in Run(folder).events(kind)]


@pytest.fixture(params=["two", long("three")])
def several(request):
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize(
    "job",
    [*(f"{name} {mode}" for name in JOBS for mode in MODES), *(f"{name} ddp" for name in DDP_JOBS)],
)
def test_any_number_of_ranks_gives_the_rows_the_logs_and_the_weights_of_one(job, several, one):
    [expected] = results(one, "same_jobs")
    first, *others = (each[job] for each in results(several, "same_jobs"))

    assert rows_by_step(several / job) == rows_by_step(one / job)
    assert_close(first, expected[job])
    assert others == [first] * len(others) != []
    for key in ("loss", "grad_norm", "eval_loss", "epoch", "train_loss"):
        assert logged(several / job, key) == pytest.approx(logged(one / job, key), abs=1e-5)
    assert_close(load_file(several / job / "final/model.safetensors"), first)
    assert Run(several / job).verify() == []
    assert os.listdir(several / job / "journal").count("000002.jsonl") == 0


def test_each_rank_loads_and_transforms_only_its_share(several):
    found = results(several, "loading")

    assert Counter(index for each in found for index in each["loaded"]) == dict.fromkeys(
        range(25), 2
    )
    assert all(each["mapped"] == len(each["loaded"]) <= 50 / len(found) + 2 for each in found)


def test_an_evaluation_has_every_row_once_and_in_order(several, one):
    [expected] = results(one, "evaluation")

    for found in results(several, "evaluation"):
        for name, metrics in found.items():
            assert (metrics["eval_accuracy"], metrics["labels"]) == (1 / 5, [0, 1, 2, 0, 1])
            assert metrics["eval_loss"] == expected[name]["eval_loss"]
            assert metrics["predictions"] == expected[name]["predictions"]


def test_one_token_of_loss_4_on_one_rank_and_three_of_loss_0_on_the_other_make_loss_1(two):
    assert (logged(two / "tokens", "loss"), logged(two / "tokens", "grad_norm")) == ([1], [1])


def test_uneven_tails_count_each_row_once(two):
    nine = rows_by_step(two / "nine rows")

    assert list(map(len, nine)) == [4, 4, 1] * 3
    assert sorted(row for step in nine for row in step) == sorted([*range(9)] * 3)
    assert rows_by_step(two / "five rows") == [[0, 1, 2, 3], [4]]


def test_what_one_rank_asks_for_all_do_at_that_step(two):
    first, second = results(two, "decisions")

    assert first == second
    assert (
        first["on_step_end should_training_stop"],
        first["on_substep_end should_training_stop"],
    ) == (2, 2)
    assert saves(two / "on_log should_save") == ["checkpoint-2", "checkpoint-6"]
    assert steps_of(two / "on_step_end should_evaluate", events.Evaluated) == [2]
    assert first["on_step_end should_epoch_stop"] == 5
    assert [entry["step"] for entry in Run(two / "log").metrics() if "loss" in entry] == [2]


def test_all_ranks_go_by_rank_0s_metric_and_leave_with_its_generators_and_its_files(two):
    first, second = results(two, "judging")

    assert first == second
    assert (first[0], first[2]) == (6, ["model.safetensors"])


def test_a_knob_follows_the_lowest_rank_that_sets_it(two):
    for found in results(two, "knobs"):
        assert found == {"seen": [0.0] * 8 + [1.0] * 14, "values": [3, 1.0]}
    assert list(map(len, rows_by_step(two / "knobs"))) == [12, 12, 16, 36]
    assert [(e.name, e.value) for e in Run(two / "knobs").events(events.KnobSet)] == [
        ("shift", 1.0),
        ("size", 2),
        ("size", 3),
    ]


def test_a_step_has_one_synchronised_backward_pass_and_one_agreement(two):
    assert results(two, "collectives") == [[["all_reduce", "all_to_all_single"]] * 2] * 2


@pytest.mark.parametrize("launched", ["two", long("two_agents")])
def test_only_rank_0_prints_and_tracks(launched, request):
    first, second = results(folder := request.getfixturevalue(launched), "printing")

    assert (first["is_zero"], first["output"].count("'loss'"), first["messages"] > 0) == (
        True,
        6,
        True,
    )
    assert second == {"is_zero": False, "output": "", "messages": 0}
    assert len((folder / "printing/metrics.csv").read_text().splitlines()) == 1 + 6


@pytest.mark.parametrize("mode", MODES)
def test_crashes_and_a_signal_to_one_rank_change_nothing_on_any(mode, several):
    found = [each[mode] for each in results(several, "interruptions")]

    for each in found:
        assert each["statuses"] == [143, "crash", 143, "crash"]
        assert each["resumed"] == each["unbroken"]
    assert len({each["resumed"]["sums"] for each in found}) == len(found)
    assert Run(several / f"broken {mode}").diff(several / f"unbroken {mode}").same_history
    choices = Run(several / f"broken {mode}").events(events.SaveIntervalChosen)
    assert {each.kills for each in choices} == {1}
    starts = Run(several / f"broken {mode}").events(events.AttemptStarted)
    assert [start.resumed_from for start in starts][:4] == [
        None,
        "resume-1",
        "checkpoint-2",
        "resume-4",
    ]


@pytest.mark.long
@pytest.mark.parametrize("mode", MODES)
def test_killing_either_rank_in_a_step_or_in_a_save_changes_nothing(mode, killed, two):
    expected = [each[mode]["unbroken"] for each in results(two, "interruptions")]

    assert {f"killed {mode} step", f"killed {mode} save"} <= set(os.listdir(killed))
    assert [each[mode] for each in results(killed, "kills")] == expected
    run = Run(killed / f"killed run {mode}")
    assert run.diff(two / f"unbroken {mode}").same_history
    assert (run.verify(), bool(list(run.abandoned_events(events.StepEnded)))) == ([], True)


@pytest.mark.parametrize("launched", ["one", long("four"), long("two_agents")])
def test_another_number_of_ranks_resumes_with_the_same_rows_and_augmentation(launched, request):
    """Two ranks' runs go on with one and with four, and four ranks' with two on two nodes."""
    folder = request.getfixturevalue(launched)
    (unbroken := elastic_job("unbroken")).train()

    found = results(folder, "elastic_resume")[0]

    assert len(found) == 4
    for name, weights in found.items():
        assert_close(weights, whole_weights(unbroken))
        assert rows_by_step(folder / name) == rows_by_step("unbroken")
        [changed] = Run(folder / name).events(events.ArgumentsChanged)
        assert changed.changes["world_size"] in ([2, 1], [2, 4], [4, 2])


@pytest.mark.parametrize(
    "job", [f"{action} {mode}" for action in ("skip", "rollback") for mode in MODES]
)
def test_a_bad_row_on_one_rank_is_rejected_by_all(job, several, one):
    [rejected] = Run(several / job).events(events.StepRejected)

    assert rejected.rows == list(range(24, 36))
    assert_close(results(several, "guard")[-1][job], results(one, "guard")[0][job])


def test_a_sharded_checkpoint_is_safetensors_and_json_and_is_verified(two, tmp_path):
    checkpoint = two / "rows fsdp/checkpoint-6"
    names = set(os.listdir(checkpoint))

    assert {name.rpartition(".")[2] for name in names} == {"json", "safetensors"}
    assert {"model.shards.json", "optimizer.shards.json", "rank-00001.json"} <= names
    shards = [load_file(checkpoint / f"model-0000{rank}-of-00002.safetensors") for rank in (0, 1)]
    assert [len(each["layers.0.0.weight"]) for each in shards] == [3, 2]

    fork = Run(two / "rows fsdp").fork(6, tmp_path / "fork")
    assert fork.verify() == []
    with (tmp_path / "fork/checkpoint-6/optimizer-00001-of-00002.safetensors").open("ab") as file:
        file.write(b"!")
    assert "optimizer-00001-of-00002.safetensors has" in fork.verify()[0]


def test_a_checkpoint_commits_by_what_the_ranks_report_and_only_if_all_have_written(two):
    assert Run(two / "late").verify() == []
    assert list(Run(two / "late").events(events.BestModelLoaded))

    for errors in results(two, "slow_and_full_disks"):
        assert all("RunFolderError" in e and "checkpoint-4: No space left" in e for e in errors)
    for folder in ("full False", "full True"):
        assert sorted(os.listdir(two / folder)) == [".lock", "checkpoint-2", "journal"]


def test_what_would_go_wrong_silently_is_refused_on_every_rank(two):
    for found in results(two, "refusals"):
        assert all("have different data" in found[case] for case in ("sampler", "split", "subset"))
        assert all("come to different rows" in found[case] for case in ("skip", "filter"))
        assert "no shape yet" in found["lazy"]
        assert "Rank 1 would train on other steps than rank 0" in found["shard"]
        assert "only a torch.nn.Module" in found["numpy"]
        assert "hapi.Model works in one process" in found["hapi"]
        assert "global batch size 12, which is now 24" in found["batch"]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("file", ["model", "adapter_model"])
def test_transformers_and_peft_models_train_resume_and_are_saved_whole(mode, file, two, one):
    path = f"gpt2 {mode} {file == 'adapter_model'}/final/{file}.safetensors"

    assert_close(load_file(two / path), load_file(one / path))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_threads_of_orchestras_two_groups_end_before_python_does(two):
    """One that outlives it may abort the process. `exits.py` counts how often."""
    for of_three_groups, left in zip(results(two, "parting"), results(two, "parted"), strict=True):
        assert left <= of_three_groups / 3 != 0


def test_an_error_on_one_rank_ends_the_others_even_without_a_launcher(tmp_path):
    place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2"}

    with ExitStack() as stack:
        ranks = [
            stack.enter_context(started(tmp_path, [], ["failure"], RANK=r, **place)) for r in "01"
        ]
        assert [rank.wait(PATIENCE) for rank in ranks] == [1, 1]

    output = (tmp_path / "output.txt").read_text()
    assert "a bug on one rank" in output
    assert " by peer" in output


@pytest.mark.parametrize("mode", MODES)
def test_every_rank_hears_of_a_divergence_and_gets_back_its_own_found_state(two, mode):
    found = [each[mode] for each in results(two, "checks")]

    assert len(found) == 2
    for message, resumed, unbroken in found:
        assert "at step 3, in its batch" in message
        assert resumed == unbroken
    checks = Run(two / f"checked {mode}").events(events.ResumeChecked)
    assert [check.outcome for check in checks] == ["diverged", "matched"]
