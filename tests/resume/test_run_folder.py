"""What a run folder holds, and what happens when it is locked, moved, damaged or full."""

import json
import os
import resource
import shutil
import signal
import zipfile
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import orchestra
import orchestra.dataset as ds
from orchestra import ResumeError, Run
from orchestra.errors import (
    DamagedCheckpointError,
    JournalError,
    NewerFormatError,
    RunFolderError,
    RunLockedError,
)
from orchestra.events import AttemptStarted, StepBegan, StepEnded
from tests.support.toys import Crash, CrashAt, make_trainer, on, rows, saves, scripted_metric

SHORT = {"max_steps": 9, "save_steps": 3, "logging_steps": 2}


def crash_at(step, resume=None, **arguments):
    with pytest.raises(Crash):
        make_trainer(callbacks=[CrashAt(step)], **{**SHORT, **arguments}).train(resume)


def final_weights(folder="run", resume="auto", **arguments):
    trainer = make_trainer(folder, **{**SHORT, **arguments})
    trainer.train(resume)
    return trainer.model.params["w"].tolist()


def files(folder="run"):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def flip_a_byte(path):
    data = bytearray(Path(path).read_bytes())
    data[len(data) // 2] ^= 1
    Path(path).write_bytes(data)


@pytest.fixture
def unbroken():
    return final_weights("unbroken")


def best_at_step_3(folder="run", **arguments):
    settings = {
        **SHORT,
        "eval_strategy": "steps",
        "eval_steps": 3,
        "metric_for_best_model": "score",
    }
    trainer = make_trainer(folder, **{**settings, "load_best_model_at_end": True, **arguments})
    return scripted_metric(trainer, range(9, 0, -1))


class TestContents:
    def test_a_checkpoint_is_json_and_safetensors_and_its_manifest_lists_every_file(self):
        weights = final_weights()

        folder = Path("run/checkpoint-9")
        manifest = json.loads((folder / "manifest.json").read_text())
        assert {path.name for path in folder.iterdir()} == {*manifest["files"], "manifest.json"}
        for path in folder.iterdir():
            assert not zipfile.is_zipfile(path)
            assert json.loads(path.read_text()) if path.suffix == ".json" else load_file(path)
            assert path.stat().st_mode == (folder / "manifest.json").stat().st_mode
        assert load_file(folder / "model.safetensors")["w"].tolist() == weights

    def test_no_file_holds_the_folder_s_path_so_it_can_move(self, tmp_path):
        best_at_step_3(tmp_path / "the-old-place").train()
        assert not any(b"the-old-place" in data for data in files("the-old-place").values())
        os.rename("the-old-place", "moved")

        trainer = best_at_step_3("moved")
        trainer.train("moved/checkpoint-6")

        assert trainer.state.best_model_checkpoint == "moved/checkpoint-3"
        assert Run("moved").state() == trainer.state

    def test_a_run_that_ends_between_saves_leaves_a_resume_save_and_a_rerun_takes_no_step(self):
        def stop(state, control, **_):
            control.should_training_stop = state.global_step == 4

        first = make_trainer(callbacks=[on("on_step_end", stop)], **SHORT)
        first.train()
        history, steps = list(Run("run").events()), []
        rerun = make_trainer(**SHORT)
        rerun.bus.subscribe(StepBegan, steps.append)

        rerun.train("auto")

        assert (saves(), steps) == (["checkpoint-3", "resume-4"], [])
        assert list(Run("run").events()) == history
        assert rerun.model.params["w"].tolist() == first.model.params["w"].tolist()

    def test_only_the_newest_resume_save_is_kept_and_the_limit_does_not_count_it(self):
        for max_steps in (2, 4):
            best = {"save_strategy": "best", "eval_steps": 1, "save_total_limit": 1}
            best_at_step_3(max_steps=max_steps, **best).train("auto")

        assert saves() == ["checkpoint-1", "resume-4"]

    def test_evaluating_outside_train_writes_nothing(self):
        trainer = make_trainer(**SHORT)
        trainer.evaluate()
        assert not Path("run").exists()
        trainer.train()
        before = files()

        trainer.evaluate()
        trainer.predict(rows(2))

        assert files() == before


class TestLock:
    def test_a_second_writer_is_refused_at_once_and_changes_nothing(self):
        refusals = []

        def intrude(state, control, **_):
            before = files()
            with pytest.raises(RunLockedError, match="another train") as refusal:
                make_trainer(**SHORT).train()
            refusals.append((refusal, files() == before))

        make_trainer(callbacks=[on("on_save", intrude)], **SHORT).train()

        assert [unchanged for _, unchanged in refusals] == [True] * 3

    @pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
    def test_a_forked_worker_does_not_keep_the_lock(self):
        (release_read, release), (started, started_write) = os.pipe(), os.pipe()
        workers = []

        def fork(state, control, **_):
            if (pid := os.fork()) == 0:
                os.write(started_write, b"x")
                os.read(release_read, 1)
                os._exit(0)
            workers.append(pid)
            os.read(started, 1)

        make_trainer(callbacks=[on("on_train_begin", fork)], **SHORT).train()
        try:
            assert make_trainer(**SHORT).train("auto").global_step == 9
        finally:
            os.write(release, b"x")
            os.waitpid(workers[0], 0)


class TestDamage:
    def test_a_flipped_byte_or_a_cut_in_any_file_falls_back_to_the_checkpoint_before(
        self, unbroken, warnings_logged
    ):
        crash_at(8)
        os.rename("run", "crashed")
        names = os.listdir("crashed/checkpoint-6")
        assert len(names) > 5

        for name in names:
            for damage in (flip_a_byte, lambda path: os.truncate(path, 5), os.remove):
                shutil.copytree("crashed", "run")
                damage(f"run/checkpoint-6/{name}")

                assert final_weights() == unbroken
                assert name in warnings_logged()[-2]
                assert "Falling back to checkpoint-3" in warnings_logged()[-2]
                assert saves("run/previous/001") == ["checkpoint-6"]
                assert list(Run("run").events()) == list(Run("unbroken").events())
                shutil.rmtree("run")

    @pytest.mark.parametrize("resume", ["auto", True, "run/checkpoint-6"])
    def test_damage_to_every_checkpoint_is_an_error_and_never_a_fresh_start(self, resume):
        crash_at(8)
        for name in saves():
            flip_a_byte(f"run/{name}/model.safetensors")
        before = files()

        with pytest.raises(DamagedCheckpointError, match=r"checkpoint-6.*model\.safetensors"):
            final_weights(resume=resume)

        assert files() == before

    def test_a_newer_format_is_refused_by_name_and_not_taken_for_damage(self):
        crash_at(8)
        manifest = Path("run/checkpoint-6/manifest.json")
        manifest.write_text(manifest.read_text().replace('"format": 1', '"format": 99'))

        with pytest.raises(NewerFormatError, match="format 99"):
            final_weights()

    def test_a_damaged_journal_is_reported_but_does_not_stop_a_resume(
        self, unbroken, warnings_logged
    ):
        crash_at(8)
        segment = Path("run/journal/000001.jsonl")
        segment.write_bytes(segment.read_bytes().replace(b'"step":1,', b'"step":7,', 1))

        assert final_weights() == unbroken

        assert "000001.jsonl, line 8" in warnings_logged()[-1]
        assert Run("run").state(8).global_step == 8
        assert len(Run("run").metrics()) == len(Run("unbroken").metrics())
        with pytest.raises(JournalError, match=r"000001\.jsonl, line 8"):
            list(Run("run").events())

    def test_a_full_disk_names_the_path_and_leaves_no_partial_file(self, unbroken):
        def large(trainer):
            trainer.model.params["unused"] = np.zeros(1 << 17)
            return trainer

        def fill_disk(state, control, **_):
            resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 19, limits[1]))

        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        try:
            with pytest.raises(RunFolderError, match=r"checkpoint-6.*File too large"):
                large(make_trainer(callbacks=[on("on_save", fill_disk)], **SHORT)).train()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
            signal.signal(signal.SIGXFSZ, handler)
        assert sorted(os.listdir("run")) == [".lock", "checkpoint-3", "journal"]

        resumed = large(make_trainer(**SHORT))
        resumed.train("auto")

        assert resumed.model.params["w"].tolist() == unbroken


