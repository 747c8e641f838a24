import sys
import time

import pytest

import orchestra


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
    """Replace `perf_counter` in `time`, and in each of Orchestra's modules that has imported it."""
    # Loaded now, since a module that was imported during a test would keep that test's clock.
    assert orchestra.Trainer
    fake, real = Clock(), time.perf_counter
    ours = [module for name, module in sys.modules.items() if name.startswith("orchestra.")]
    for module in (time, *ours):
        if vars(module).get("perf_counter") is real:
            monkeypatch.setattr(module, "perf_counter", fake)
    return fake
