"""A loop may have no data, no known length, and steps without a loss or a learning rate."""

import csv
import io
import math
from contextlib import closing
from pathlib import Path

import attrs
import pytest

from orchestra import Run, events
from orchestra.journal import JournalWriter, Opening
from tests.cli.commands import as_json, cli, json_lines
from tests.damage.forging import forge_line
from tests.report.parts import curve, reported
from tests.support.toys import make_trainer

LOSSES = [None if step % 3 == 1 else 9.0 if step == 20 else 1.0 for step in range(1, 31)]


def write_run(folder, losses=LOSSES):
    """Journal what a Trainer does, less all that such a loop may lack."""
    trainer = make_trainer("whole", max_steps=len(losses), save_strategy="no", logging_steps=10)
    trainer.train()
    with closing(JournalWriter(Path(folder), Opening(run="run", origin="origin"))) as journal:
        for event in Run("whole").events(operational=True):
            match event:
                case events.TrainBegan():
                    journal.record(attrs.evolve(event, max_steps=-1, num_train_epochs=-1))
                case events.StepEnded(step=step):
                    lacking = {"learning_rate": 0.1 if step > 25 else None, "grad_norm": None}
                    journal.record(attrs.evolve(event, loss=losses[step - 1], **lacking))
                case events.Logged():
                    journal.record(attrs.evolve(event, logs={"reward": 2.0, "loss": None}))
                case _ if not event.kind.startswith(("data.", "run.sources_")):
                    journal.record(event)
    return Run(folder)


def test_the_steps_are_read_as_they_were_written():
    run = write_run("run")
    assert [event.loss for event in run.events(events.StepEnded)] == LOSSES
    assert (run.verify(), run.state(3).global_step) == ([], 3)
    ended = json_lines("events", "run", "--steps", 4)[-1]
    assert (ended["step"], ended["data"]["loss"], ended["data"]["learning_rate"]) == (4, None, None)
    assert "loss" not in cli("events", "run", "--steps", 4).stdout


def test_a_length_that_is_not_known_is_not_shown():
    write_run("runs/one")
    shown = as_json("show", "runs/one")
    assert (shown["step"], shown["max_steps"], shown["epochs"]) == (30, None, None)
    assert "step 30, epoch" in cli("show", "runs/one").stdout
    assert cli("show", "runs").stdout.splitlines()[1].split()[:4] == ["one", "finished", "30", "-"]


def test_a_step_without_batches_has_no_rows():
    run = write_run("run")
    assert (run.rows(2), run.steps_with(0)) == ([], [])
    assert "had no rows" in cli("rows", "run", "--step", 2).stdout


def test_no_loss_is_no_spike_and_no_point_on_a_curve():
    write_run("run", [*LOSSES[:-1], math.nan])
    assert [each["step"] for each in as_json("rows", "run", "--worst", 5)["steps"]] == [30, 20]
    page = reported()
    assert [(each["step"], each["problem"]) for each in page["worst"]] == [(30, None), (20, None)]
    assert page["loss"]["x"] == [step for step in range(1, 31) if step % 3 != 1]
    assert list(curve(page, "Learning rate")) == [26, 27, 28, 29, 30]
    assert (page["step"], page["maxSteps"]) == (30, None)


def test_runs_part_where_only_one_has_a_loss():
    run = write_run("run")
    assert run.diff(write_run("same")).same_history
    found = run.diff(write_run("other", [1.0, *LOSSES[1:]]))
    assert (found.loss.step, found.loss.values, found.rows) == (1, (None, 1.0), None)
    assert "loss at step 1" in cli("diff", "run", "other", code=1).stdout
    assert run.diff("whole").rows.values == ([], Run("whole").rows(1))


def test_trackers_get_no_value_for_a_loss_that_is_none():
    write_run("run")
    header, *_ = csv.reader(io.StringIO(cli("export", "run", "--to", "csv").stdout))
    assert header == ["step", "train/reward"]


@pytest.mark.parametrize("name", ["epoch", "loss", "learning_rate", "grad_norm"])
def test_a_step_that_lacks_a_field_is_still_damage(name):
    def without(record):
        del record["data"][name]
        return record

    run = write_run("run")
    path = Path("run/journal/000001.jsonl")
    [number] = [i for i, line in enumerate(path.read_text().splitlines()) if '"step":2,' in line]
    forge_line(path, number, without)
    assert f"line {number + 1}: it lacks a part" in run.verify()[0]