class TestWhereARunStarts:
    def test_without_a_checkpoint_the_same_run_goes_on_from_step_0(self, unbroken, warnings_logged):
        crash_at(2)

        assert final_weights() == unbroken

        assert [event.step for event in Run("run").events(AttemptStarted)] == [0, 0]
        assert list(Run("run").events()) == list(Run("unbroken").events())
        assert (warnings_logged(), Path("run/previous").exists()) == ([], False)

    def test_other_initial_weights_are_warned_about(self, warnings_logged):
        crash_at(2)
        trainer = make_trainer(**SHORT)
        trainer.model.params["w"] += 1

        trainer.train("auto")

        assert "initial weights differ" in warnings_logged()[0]

    def test_checkpoints_that_were_deleted_by_hand_start_a_new_run(self, unbroken, warnings_logged):
        crash_at(5)
        shutil.rmtree("run/checkpoint-3")

        assert final_weights() == unbroken

        assert "deleted" in warnings_logged()[0]
        assert Run("run/previous/001").state().global_step == 5

    def test_a_rewind_sets_the_later_checkpoints_aside(self, unbroken):
        final_weights()

        crash_at(5, "run/checkpoint-3")

        assert (saves(), saves("run/previous/001")) == (
            ["checkpoint-3"],
            ["checkpoint-6", "checkpoint-9"],
        )
        assert final_weights() == unbroken

    def test_a_checkpoint_of_an_abandoned_branch_does_not_mix_with_the_current_one(self, unbroken):
        final_weights()
        assert final_weights(resume="run/checkpoint-3", learning_rate=0.5) != unbroken

        assert final_weights(resume="run/previous/001/checkpoint-6") == unbroken

        assert saves() == ["checkpoint-9"]
        assert Run("run").state(8).log_history[0] == Run("unbroken").metrics()[0]

    @pytest.mark.parametrize("output_dir", ["run", "elsewhere"])
    def test_a_copied_checkpoint_resumes(self, output_dir, unbroken):
        crash_at(8)
        shutil.copytree("run/checkpoint-3", "copy")

        assert final_weights(output_dir, "copy") == unbroken

        first_step = next(Run(output_dir).events(StepEnded)).step
        assert first_step == (1 if output_dir == "run" else 4)
        assert Run(output_dir).metrics()[:-1] == Run("unbroken").metrics()[:-1]

    def test_a_checkpoint_without_its_journal_opens_a_new_one_however_often(self, unbroken):
        crash_at(5)
        shutil.rmtree("run/journal")
        crash_at(5, "auto")

        assert final_weights() == unbroken

        assert [event.step for event in Run("run").events(StepEnded)] == [*range(4, 10)]
        assert Run("run").metrics()[:-1] == Run("unbroken").metrics()[:-1]
        with pytest.raises(ValueError, match="only from step 3"):
            Run("run").state(2)

    def test_another_run_s_checkpoint_in_the_folder_is_not_resumed(self, unbroken):
        final_weights("other", seed=1)
        crash_at(5)
        shutil.copytree("other/checkpoint-9", "run/checkpoint-9")

        assert final_weights() == unbroken
        assert saves("run/previous/001") == ["checkpoint-9"]

    def test_a_move_to_previous_that_a_kill_interrupted_is_undone(self, unbroken):
        crash_at(8)
        os.makedirs("run/previous/.gathering")
        os.rename("run/journal", "run/previous/.gathering/journal")

        assert final_weights() == unbroken
        assert list(Run("run").events()) == list(Run("unbroken").events())

    def test_a_new_run_that_fails_before_its_first_step_puts_the_old_one_back(self):
        final_weights()
        before = files()
        broken = orchestra.NumpyModel({"w": np.zeros(2)}, lambda params, batch, rng: None)

        with pytest.raises(ValueError, match="no loss"):
            make_trainer(trainer={"model": broken}).train()

        assert before.items() <= files().items()

    def test_the_best_model_comes_along_to_another_folder(self):
        first = best_at_step_3()
        first.train()
        second = best_at_step_3("elsewhere")

        second.train("run/checkpoint-6")

        assert second.state.best_model_checkpoint == "elsewhere/checkpoint-3"
        assert second.model.params["w"].tolist() == first.model.params["w"].tolist()

    def test_a_missing_best_model_is_an_error_before_the_first_step(self):
        best_at_step_3().train()
        shutil.rmtree("run/checkpoint-3")
        before = files()

        with pytest.raises(ResumeError, match="will need the best model, checkpoint-3"):
            best_at_step_3().train("run/checkpoint-6")

        assert files() == before


