import pytest

from orchestra.dataset import config


@pytest.fixture(autouse=True)
def _own_settings(monkeypatch):
    """What a test sets in `ds.config` ends with it."""
    monkeypatch.setattr(config, "_settings", dict(config._settings))
