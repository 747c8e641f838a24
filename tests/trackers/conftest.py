"""Keeps MLflow and W&B on this computer: no telemetry, no error reports, no server of theirs."""

import os
import shutil
import socket
import sys
from pathlib import Path

import pytest

from tests.support.internals import local_client


@pytest.fixture(scope="package")
def dead_url():
    """The address of a port that we hold, and that refuses every connection."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"


@pytest.fixture(scope="package", autouse=True)
def _offline(tmp_path_factory, dead_url):
    home = str(tmp_path_factory.mktemp("wandb-home"))
    settings = {
        "DO_NOT_TRACK": "true",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_BASE_URL": dead_url,
        "WANDB_SILENT": "true",
        "WANDB_CONSOLE": "off",
        "WANDB_DISABLE_GIT": "true",
        # Its system monitor can ask a cloud's metadata service, even offline.
        "WANDB__DISABLE_STATS": "true",
        "WANDB__DISABLE_META": "true",
        "WANDB__DISABLE_MACHINE_INFO": "true",
        "WANDB__STATS_COREWEAVE_METADATA_BASE_URL": dead_url,
        **{f"WANDB_{name}_DIR": home for name in ("CONFIG", "CACHE", "DATA")},
    }
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("MLFLOW_", "WANDB_"))]:
            patch.delenv(name)
        for name, value in settings.items():
            patch.setenv(name, value)
        yield
        if wandb := sys.modules.get("wandb"):
            wandb.teardown()


@pytest.fixture(autouse=True)
def _no_connections(monkeypatch):
    """Fail a test that looks up a host, even if a tracker's guard swallows the error."""
    asked, look_up = [], socket.getaddrinfo

    def local_only(host, *args, **keywords):
        if host != "127.0.0.1":
            asked.append(host)
            raise OSError(f"A test tried to reach {host}.")
        return look_up(host, *args, **keywords)

    monkeypatch.setattr(socket, "getaddrinfo", local_only)
    yield
    if wandb := sys.modules.get("wandb"):
        wandb.finish()
    assert asked == []


@pytest.fixture(scope="package")
def _empty_store(tmp_path_factory, _offline):
    folder = tmp_path_factory.mktemp("store")
    local_client(folder)
    return folder / "mlflow.db"


@pytest.fixture
def mlflow_store(_empty_store):
    """Put an empty MLflow store in the folder `run`. Building each anew would take seconds."""
    Path("run").mkdir()
    return Path(shutil.copy(_empty_store, "run")).absolute()
