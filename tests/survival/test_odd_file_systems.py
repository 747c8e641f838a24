"""File systems that keep an open file, or lack locks, modes, fsync or the renaming of folders."""

import errno
import fcntl
import os
import stat
import threading
from pathlib import Path

import pytest

from orchestra import Run, events
from orchestra.disk import durable, syscalls
from orchestra.errors import RunFolderError, RunLockedError
from tests.support.toys import Crash, CrashAt, make_trainer, on, saves
from tests.survival.helpers import assert_same_run
from tests.survival.test_every_file_operation import build
from tests.workers.helpers import PATIENCE

ROTATING = {"max_steps": 8, "save_steps": 2, "save_total_limit": 1}


@pytest.fixture
def refuse(monkeypatch):
    """Make `module.name` fail with an error's *code* whenever its arguments meet a condition."""
    monkeypatch.setattr(durable, "_RETRY_PAUSES", (0, 0, 0))

    def install(module, name, code, when=lambda *_: True):
        real = getattr(module, name)

        def call(*arguments, **keywords):
            if when(*arguments):
                raise OSError(code, os.strerror(code))
            return real(*arguments, **keywords)

        monkeypatch.setattr(module, name, call)

    return install


def leftovers(folder="run"):
    """Return the hidden folders, each with the names in it."""
    hidden = (path for path in Path(folder).glob(".*") if path.is_dir())
    return {path.name: sorted(os.listdir(path)) for path in hidden}


@pytest.mark.parametrize("save_async", [False, True])
def test_a_file_that_is_kept_open_is_deleted_once_it_is_closed(save_async, refuse, warnings_logged):
    refusals, seen = [], {}

    def is_open(path):
        is_held = "checkpoint-2" in str(path) and path.name == "manifest.json" and not seen
        refusals.extend([path] * is_held)
        return is_held

    def close(state, control, **_):
        if state.global_step == 8:
            seen.update(leftovers())

    refuse(syscalls, "remove_file", errno.EBUSY, is_open)
    trainer = make_trainer(callbacks=[on("on_save", close)], save_async=save_async, **ROTATING)
    trainer.train()

    assert seen[".deleting-checkpoint-2"] == ["manifest.json"]
    assert (saves(), leftovers(), len(refusals) > 1) == (["checkpoint-8"], {}, True)
    [warning] = warnings_logged()
    assert "checkpoint-2" in warning
    assert os.strerror(errno.EBUSY) in warning
    assert Run("run").verify() == []


@pytest.mark.parametrize("save_async", [False, True])
def test_a_run_and_its_restarts_go_on_where_nothing_can_be_deleted(save_async, refuse, tmp_path):
    """The job replaces a save, rotates, rolls back and leaves a resume point."""
    expected = build(tmp_path / "expected")
    expected.train()
    is_stuck = True
    refuse(syscalls, "remove_file", errno.EBUSY, lambda path: is_stuck and path.exists())
    refuse(syscalls, "remove_folder", errno.ENOTEMPTY, lambda _: is_stuck)
    (half := tmp_path / "run/.writing-checkpoint-3").mkdir(parents=True)
    (half / "callbacks.json").write_text("of a killed attempt")
    (tmp_path / "run/previous/.gathering").mkdir(parents=True)

    with pytest.raises(Crash):
        build(tmp_path, [CrashAt(4)], save_async=save_async).train("auto")
    for _ in range(2):
        (trainer := build(tmp_path, save_async=save_async)).train("auto")

    assert_same_run(trainer, expected)
    assert (saves(), Run("run").verify()) == (saves("expected/run"), [])
    assert not Path("run/checkpoint-3/callbacks.json").exists()
    assert half.name in leftovers()
    is_stuck = False
    build(tmp_path).train("auto")
    assert (saves(), leftovers()) == (saves("expected/run"), {})


