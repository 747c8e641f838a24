"""`save_async`, with a disk that writes only when the test lets it."""

import concurrent.futures
import errno
import os
import random
import threading

import numpy as np
import pytest
import torch

import orchestra
import orchestra.dataset as ds
from orchestra import ExportableState, Run, TrainerCallback, events
from orchestra.checkpoint import Contents, Stager, array_files
from orchestra.errors import RunFolderError, RunLockedError
from tests.resume.jobs import build
from tests.support.patching import replace_everywhere
from tests.support.toys import Crash, CrashAt, make_trainer, on, rows, saves, scripted_metric
from tests.survival.helpers import assert_same_run, saved_weights
from tests.workers.helpers import PATIENCE


def finish_writes():
    for thread in threading.enumerate():
        if thread.name == "orchestra-save":
            thread.join(PATIENCE)


class SlowDisk(TrainerCallback):
    """Holds each background write back for *delay* steps, or until the loop waits for it."""

    def __init__(self, monkeypatch, delay, error=None):
        self.gate, self.writers, self._delay, self._due = threading.Event(), [], delay, None
        write, wait = Contents.write, concurrent.futures.wait

        def held_back(contents, folder):
            self.writers.append(threading.current_thread())
            if threading.current_thread() is not threading.main_thread():
                assert self.gate.wait(PATIENCE)
                self.gate.clear()
            write(contents, folder)
            if error:
                raise error

        def let_through(futures):
            if not all(future.done() for future in futures):
                self.gate.set()
            wait(futures)

        monkeypatch.setattr(Contents, "write", held_back)
        replace_everywhere(monkeypatch, wait, let_through)

    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == self._due:
            self.gate.set()
            finish_writes()
        if control.should_save:
            self._due = state.global_step + self._delay


@orchestra.event("tests.uploaded")
class Uploaded:
    step: int


@pytest.mark.parametrize("backend", ["numpy", "torch", "jax"])
def test_every_saved_value_is_from_the_saved_step_although_the_next_ones_update_in_place(
    backend, monkeypatch
):
    args = {"max_steps": 6, "save_steps": 3, "per_device_train_batch_size": 2}
    job = {"backend": backend, "data": "list", "rows": 9, "dropout": 0.5, "callbacks": ["averager"]}
    build({**job, "args": args}, "foreground").train()
    trainer = build({**job, "args": {**args, "save_async": True}}, "background")
    trainer.add_callback(disk := SlowDisk(monkeypatch, delay=2))

    trainer.train()

    assert len(disk.writers) == 2
    assert threading.main_thread() not in disk.writers
    for name in ["model", "optimizer", "random", "callbacks"]:
        with (
            open(f"foreground/checkpoint-3/{name}.safetensors", "rb") as expected,
            open(f"background/checkpoint-3/{name}.safetensors", "rb") as found,
        ):
            assert found.read() == expected.read()
    assert Run("background").diff("foreground").same_history


def test_on_save_fires_once_the_files_are_there_with_the_state_that_was_saved(monkeypatch):
    calls = []

    def note(state, control, **kwargs):
        calls.append((state.global_step, trainer.state.global_step, saves()))

    callbacks = [SlowDisk(monkeypatch, delay=2), on("on_save", note)]
    trainer = make_trainer(
        callbacks=callbacks, max_steps=8, save_steps=4, save_total_limit=1, save_async=True
    )
    trainer.train()

    assert calls == [(4, 6, ["checkpoint-4"]), (8, 8, ["checkpoint-8"])]


def test_the_history_and_the_best_model_do_not_depend_on_how_long_a_write_takes(
    monkeypatch, warnings_logged
):
    def meddle(state, control, bus, **kwargs):
        random.random(), np.random.rand()
        control.should_log = True
        state.total_flos += 1
        bus.publish(Uploaded(state.global_step))

    def run(folder, callbacks, **arguments):
        draw = on(
            "on_step_end",
            lambda state, control, **_: state.log_history.append({"draw": random.random()}),
        )
        trainer = make_trainer(
            folder,
            callbacks=[draw, *callbacks],
            max_steps=12,
            eval_strategy="steps",
            eval_steps=3,
            save_steps=3,
            save_total_limit=1,
            load_best_model_at_end=True,
            metric_for_best_model="score",
            **arguments,
        )
        scripted_metric(
            trainer, [0, 0, 1, 0, 0, 3, 0, 0, 2, 0, 0, 4 if "last" in folder else 0]
        ).train()
        return trainer

    for best, step in [("early", 6), ("last", 12)]:
        expected = run(best, [])
        for delay in (1, 2, 100):
            with monkeypatch.context() as patch:
                callbacks = [SlowDisk(patch, delay), on("on_save", meddle)]
                assert_same_run(run(f"{best}-{delay}", callbacks, save_async=True), expected)
            assert saves(f"{best}-{delay}") == saves(best)
        assert (
            expected.model.params["w"].tolist()
            == saved_weights(f"{best}/checkpoint-{step}")["w"].tolist()
        )

    assert sum("is discarded" in text for text in warnings_logged()) == 6


