import multiprocessing

import pytest

from orchestra.dataset import config


@pytest.fixture(autouse=True)
def _own_settings(monkeypatch):
    """What a test sets in `ds.config` ends with it."""
    monkeypatch.setattr(config, "_settings", dict(config._settings))


@pytest.fixture
def start_with():
    """A function that sets how processes are started, until the test ends."""
    before = multiprocessing.get_start_method(allow_none=True)
    yield lambda method: multiprocessing.set_start_method(method, force=True)
    multiprocessing.set_start_method(before, force=True)
