import time

import pytest

from orchestra.dataset._tuning import profile, telemetry, tuner
from orchestra.dataset._workers import dispatch
from orchestra.training import _loop, _stopwatch


class Clock:
    """Stands still but for what a test spends, and a microsecond for each reading."""

    now = 0.0

    def __call__(self):
        self.now += 1e-6
        return self.now

    def spend(self, seconds, value=None):
        self.now += seconds
        return value


@pytest.fixture
def clock(monkeypatch):
    fake = Clock()
    for module in (time, profile, telemetry, tuner, dispatch, _loop, _stopwatch):
        monkeypatch.setattr(module, "perf_counter", fake)
    return fake