def test_the_loop_waits_for_the_on_save_of_an_exportable_callback():
    class Keeper(TrainerCallback, ExportableState):
        def __init__(self):
            self.seen = []

        def on_save(self, args, state, control, **kwargs):
            self.seen.append([trainer.state.global_step, saves()[-1]])
            control.should_training_stop = state.global_step == 6

        def state(self):
            return {"attributes": {"seen": self.seen}}

    trainer = make_trainer(callbacks=[keeper := Keeper()], save_steps=3, save_async=True)

    assert trainer.train().global_step == 6
    assert keeper.seen == [[3, "checkpoint-3"], [6, "checkpoint-6"]]


def test_a_late_on_save_may_not_set_a_knob():
    knob = ds.Knob("scale", 1.0)
    data = ds.GeneratorDataset(rows(10), ["x", "labels"]).map(
        lambda x, scale: x * scale, knobs=knob
    )
    callbacks = [on("on_save", lambda *_, **__: knob.set(2.0))]
    trainer = make_trainer(
        callbacks=callbacks, trainer={"train_dataset": data}, save_steps=3, save_async=True
    )

    with pytest.raises(RuntimeError, match="Make the callback an ExportableState"):
        trainer.train()


def test_an_on_save_that_a_kill_prevented_is_made_up_for(monkeypatch):
    saved = []
    note = on("on_save", lambda state, control, **_: saved.append(state.global_step))
    arguments = {"save_steps": 5, "save_async": True, "max_steps": 10}
    with monkeypatch.context() as patch, pytest.raises(Crash):
        make_trainer(callbacks=[SlowDisk(patch, delay=1), note, CrashAt(6)], **arguments).train()
    assert (saved, saves()) == ([], ["checkpoint-5"])

    make_trainer(callbacks=[note], **arguments).train("auto")

    assert saved == [5, 10]


@pytest.mark.parametrize(("max_steps", "failing_step"), [(15, 6), (5, 5)])
def test_a_failure_surfaces_at_the_next_step_or_at_the_end(max_steps, failing_step, monkeypatch):
    disk = SlowDisk(monkeypatch, delay=1, error=OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)))
    trainer = make_trainer(callbacks=[disk], save_steps=5, max_steps=max_steps, save_async=True)

    with pytest.raises(RunFolderError, match="checkpoint-5: No space left on device"):
        trainer.train()

    assert trainer.state.global_step == failing_step
    assert sorted(os.listdir("run")) == [".lock", "journal"]


def test_a_write_that_a_ctrl_c_leaves_behind_keeps_the_folder_locked_until_it_ends(monkeypatch):
    def interrupt(state, control, **kwargs):
        if state.global_step == 6:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        callbacks = [disk := SlowDisk(patch, delay=100), on("on_step_end", interrupt)]
        with pytest.raises(KeyboardInterrupt):
            make_trainer(callbacks=callbacks, save_steps=5, save_async=True).train()
        with pytest.raises(RunLockedError):
            make_trainer(save_steps=5).train("auto")
        disk.gate.set()
        finish_writes()

    make_trainer(save_steps=5).train("auto")
    assert list(Run("run").events(events.AttemptStarted))[-1].resumed_from == "checkpoint-5"


no_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, no_gpu])])
def test_staging_reuses_its_buffers_while_they_fit(device, tmp_path):
    def contents(length, value):
        tensor = torch.full((length, 2), value, dtype=torch.bfloat16, device=device).T
        return Contents.of_weights({"tensor": tensor, "tied": tensor, "array": np.full(3, value)})

    stager = Stager()
    first = dict(stager.staged(contents(3, 1.0)).arrays["model.safetensors"])
    second = dict(stager.staged(contents(3, 2.0)).arrays["model.safetensors"])
    assert all(second[name] is first[name] and (second[name] == 2).all() for name in first)

    longer = stager.staged(contents(4, 3.0)).arrays["model.safetensors"]
    array_files.write(tmp_path / "staged", longer)
    assert (longer["tensor"].tolist(), longer["array"] is first["array"]) == ([[3.0] * 4] * 2, True)
