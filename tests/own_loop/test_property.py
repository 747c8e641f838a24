"""The promise: however a loop is shaped and wherever it is stopped, it ends as the unbroken one."""

import itertools
import signal
import tempfile
from collections import Counter
from contextlib import suppress
from pathlib import Path

import torch  # noqa: F401 (or the first DataLoader would load it in the middle of a run)
from hypothesis import example, given, settings
from hypothesis import strategies as st

from orchestra import Run, events
from tests.own_loop.scripts import Inner, Outer, Script, play, scripts
from tests.support.toys import Crash, saves

TIMED = {"save_every_seconds": 1e-9}
EVERY = [("every save", 0)]
breaks = st.lists(
    st.tuples(st.sampled_from(["every save", "crash", "signal"]), st.floats(0, 1)),
    min_size=1,
    max_size=3,
)


def at_event(number, how):
    def listener(_):
        if next(numbers) == number:
            if how != "signal":
                raise Crash
            signal.raise_signal(signal.SIGTERM)

    numbers = itertools.count()
    return listener


def crash_after_every_save(script, folder, **arguments):
    def listener(event):
        if isinstance(event, events.CheckpointCommitted):
            commits[event.name] += 1
            if commits[event.name] < 4:  # a step may be saved again, at the ends of loops
                raise Crash

    commits = Counter()
    while True:
        with suppress(Crash):
            return play(script, folder, listener, **arguments)


def checkpoints(folder):
    return [name for name in saves(folder) if name.startswith("checkpoint-")]


def assert_promise(script, stops):
    with tempfile.TemporaryDirectory(dir=".") as root:
        whole, broken, seen = Path(root, "whole"), Path(root, "broken"), []
        expected, _ = play(script, whole, seen.append)
        history = list(Run(whole).events())

        for how, share in stops:
            with suppress(Crash, SystemExit):
                if how == "every save":
                    found, _ = crash_after_every_save(
                        script, broken, **TIMED if share < 0.5 else {}
                    )
                else:
                    found, _ = play(script, broken, at_event(int(share * len(seen)), how))
                assert found == expected

        for is_rerun in (False, True):
            found, steps = play(script, broken)
            assert list(Run(broken).events()) == history
            assert found == expected
            assert checkpoints(broken) == checkpoints(whole)
            assert not (is_rerun and steps and saves(broken))
        assert Run(broken).verify() == []


@settings(max_examples=settings.default.max_examples // 3)
@given(scripts(), breaks)
@example(Script(evaluates="between", patience=9, poke=("on_save", 0, "should_save")), EVERY)
@example(Script(arguments=(("save_steps", 2),), poke=("on_save", 2, "should_save")), EVERY)
@example(Script((Outer("range", 2, (Inner(breaks_every=2),)), Outer(breaks_in=0), Outer())), EVERY)
@example(Script((Outer(inners=(Inner("knob", 2, breaks_every=2), Inner("knob", 2))),)), EVERY)
def test_a_stopped_script_ends_as_the_unbroken_one(caplog, script, stops):
    assert_promise(script, stops)
    assert "drew other random numbers" not in caplog.text
