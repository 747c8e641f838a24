"""Every tracker shows the journal's history, with each step once."""

import math
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cli.commands import as_json
from tests.support.toys import on
from tests.trackers import readers
from tests.trackers.jobs import crash, job
from tests.trackers.readers import ALL, FILES, journaled, read, steps

pytestmark = pytest.mark.usefixtures("mlflow_store")
REBUILT = (*FILES, "wandb")  # since it is offline here


def assert_follow_journal(trackers=ALL, folder="run"):
    for tracker in trackers:
        shown = read(tracker, folder)
        assert shown["train/loss"] == journaled("loss", folder), tracker
        assert shown["eval/loss"] == journaled("eval_loss", folder), tracker
        for tag, points in shown.items():
            assert steps(points) == sorted(set(steps(points))), (tracker, tag)
            assert not tag.startswith("revised"), tracker


def test_log_every_10_save_every_100_crash_at_150(warnings_logged):
    plan = {"max_steps": 200, "logging_steps": 10, "save_steps": 100, "eval_steps": 50}
    crash(ALL, 150, **plan)
    for tracker in ALL:
        assert steps(read(tracker)["train/loss"]) == list(range(10, 151, 10)), tracker

    job(ALL, **plan).train("auto")

    assert_follow_journal()
    assert [row[0] for row in readers.csv_table()] == ["step", *map(str, range(10, 201, 10))]
    assert warnings_logged() == []


def test_a_resume_from_step_0_repeats_nothing():
    crash(ALL, 3)
    job(ALL).train("auto")
    assert_follow_journal()
    assert not Path("run/previous").exists()


def test_a_finished_run_is_rerun_then_moved_and_made_longer():
    job(ALL).train("auto")
    job(ALL).train("auto")
    assert_follow_journal()
    assert all(steps(read(tracker)["train/train_runtime"]) == [12] for tracker in ALL)

    moved = Path("run").rename("moved 100%?")
    job(ALL, moved, max_steps=16).train("auto")

    assert_follow_journal(folder=moved)
    assert all(steps(read(name, moved)["train/train_loss"]) == [16] for name in REBUILT)
    assert steps(read("mlflow", moved)["train/train_loss"]) == [12, 16]


def test_steps_repeated_with_other_values_are_replaced_or_else_revised(warnings_logged):
    job(ALL).train()
    first = journaled("loss")

    job(ALL, learning_rate=0.01, max_steps=14).train("run/checkpoint-4")

    assert_follow_journal(REBUILT)
    second = journaled("loss")
    assert read("mlflow")["train/loss"] == first + second[-1:]
    assert read("mlflow")["revised-1/train/loss"] == second[2:-1]
    assert sum("cannot take it back" in text for text in warnings_logged()) == 1


def test_a_new_run_neither_mixes_with_the_old_one_nor_loses_it():
    job(ALL).train()
    old, old_id = journaled("loss"), as_json("show", "run")["run"]

    job(ALL, learning_rate=0.01, max_steps=8).train()

    assert_follow_journal(FILES)
    assert_follow_journal(FILES, "run/previous/001")
    both = [old, journaled("loss")]
    assert [readers.read_mlflow(run=run)["train/loss"] for run in readers.mlflow_runs()] == both
    ids = [old_id, as_json("show", "run")["run"]]
    assert [readers.read_wandb(run_id=each)["train/loss"] for each in ids] == both


def test_a_tracker_that_is_added_later_gets_the_earlier_logs():
    crash("none", 10)
    job(ALL).train("auto")
    assert_follow_journal()


def test_logs_after_training_are_shown_until_a_resume():
    trainer = job(ALL, eval_steps=5)
    trainer.train()
    loss = trainer.evaluate()["eval_loss"]
    trainer.log(trainer.predict(trainer.eval_dataset).metrics)

    for tracker in ALL:
        shown = read(tracker)
        assert steps(shown["eval/loss"]) == [5, 10, 12], tracker
        assert shown["test/loss"] == [(12, pytest.approx(loss))], tracker
        assert steps(shown["train/epoch"]) == [2, 4, 5, 6, 8, 10, 12], tracker

    job(FILES, eval_steps=5).train("auto")
    assert_follow_journal(FILES)


def test_an_evaluation_without_training_is_shown_unless_the_folder_has_a_run():
    job(ALL).evaluate()
    assert all(steps(read(tracker)["eval/loss"]) == [0] for tracker in ALL)

    job(FILES, "trained").train()
    job(FILES, "trained").evaluate()
    assert_follow_journal(FILES, "trained")


def test_values_of_every_kind_under_keys_that_appear_late(warnings_logged):
    def log(state, control, **_):
        if state.global_step == 7:
            trainer.log({"twice": 1, "nan": math.nan, "inf": math.inf, "flag": True, "none": None})
            trainer.log({"twice": 2, "text": "é\r\n\udc80", "list": [1, {"a": 2}], "big": 10**400})
            trainer.log({"top@5/../x": 0.5, "global_step": -1})

    for resume in (None, "run/checkpoint-4"):
        trainer = job(ALL, callbacks=[on("on_step_end", log)])
        trainer.train(resume)

    shown = {tracker: read(tracker) for tracker in ALL}
    for tracker, series in shown.items():
        assert math.isnan(series["train/nan"][0][1]), tracker
        assert series["train/inf"][0][1] > 1e308
        assert series["train/flag"] == [(7, 1)]
        assert "train/none" not in series
        assert series["train/loss"] == journaled("loss")
        assert series["train/twice"] == [(7, 2 if tracker in FILES else 1)]
        revised = {tag: points for tag, points in series.items() if tag.startswith("revised")}
        assert revised == ({} if tracker in FILES else {"revised-1/train/twice": [(7, 2)]})
    for tracker, suffix in {"csv": "", "wandb": "", "tensorboard": "/text_summary"}.items():
        assert shown[tracker][f"train/text{suffix}"] == [(7, "é\r\n\\udc80")]
        assert shown[tracker][f"train/list{suffix}"] == [(7, '[1, {"a": 2}]')]
    assert shown["mlflow"]["train/top_5/_/x"] == [(7, 0.5)]
    assert not [text for text in warnings_logged() if "failed" in text]


KILLED = """
import os, signal
from tests.support.toys import on
from tests.trackers.jobs import job
from tests.trackers.readers import ALL

def kill(state, control, **_):
    if state.global_step == 10:
        os.kill(os.getpid(), signal.SIGKILL)

job(ALL, callbacks=[on("on_step_begin", kill)]).train()
"""


def test_sigkill():
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2])}
    # The child gets a W&B helper process of its own. That shares the pipes, so it is waited for.
    environment.pop("WANDB_SERVICE", None)
    killed = subprocess.run(
        [sys.executable, "-c", KILLED], env=environment, capture_output=True, check=False
    )
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    for tracker in (*FILES, "mlflow"):
        assert steps(read(tracker)["train/loss"]) == [2, 4, 6, 8, 10], tracker

    job(ALL).train("auto")

    assert_follow_journal()


def test_torn_files_are_mended():
    crash(ALL, 10)
    read("wandb")
    for pattern in ("metrics.csv", "runs/events.*", "wandb/offline-run-*/*.wandb"):
        [path] = Path("run").glob(pattern)
        os.truncate(path, path.stat().st_size * 2 // 3)
    for leftover in (".metrics.csv.partial", "runs/.partial"):
        Path("run", leftover).write_text("half")

    job(ALL).train("auto")

    assert_follow_journal()
    assert not list(Path("run").rglob("*.partial"))
