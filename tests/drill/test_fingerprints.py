"""Where the drill looks for a callback's state, so that it need not blame a bystander."""

from types import SimpleNamespace

import orchestra
from orchestra.drill._script.fingerprints import variables_of

TALLY = {"steps": 0}


class Meter:
    count = 0


class Counting(orchestra.TrainerCallback):
    def __init__(self):
        self.meter, self.client = Meter(), SimpleNamespace(calls=0)

    def on_step_end(self, *args, **kwargs):
        self.meter.count += 1
        self.client.calls += 1
        TALLY["steps"] += 1


def test_the_users_own_objects_and_globals_are_read_but_not_those_of_libraries():
    callback = Counting()
    before = variables_of(callback)
    callback.on_step_end()
    after = variables_of(callback)
    assert {name for name in after if after[name] != before[name]} == {"meter", "TALLY (a global)"}
