import math
import subprocess
import sys
from pathlib import Path

import pytest

import orchestra.dataset as ds
from tests.cli import jobs
from tests.cli.commands import as_json, cli, error_of
from tests.support.toys import make_trainer


def test_steps_and_rows_are_those_that_the_model_got():
    batches = jobs.train("run").batches
    assert [each["row"] for each in as_json("rows", "run", "--step", 12)["rows"]] == batches[11]
    assert cli("rows", "run", "--step", 12).stdout.split()[-4:] == list(map(str, batches[11]))
    steps = [step for step, batch in enumerate(batches, 1) if 3 in batch]
    assert as_json("rows", "run", "--row", 3, "--source", 0)["steps"] == steps
    assert "0 steps" in cli("rows", "run", "--row", 999).stdout


def test_rows_of_files_have_their_names():
    for name in "ab":
        Path(f"{name}.txt").write_text("1\n" * 8)
    lines = ds.TextFileDataset(["a.txt", "b.txt"], shuffle=False)
    jobs.train("run", data=lines.map(int, output_columns=["x"]), max_steps=4)
    assert "b.txt" in cli("rows", "run", "--step", 3).stdout
    assert as_json("rows", "run", "--row", 1, "--file", "b.txt")["steps"] == [3]


def test_the_worst_steps_share_the_odd_row(resumed):
    steps = as_json("rows", resumed, "--row", jobs.ODD_ROW)["steps"]
    worst = as_json("rows", resumed, "--worst", 3)
    assert sorted(each["step"] for each in worst["steps"]) == steps
    assert (worst["shared"][0]["row"], worst["shared"][0]["steps"]) == (jobs.ODD_ROW, steps)
    assert "3 of 3" in cli("rows", resumed, "--worst", 3).stdout


def test_a_late_spike_and_the_first_nan_stand_out_more_than_the_high_start():
    def loss(step):
        return math.nan if step >= 140 else 10 / step + (step == 100)

    jobs.train("run", loss=loss, max_steps=150, save_steps=150, eval_steps=150)
    worst = as_json("rows", "run", "--worst", 2)["steps"]
    assert [each["step"] for each in worst] == [140, 100]
    assert worst[0]["loss"] == {"$float": "nan"}


def test_a_flat_loss_has_no_spikes():
    jobs.train("run", loss=lambda step: 0.0)
    assert "No step" in cli("rows", "run", "--worst", 5).stdout


@pytest.mark.parametrize(
    "options", ["", "--step 1 --row 1", "--step 0", "--step 1 --file a", "--worst 0"]
)
def test_wrong_options_are_usage_errors(finished, options):
    cli("rows", finished, *options.split(), code=2)


def test_a_step_that_was_not_reached_is_one_line(killed):
    assert "only reached step 17" in error_of("rows", killed, "--step", 18)


def test_the_example_finds_the_rows_that_it_planted():
    example = Path(__file__).parents[2] / "examples" / "find_mislabelled.py"
    *_, planted, found = subprocess.check_output([sys.executable, example], text=True).splitlines()
    assert found.split()[1:] == planted.split()[1:] != []


def test_a_search_says_when_the_journal_lacks_the_first_steps():
    make_trainer("first", save_steps=4).train()
    make_trainer("second").train("first/checkpoint-4")
    assert "starts at step 5" in cli("rows", "second", "--row", 0).stderr
    assert not cli("rows", "first", "--row", 0).stderr
