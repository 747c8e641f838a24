"""What a resume makes of a folder with odd things in it."""

import json
import os
import shutil
from pathlib import Path

import pytest

from orchestra import ResumeError, Run
from orchestra.errors import RunFolderError
from orchestra.journal import survey
from tests.cli.commands import cli
from tests.damage.forging import forge_file, setting
from tests.damage.runs import NEWEST, resumed
from tests.support.toys import as_if_killed, make_trainer, on


def test_a_live_attempts_deleted_segment_is_missed_and_its_number_never_used_again():
    def copy(*_, **__):
        shutil.copytree("run", "killed")

    make_trainer(max_steps=2).train()
    make_trainer(max_steps=4, callbacks=[on("on_train_begin", copy)]).train("auto")
    os.remove("killed/journal/000002.jsonl")
    assert "000002.jsonl" in Run("killed").verify()[0]

    make_trainer("killed", max_steps=4).train("auto")

    assert Run("killed").state().global_step == 4
    assert not Path("killed/journal/000002.jsonl").exists()


def test_state_that_a_part_of_the_job_refuses_is_a_resume_error(fresh_run):
    forge_file(fresh_run() / NEWEST / "random.json", setting("python", to=None))
    with pytest.raises(ResumeError, match=f"{NEWEST}: its state does not fit"):
        resumed()


def test_a_best_model_from_outside_the_run_is_not_loaded():
    best = {"eval_strategy": "epoch", "save_strategy": "epoch", "load_best_model_at_end": True}
    make_trainer(**best).train()
    shutil.copytree("run/checkpoint-5", "outside")
    edit = setting("fold", "state", "best_model_checkpoint", to="run/../outside")
    forge_file(Path("run/checkpoint-15/resume.json"), edit)

    with pytest.raises(ResumeError, match="not a checkpoint of the run"):
        make_trainer(**best).train("auto")


def test_a_pipe_in_place_of_the_lock_holds_up_no_reader(fresh_run):
    (lock := fresh_run() / ".lock").unlink()
    os.mkfifo(lock)
    assert "finished" in cli("show", "run").stdout


def test_no_link_makes_a_resume_write_outside_the_folder(fresh_run):
    outside = Path("outside").absolute()
    for name in (".opening", ".endings"):
        (fresh_run() / "journal" / name).symlink_to(outside)
        resumed()
    (lock := fresh_run() / ".lock").unlink()
    lock.symlink_to(outside)
    with pytest.raises(RunFolderError):
        resumed()
    assert not outside.exists()


@pytest.mark.parametrize("cut", [0, 1, 2000])
def test_a_long_journal_is_checked_at_the_checkpoints_place(cut, monkeypatch, warnings_logged):
    monkeypatch.setattr(survey, "_QUICKLY_READ_BYTES", 0)
    make_trainer(max_steps=5).train()
    segment, size = Path("run/journal/000001.jsonl"), saved_size("run/checkpoint-5")
    os.truncate(segment, size - cut)
    as_if_killed()

    make_trainer(max_steps=10).train("auto")

    assert any("in spite of damage" in each for each in warnings_logged()) == bool(cut)
    assert Run("run").state().global_step == 10


def saved_size(checkpoint):
    [[_, _, size, _]] = json.loads(Path(checkpoint, "resume.json").read_text())["journal"]["spans"]
    return size
