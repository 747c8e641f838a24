"""A tracker changes no result, and its failure ends no training."""

import random
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import orchestra
from orchestra import Run
from orchestra.events import StepEnded
from orchestra.integrations import CSVTracker
from tests.support.toys import on
from tests.trackers.jobs import job
from tests.trackers.readers import ALL, FILES, journaled, read


class Drawing(CSVTracker):
    def _add(self, rows):
        random.random(), np.random.random()


def noisy_job(report_to, folder, **arguments):
    def loss_and_grad(params, batch, rng):
        noise = random.random() + np.random.random()
        return params["w"].sum() + batch["labels"].sum(), {"w": np.full(2, noise)}

    model = orchestra.NumpyModel({"w": np.zeros(2)}, loss_and_grad)
    return job(report_to, folder, trainer={"model": model}, **arguments)


@pytest.mark.usefixtures("mlflow_store")
def test_trackers_beside_forked_workers_change_neither_weights_nor_history():
    plain = noisy_job("none", "plain", dataloader_num_workers=2)
    tracked = noisy_job(ALL, "run", dataloader_num_workers=2)
    plain.train(), tracked.train()

    assert plain.model.params["w"].tobytes() == tracked.model.params["w"].tobytes()
    assert list(Run("plain").events()) == list(Run("run").events())
    assert all(read(tracker)["train/loss"] == journaled("loss") for tracker in ALL)
    assert tracked.bus._listeners[StepEnded] == plain.bus._listeners[StepEnded]
    hooks = [each.callback_handler._current_hooks() for each in (plain, tracked)]
    more = {name for name in hooks[0] if len(hooks[0][name]) != len(hooks[1][name])}
    assert more == {"on_train_begin", "on_log", "on_train_end"}


def test_a_librarys_draws_are_undone():
    noisy_job("none", "plain").train()
    noisy_job("none", "run", callbacks=[Drawing()]).train()
    assert list(Run("plain").events()) == list(Run("run").events())


@pytest.mark.parametrize("named_in", ["report_to", "callbacks"])
def test_paths_that_cannot_be_written_give_one_warning_each(named_in, warnings_logged):
    blocked = [Path("run", name) for name in ("metrics.csv", "mlflow.db")]
    for path in blocked:
        path.mkdir(parents=True)
    Path("run/runs").touch()
    names = [*FILES, "mlflow"]
    trainer = job(names) if named_in == "report_to" else job("none", callbacks=names)

    assert trainer.train().global_step == 12
    trainer.evaluate()
    assert ["training goes on" in text for text in warnings_logged()] == [True] * 3

    blocked[0].rmdir(), Path("run/runs").unlink()
    trainer.train("auto")
    assert all(read(tracker)["train/loss"] == journaled("loss") for tracker in FILES)


def test_a_dead_mlflow_server_gives_one_warning(dead_url, monkeypatch, warnings_logged):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", dead_url)
    assert job("mlflow").train().global_step == 12
    [warning] = warnings_logged()
    assert "MLflowTracker failed" in warning
    assert not Path("run/mlflow.db").exists()


def test_a_failure_halfway_is_filled_in_by_the_next_attempt(monkeypatch, warnings_logged):
    import wandb

    def break_wandb(state, control, **_):
        if state.global_step == 5:
            monkeypatch.setattr(wandb.run, "log", lambda row: 1 / 0)

    job("none", callbacks=["wandb", on("on_step_end", break_wandb)]).train()
    [warning] = warnings_logged()
    assert "ZeroDivisionError" in warning

    job("wandb").train("auto")
    assert read("wandb")["train/loss"] == journaled("loss")


def test_a_folder_that_was_deleted_gets_a_new_mlflow_store(mlflow_store, warnings_logged):
    job("mlflow").train()
    shutil.rmtree("run")
    Path("run").mkdir()
    Path("run/.mlflow.db.partial-0").write_text("what a kill left")

    job("mlflow").train()

    assert read("mlflow")["train/loss"] == journaled("loss")
    assert not list(Path("run").glob(".mlflow*"))
    assert warnings_logged() == []


@pytest.mark.parametrize(
    ("tracker", "module"),
    [("tensorboard",) * 2, ("wandb",) * 2, ("mlflow",) * 2, ("mlflow", "sqlalchemy")],
)
def test_a_missing_library_is_an_error_when_the_trainer_is_built(tracker, module, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=rf'needs {module}.*pip install "\.\[{tracker}\]"'):
        job(tracker)
