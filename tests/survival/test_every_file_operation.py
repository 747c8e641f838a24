"""A small job is failed at each of its file operations in turn, and then run again."""

import errno
import os
import shutil
import sys
from contextlib import suppress
from itertools import count, product

import numpy as np
import pytest

import orchestra
from orchestra import LossGuardCallback, Run, events
from orchestra.checkpoint import CheckpointStore
from orchestra.disk import durable
from orchestra.errors import RunFolderError
from tests.support.toys import Crash, CrashAt, make_trainer, rows
from tests.survival.faulty_disk import WRITES, FaultyDisk, tree_of, write_tree

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="finds open files in /proc")


def build(root, callbacks=(), **arguments):
    """It saves, replaces a save, rotates, rolls back, leaves a resume point and loads the best."""
    data = rows(4)
    data[3]["labels"] = np.nan
    pipeline = orchestra.dataset.GeneratorDataset(data, ["x", "labels"], shuffle=False)
    trainer = make_trainer(
        root / "run",
        callbacks=[LossGuardCallback("rollback"), SaveAgain(), *callbacks],
        trainer={"train_dataset": pipeline},
        per_device_train_batch_size=1,
        max_steps=4,
        eval_strategy="steps",
        eval_steps=3,
        save_steps=3,
        save_total_limit=1,
        load_best_model_at_end=True,
        **arguments,
    )
    trainer.remove_callback(orchestra.PrinterCallback)
    return trainer


class SaveAgain(orchestra.TrainerCallback):
    def on_epoch_end(self, args, state, control, **kwargs):
        control.should_save |= state.global_step == 3


def outcome(trainer):
    folder = trainer.args.output_dir
    names = sorted(name for name in os.listdir(folder) if name not in (".lock", "previous"))
    return trainer.model.params["w"].tobytes(), list(Run(folder).events()), names


def outline(tree):
    """What tells trees apart, other than the times in them."""
    if isinstance(tree, bytes):
        is_lines = tree.startswith(b'{"format"')
        return (tree.count(b"\n"), tree.endswith(b"\n")) if is_lines else len(tree) // 16
    return tuple((name, outline(entry)) for name, entry in sorted(tree.items()))


class Trial:
    def __init__(self, scratch, start, **arguments):
        self._roots = (scratch / str(number) for number in count())
        self._start, self._arguments, self._checked = start, arguments, set()
        disk, trainer = self.attempt()
        assert disk.tree() == tree_of(disk.root), "something was written past the seam"
        self.operations, self.expected = disk.operations, outcome(trainer)

    def attempt(self, fault=None, at=None):
        """Train once. The trainer gains `error`, and the step that it was told is `safe`."""
        write_tree(root := next(self._roots), self._start)
        trainer = build(root, **self._arguments)
        trainer.error, trainer.safe = None, 0

        def note(event):
            trainer.safe = int(event.name.partition("-")[2])

        trainer.bus.subscribe(events.CheckpointCommitted, note)
        with FaultyDisk(root, fault, at).installed() as disk:
            try:
                trainer.train(resume_from_checkpoint="auto")
            except (Crash, RunFolderError) as error:
                trainer.error = error
        assert disk.has_failed == bool(fault)
        return disk, trainer

    def check_rerun(self, tree, safe):
        if (key := (outline(tree), safe)) in self._checked:
            return
        self._checked.add(key)
        write_tree(root := next(self._roots), tree)
        trainer, starts = build(root, **self._arguments), []
        trainer.bus.subscribe(events.AttemptStarted, starts.append)
        with FaultyDisk(root).installed():
            trainer.train(resume_from_checkpoint="auto")
        assert starts[0].step >= safe, "a committed checkpoint was lost"
        assert outcome(trainer) == self.expected
        assert Run(root / "run").verify() == []
        shutil.rmtree(root)

    def check(self, fault, at):
        disk, trainer = self.attempt(fault, at)
        trees = [tree_of(disk.root)]
        if fault in ("crash", "one EIO"):
            trees += [disk.tree(data="synced"), disk.tree(names="synced", data="synced")]
        if trainer.error is None and fault in ("ENOSPC", "EIO"):
            # A deletion behind training may be the last that the run asks of its disk.
            assert self._arguments["save_async"]
            assert ".deleting-" in at[1] or at[:2] == ("fsync", "run")
            assert outcome(trainer)[:2] == self.expected[:2]
        elif fault == "one EIO":
            assert trainer.error is None
            assert outcome(trainer) == self.expected
        elif fault in ("crash", "torn"):
            assert isinstance(trainer.error, Crash)
        else:
            assert trainer.error.errno == getattr(errno, fault)
            assert f"Cannot write {disk.root}" in str(trainer.error)
            assert os.strerror(trainer.error.errno) in str(trainer.error)
        if fault == "ENOSPC" and not self._start:
            assert not [
                p for p in disk.root.rglob(".*") if p.name.startswith((".writing", ".opening"))
            ]
        shutil.rmtree(disk.root)
        for tree in trees:
            self.check_rerun(tree, trainer.safe)

    def check_each(self, fault):
        for at in self.operations:
            if fault != "torn" or at[0] in WRITES:
                try:
                    self.check(fault, at)
                except BaseException as error:
                    error.add_note(f"With the fault {fault!r} at {at}")
                    raise


