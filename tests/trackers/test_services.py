"""What is special to MLflow and W&B: their settings, and runs that the user has started."""

import dataclasses
import json
import os
from pathlib import Path
from types import SimpleNamespace

import pytest

import orchestra
from tests.support.internals import earlier_rows
from tests.support.toys import on
from tests.trackers import readers
from tests.trackers.jobs import SHORT, crash, job
from tests.trackers.readers import SERVICES, journaled, read

pytestmark = pytest.mark.usefixtures("mlflow_store")


@pytest.fixture
def wandb():
    """The library, made to read its variables anew."""
    import wandb

    wandb.teardown()
    yield wandb
    wandb.teardown()


def test_mlflow_gets_the_name_the_experiment_the_arguments_and_the_status(monkeypatch):
    import mlflow

    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "lines")
    crash("mlflow", 6, run_name="first")
    assert readers.mlflow_runs()[0].info.status == "RUNNING"

    job("mlflow", run_name="second", max_steps=14).train("auto")

    [run] = readers.mlflow_runs()
    assert readers.mlflow_client().get_experiment(run.info.experiment_id).name == "lines"
    assert (run.info.run_name, run.info.status) == ("second", "FINISHED")
    assert (run.data.params["max_steps"], run.data.tags["changed.max_steps"]) == ("12", "14")
    assert mlflow.active_run() is None
    assert not mlflow.is_tracking_uri_set()
    assert os.listdir() == ["run"]


def test_mlflow_uses_the_tracking_uri_and_the_users_active_run(mlflow_store, monkeypatch):
    import mlflow

    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{mlflow_store}")
    job("mlflow", "own").train()
    with mlflow.start_run(run_name="mine") as mine:
        mlflow.log_param("seed", "mine")
        job("mlflow", "users").train()
        assert mlflow.get_run(mlflow.active_run().info.run_id).info.status == "RUNNING"

    own, users = readers.mlflow_runs()
    assert (own.info.run_name, users.info.run_id) == ("own", mine.info.run_id)
    assert users.data.params["seed"] == "mine"
    for run in (own, users):
        assert readers.read_mlflow(run=run)["train/loss"] == journaled("loss", "own")
    assert list(Path().glob("*/mlflow.db")) == [Path("run/mlflow.db")]


def test_mlflows_telemetry_is_off_unless_the_user_has_chosen(monkeypatch):
    monkeypatch.delenv("MLFLOW_DISABLE_TELEMETRY")  # DO_NOT_TRACK still holds
    job("mlflow")
    assert os.environ["MLFLOW_DISABLE_TELEMETRY"] == "true"


def test_secrets_among_the_arguments_are_not_sent():
    @dataclasses.dataclass
    class Arguments(orchestra.TrainingArguments):
        store_token: str = "hunter2"

    trainer = job(SERVICES)
    trainer.args = Arguments("run", disable_tqdm=True, **SHORT)
    trainer.train()

    assert "store_token" not in readers.mlflow_runs()[0].data.params
    updates = [each for record in readers.wandb_records() for each in record.config.update]
    config = {each.key or each.nested_key[0]: json.loads(each.value_json) for each in updates}
    assert config["max_steps"] == 12
    assert "store_token" not in config


def test_wandb_honours_its_variables(wandb, monkeypatch):
    for name, value in {"PROJECT": "lines", "RUN_ID": "chosen", "DIR": "elsewhere"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    crash("wandb", 6, run_name="named")
    job("wandb", run_name="named").train("auto")

    assert (wandb.run.project, wandb.run.id, wandb.run.name) == ("lines", "chosen", "named")
    assert read("wandb", "elsewhere")["train/loss"] == journaled("loss")
    assert not Path("run/wandb").exists()


def test_the_newest_offline_folder_has_the_whole_run_and_asks_for_no_appending():
    crash("wandb", 6)
    crash("wandb", 10)
    job("wandb").train("auto")

    assert read("wandb")["train/loss"] == journaled("loss")
    runs = [each.run for each in readers.wandb_records() if each.HasField("run")]
    assert len(list(Path("run/wandb").glob("offline-run-*"))) == 3
    assert not any(getattr(run, "resume", False) for run in runs)


def test_wandb_can_be_disabled(wandb, monkeypatch, warnings_logged):
    monkeypatch.setenv("WANDB_MODE", "disabled")
    job("wandb").train()
    assert warnings_logged() == []
    assert not list(Path().rglob("*.wandb"))


def test_wandb_logs_to_the_users_run_and_leaves_it_open():
    import wandb

    mine = wandb.init(dir="mine", config={"seed": "mine"})
    crash("wandb", 6)
    job("wandb", callbacks=[on("on_log", lambda *_, **__: mine.log({"own": 1}))]).train("auto")

    assert wandb.run is mine
    assert (mine.config["seed"], mine.config["max_steps"]) == ("mine", 12)
    assert read("wandb", "mine")["train/loss"] == journaled("loss")


def test_wandb_reopens_its_run_for_a_log_after_finish():
    import wandb

    trainer = job("wandb")
    trainer.train()
    trainer.log({"long": "x" * 100_000})
    wandb.finish()
    trainer.log({"late": 1})

    shown = read("wandb")
    assert (shown["train/late"], len(shown["train/long"])) == ([(12, 1)], 1)
    assert shown["train/loss"] == journaled("loss")


def test_a_resumed_online_run_is_read_from_a_mock_of_the_server(monkeypatch):
    import wandb

    held = SimpleNamespace(scan_history=lambda: [{"train/loss": "Infinity", "train/text": "a"}])
    monkeypatch.setattr(wandb, "Api", lambda: SimpleNamespace(run={"e/p/id": held}.get))
    run = SimpleNamespace(disabled=False, offline=False, resumed=True, path="e/p/id")

    assert list(earlier_rows(run)) == [{"train/loss": float("inf"), "train/text": "a"}]
