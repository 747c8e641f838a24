import pytest

from orchestra.testing import _search


@pytest.fixture
def unshrunk(monkeypatch):
    """Report the first failing case. Shrinking takes most of the time, and changes no verdict."""
    monkeypatch.setattr(_search, "_MOST_TRIES_TO_SHRINK", 0)
