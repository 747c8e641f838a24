import os
import shutil
from contextlib import chdir
from functools import cache
from pathlib import Path

import pytest

from tests.damage.runs import make_run


@pytest.fixture(scope="session")
def _original(tmp_path_factory):
    @cache
    def made(backend):
        with chdir(folder := tmp_path_factory.mktemp(backend)):
            make_run(backend)
        return folder / "run"

    return made


@pytest.fixture
def fresh_run(_original, monkeypatch):
    """A function that puts an intact copy of the run at `run`."""
    monkeypatch.setattr(os, "fsync", lambda _: None)

    def copy(backend="numpy"):
        shutil.rmtree("run", ignore_errors=True)
        return Path(shutil.copytree(_original(backend), "run"))

    return copy