QUICK = [("torn", False)]
FAULTS = [
    pytest.param(*case, marks=[] if case in QUICK else pytest.mark.long)
    for case in product(["crash", "torn", "ENOSPC", "EIO", "one EIO"], [False, True])
]


@pytest.mark.parametrize(("fault", "save_async"), FAULTS)
def test_a_fault_at_any_file_operation_changes_nothing(fault, save_async, tmp_path):
    """After a crash the power fails too: what was not synced is dropped, with its name or not."""
    trial = Trial(tmp_path, {}, save_async=save_async)
    touched = {(name, path.rpartition("/")[2]) for name, path, _ in trial.operations}
    assert touched >= {
        ("rename", "000002.jsonl"),
        ("rename", ".replaced-checkpoint-3"),
        ("rename", ".deleting-checkpoint-4"),
        ("rename", "resume-4"),
        ("write_by", "model.safetensors"),
    }

    trial.check_each(fault)


@pytest.mark.parametrize("fault", ["crash", "ENOSPC"])
def test_a_fault_while_recovering_from_another_changes_nothing(fault, tmp_path):
    (first := tmp_path / "first").mkdir()
    with suppress(Crash):
        build(first, [CrashAt(4, "on_save")]).train()
    (first / "run/checkpoint-4/model.safetensors").write_bytes(b"damaged")
    shutil.copytree(first / "run/checkpoint-3", first / "run/.writing-checkpoint-4")
    (first / "run/checkpoint-3").rename(first / "run/.replaced-checkpoint-3")
    trial = Trial(tmp_path, tree_of(first))
    recovery = trial.operations.index(("rename", "run/journal/000003.jsonl", 1))
    trial.operations = trial.operations[: recovery + 2]
    assert ("rename", "run/previous/001", 1) in trial.operations

    trial.check_each(fault)


def test_the_power_loss_finds_a_missing_fsync(tmp_path, monkeypatch):
    sync = durable.sync
    monkeypatch.setattr(
        durable, "sync", lambda path, *rest: path.name == "random.json" or sync(path, *rest)
    )
    trial = Trial(tmp_path, {})

    with pytest.raises(orchestra.errors.DamagedCheckpointError):
        trial.check_each("crash")


def test_a_full_disk_under_a_tokenizer_is_reported_like_any_other():
    class Tokenizer:
        def save_pretrained(self, folder):
            raise Exception("No space left on device (os error 28)")

    with pytest.raises(RunFolderError, match="checkpoint-2: No space left on device"):
        make_trainer(max_steps=2, trainer={"processing_class": Tokenizer()}).train()


def test_a_disk_that_has_lost_a_file_is_not_trusted_with_a_retry(tmp_path, monkeypatch):
    fsync = os.fsync

    def lose_once(descriptor):
        if (path := os.readlink(f"/proc/self/fd/{descriptor}")).endswith("model.safetensors"):
            monkeypatch.setattr(os, "fsync", fsync)
            with open(path, "r+b") as file:
                file.write(bytes(16))
            raise OSError(errno.EIO, os.strerror(errno.EIO))

    monkeypatch.setattr(os, "fsync", lose_once)

    with pytest.raises(RunFolderError, match=r"model\.safetensors: the disk has lost"):
        make_trainer(max_steps=2).train()
    assert CheckpointStore(tmp_path / "run").saves() == []