class TestChanges:
    @pytest.mark.parametrize(
        ("change", "both_values"),
        [
            ({"seed": 7}, "seed 42, which is now 7"),
            ({"per_device_train_batch_size": 5}, "global batch size 2, which is now 5"),
            ({"gradient_accumulation_steps": 2}, "global batch size 2, which is now 4"),
            ({"dataloader_drop_last": True}, "False, which is now True"),
            ({"trainer": {"train_dataset": rows(11)}}, "rows=10.*rows=11"),
            (
                {"trainer": {"train_dataset": ds.GeneratorDataset(rows(10)).shuffle(4)}},
                r"\[indexed\].*\[indexed > shuffle\]",
            ),
        ],
    )
    def test_other_data_is_refused_with_both_values_until_the_remedy_is_taken(
        self, change, both_values
    ):
        crash_at(5)
        before = files()

        with pytest.raises(ResumeError, match=f"{both_values}.*ignore_data_skip"):
            final_weights(**change)

        assert files() == before
        assert make_trainer(**SHORT, **change, ignore_data_skip=True).train("auto").global_step > 3

    def test_another_model_is_refused_by_parameter(self):
        crash_at(5)
        trainer = make_trainer(**SHORT)
        trainer.model.params["w"] = np.zeros(3)

        with pytest.raises(ResumeError, match=r"w was saved with shape \(2,\).*\(3,\)"):
            trainer.train("auto")

    def test_other_arguments_take_effect_and_are_logged_and_journaled(self, caplog):
        crash_at(5, lr_scheduler_type="constant")
        changed = {"learning_rate": 0.5, "weight_decay": 0.25, "lr_scheduler_type": "constant"}
        trainer = make_trainer(**SHORT, **changed)

        trainer.train("auto")

        rates = [event.learning_rate for event in Run("run").events(StepEnded)]
        assert rates == [0.1] * 3 + [0.5] * 6
        assert [group["weight_decay"] for group in trainer.optimizer.param_groups] == [0.25, 0]
        [event] = Run("run").events("train.arguments_changed")
        assert event.changes == {"learning_rate": [0.1, 0.5], "weight_decay": [0.0, 0.25]}
        assert "learning_rate from 0.1 to 0.5" in caplog.text

    def test_an_interval_that_stays_is_not_announced_as_changed(self, caplog):
        crash_at(5)

        final_weights(save_steps=4, learning_rate=0.5)

        assert "save_steps stays 3" in caplog.text
        assert "changes learning_rate from 0.1 to 0.5." in caplog.text
        assert "save_steps from" not in caplog.text
