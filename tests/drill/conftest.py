import os
import tempfile

import pytest

from tests.drill.commands import SCRIPT


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    """The folder in which drills make their scratch folders."""
    (folder := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setenv("PYTHONPATH", str(SCRIPT.parent), prepend=os.pathsep)
    return folder
