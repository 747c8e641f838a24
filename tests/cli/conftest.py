import shutil
from pathlib import Path

import pytest

from tests.cli import jobs
from tests.cli.commands import live


@pytest.fixture(scope="session")
def _originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    jobs.train(folder / "finished")
    with live(folder / "killed", 17):
        pass
    shutil.copytree(folder / "killed", folder / "resumed")
    jobs.train(folder / "resumed")
    with pytest.raises(RuntimeError):
        jobs.train(folder / "crashed", jobs.At({13}, jobs.crash))
    return folder


def _copy_of(name):
    @pytest.fixture(name=name)
    def copy(_originals, _isolated):
        return shutil.copytree(_originals / name, Path("runs", name))

    return copy


finished, killed, resumed, crashed = map(_copy_of, ("finished", "killed", "resumed", "crashed"))
