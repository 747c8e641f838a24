import multiprocessing

import pytest


@pytest.fixture
def start_with():
    """A function that sets how processes are started, until the test ends."""
    before = multiprocessing.get_start_method(allow_none=True)
    yield lambda method: multiprocessing.set_start_method(method, force=True)
    multiprocessing.set_start_method(before, force=True)
