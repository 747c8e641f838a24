import sys
from pathlib import Path

import pytest

import orchestra
from orchestra.support import plugins
from tests.cli import jobs
from tests.cli.commands import as_json, cli, error_of

EARLY = ("--callback", "EarlyStoppingCallback", "--set")
MODULE = """
import orchestra

class Stops(orchestra.TrainerCallback):
    def __init__(self, at, label=None):
        self.at = at
        print(repr(label))

    def on_step_end(self, args, state, control, **kwargs):
        control.should_training_stop = state.global_step == self.at

class Raises(orchestra.TrainerCallback):
    def on_log(self, args, state, control, logs, **kwargs):
        raise KeyError("no\\nsuch")

class Touches(orchestra.TrainerCallback):
    def on_step_end(self, args, state, control, model, **kwargs):
        model.params
"""


@pytest.fixture
def mine(monkeypatch):
    Path("mine.py").write_text(MODULE)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("mine", None)


def test_it_tells_the_step_and_the_metric_at_which_training_really_stops(finished):
    step = jobs.train("real", orchestra.EarlyStoppingCallback(2)).state.global_step
    arguments = ("replay", finished, *EARLY, "early_stopping_patience=2")
    difference = as_json(*arguments, code=1)["difference"]
    assert (difference["step"], difference["name"]) == (step, "should_training_stop")
    text = cli(*arguments, code=1).stdout
    assert f"At step {step}, EarlyStoppingCallback would have stopped training" in text
    assert f"eval_score={jobs.EVAL_SCORES[step]}" in text

    other = cli("replay", "real", *EARLY, "early_stopping_patience=9", code=1).stdout
    assert "would not have stopped training. The run did." in other


def test_no_difference_is_claimed_only_as_far_as_the_history_goes(killed):
    assert "up to step 17" in cli("replay", killed, *EARLY, "early_stopping_patience=9").stdout


@pytest.mark.parametrize(("given", "parsed"), [("a=b c", "'a=b c'"), ("[1, 2.5]", "[1, 2.5]")])
def test_a_class_in_the_current_directory_gets_literals_or_strings(finished, mine, given, parsed):
    options = ("--callback", "mine:Stops", "--set", "at=7", "--set", f"label={given}")
    assert as_json("replay", finished, *options, code=1)["step"] == 7
    assert cli("replay", finished, *options, code=1).stdout.splitlines()[0] == parsed


def test_a_plugin_is_found_by_its_name(finished, monkeypatch):
    monkeypatch.setattr(plugins, "_registered", {})
    orchestra.register_callback("idle")(type("Idle", (orchestra.TrainerCallback,), {}))
    assert as_json("replay", finished, "--callback", "idle")["difference"] is None


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("EarlyStoppingCallback --set patience=2", "early_stopping_patience=1, early_stopping_thr"),
        ("EarlyStoppingCallback --set 2", "not key=value"),
        ("EarlyStopping", "Did you mean 'EarlyStoppingCallback'?"),
        ("mine:Stop", "Did you mean 'Stops'?"),
        ("mine:Stops", "takes at, label=None"),
    ],
)
def test_usage_errors_say_what_would_work(finished, mine, options, expected):
    assert expected in cli("replay", finished, "--callback", *options.split(), code=2).stderr


@pytest.mark.parametrize(
    ("name", "expected"),
    [("mine:Raises", "KeyError"), ("mine:Touches", "uses the model"), ("absent:X", "No module")],
)
def test_a_callbacks_failure_is_one_line(finished, mine, name, expected):
    assert expected in error_of("replay", finished, "--callback", name)