def test_a_checkpoint_that_cannot_be_moved_stays_whole_until_it_can(refuse, warnings_logged):
    def is_open(source, _):
        return source.name == "checkpoint-2" and trainer.state.global_step < 8

    listed = []
    refuse(syscalls, "rename", errno.EACCES, is_open)
    note = on("on_save", lambda *_, **__: listed.append((saves(), Run("run").verify())))
    trainer = make_trainer(callbacks=[note], **ROTATING)
    trainer.train()

    assert listed[2:] == [(["checkpoint-2", "checkpoint-6"], []), (["checkpoint-8"], [])]
    deleted = [event.name for event in Run("run").events(events.CheckpointDeleted)]
    assert deleted == ["checkpoint-4", "checkpoint-2", "checkpoint-6"]
    assert len(warnings_logged()) == 1


def test_training_goes_on_while_a_checkpoint_is_deleted_and_the_next_save_does_not(monkeypatch):
    remove, may_delete, held = syscalls.remove_file, threading.Event(), []

    def slowly(path):
        if "checkpoint-" in str(path):
            assert threading.current_thread() is not threading.main_thread()
            assert may_delete.wait(PATIENCE)
        remove(path)

    def look(state, control, **_):
        if state.global_step == 7:
            held.append((saves(), leftovers()))
            may_delete.set()

    monkeypatch.setattr(syscalls, "remove_file", slowly)
    make_trainer(callbacks=[on("on_step_end", look)], save_async=True, **ROTATING).train()

    [(visible, hidden)] = held
    assert visible == ["checkpoint-4"]
    assert "model.safetensors" in hidden[".deleting-checkpoint-2"]
    assert hidden[".writing-checkpoint-6"] == []
    assert (saves(), leftovers()) == (["checkpoint-8"], {})


@pytest.mark.parametrize("code", [errno.EINVAL, errno.EIO, errno.EPERM, errno.ENOLCK, 524])
def test_a_lock_that_fails_for_another_reason_is_not_taken_for_a_writer(
    code, refuse, warnings_logged
):
    refuse(fcntl, "flock", code)

    assert make_trainer(max_steps=1).train().global_step == 1
    assert f"cannot be locked ({os.strerror(code)})" in warnings_logged()[-1]


def test_a_lock_is_tried_again_after_a_passing_fault(refuse):
    faults = iter([True])
    refuse(fcntl, "flock", errno.EIO, lambda *_: next(faults, False))

    def start_another(*_, **__):
        with pytest.raises(RunLockedError):
            make_trainer(max_steps=1).train()

    assert make_trainer(callbacks=[on("on_save", start_another)], max_steps=1).train().global_step


def test_a_denied_lock_may_be_anothers_as_on_smb(refuse):
    refuse(fcntl, "flock", errno.EACCES)

    with pytest.raises(RunLockedError, match=r"Permission denied.*SMB"):
        make_trainer(max_steps=1).train()


@pytest.mark.parametrize(
    ("name", "code", "when"),
    [
        ("chmod", errno.EPERM, lambda *_: True),
        ("chmod", errno.EOPNOTSUPP, lambda *_: True),
        ("fsync", errno.EINVAL, lambda descriptor: stat.S_ISDIR(os.fstat(descriptor).st_mode)),
        ("fsync", errno.ENOSYS, lambda _: True),
    ],
)
def test_saves_exports_and_forks_need_neither_modes_nor_fsync(
    name, code, when, refuse, warnings_logged
):
    (expected := make_trainer("expected", report_to="csv", **ROTATING)).train()
    refuse(os, name, code, when)

    with pytest.raises(Crash):
        make_trainer(callbacks=[CrashAt(5)], report_to="csv", **ROTATING).train()
    Run("run").fork(4, "fork")
    (trainer := make_trainer("fork", report_to="csv", **ROTATING)).train("auto")
    trainer.save_model("model")

    assert_same_run(trainer, expected)
    assert os.listdir("model") == ["model.safetensors"]
    assert all("power loss" in text and code == errno.ENOSYS for text in warnings_logged())


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.EXDEV, errno.EPERM])
def test_a_folder_that_cannot_rename_is_refused_before_the_first_step(code, refuse):
    refuse(syscalls, "rename", code, lambda source, _: source.is_dir())
    trainer = make_trainer(**ROTATING)

    with pytest.raises(RunFolderError, match=f"cannot rename a folder .{os.strerror(code)}"):
        trainer.train()

    assert (trainer.state.global_step, os.listdir("run")) == (0, [".lock"])
    assert make_trainer(max_steps=2, save_strategy="no").train().global_step == 2
