"""Each recipe of docs/recipes.md runs, and fails without the line that it teaches."""

import re
import signal

import pytest
import torch

import orchestra
from orchestra.support import plugins
from orchestra.testing import _search
from tests.support.pages import BLOCK, ROOT

_, *SECTIONS = re.split(r"^## ", (ROOT / "docs/recipes.md").read_text(), flags=re.MULTILINE)
RECIPES = {each.partition("\n")[0]: [code for _, code in BLOCK.findall(each)] for each in SECTIONS}
[SET_UP] = RECIPES.pop("Set-up")
SLOW = ("An Optuna sweep", "A property test of a torch callback")
MISTAKES = {
    "An exponential moving average": ("eval_weights=ema,", ""),
    "A GAN": (', "optimizers": optimizers}', "}"),
    "Mixup": ('.map(mixup, ["x", "labels"])', '.map(lambda y: np.eye(2, dtype="f")[y], "labels")'),
    "A frozen backbone's BatchNorm": ("self.backbone.eval()", ""),
    "A plugin": ('{"highest": self.highest}', "{}"),
    "A property test of a torch callback": ('{"slow": self.slow}', "{}"),
}


@pytest.fixture(autouse=True)
def _no_lasting_plugins(monkeypatch):
    monkeypatch.setattr(plugins, "_registered", {})


def run_cells(*cells):
    """As a notebook does: in one namespace, with no file."""
    names = {"__name__": "__main__"}
    for cell in cells:
        exec(cell, names)
    return names


@pytest.mark.parametrize(
    "title", [pytest.param(each, marks=[pytest.mark.long] * (each in SLOW)) for each in RECIPES]
)
def test_a_recipe_runs(title):
    assert any("assert " in cell or "check_" in cell for cell in RECIPES[title])
    run_cells(SET_UP, *RECIPES[title])


@pytest.mark.long
@pytest.mark.parametrize("title", MISTAKES)
def test_a_recipes_checks_notice_a_mistake(title, monkeypatch):
    monkeypatch.setattr(_search, "_MOST_TRIES_TO_SHRINK", 0)
    [recipe], (right, wrong) = RECIPES[title], MISTAKES[title]
    assert recipe.count(right) == 1

    with pytest.raises(AssertionError):
        run_cells(SET_UP, recipe.replace(right, wrong))


def test_a_notebooks_cell_goes_on_after_the_stop_button(monkeypatch):
    training, reading = RECIPES["A notebook"]
    unbroken = run_cells(SET_UP, training.replace("runs/notebook", "runs/unbroken"))["trainer"]
    names = run_cells(SET_UP)

    def press_stop(self, args, state, control, **kwargs):
        if state.global_step == 6:
            signal.raise_signal(signal.SIGINT)

    with monkeypatch.context() as patch:
        patch.setattr(orchestra.PrinterCallback, "on_step_begin", press_stop)
        with pytest.raises(KeyboardInterrupt):
            exec(training, names)
    assert names["trainer"].state.global_step == 7

    for cell in (training, training, reading):
        exec(cell, names)
        weights = names["trainer"].model.state_dict()
        torch.testing.assert_close(weights, unbroken.model.state_dict(), rtol=0, atol=0)
    assert names["run"].diff("runs/unbroken").same_history
    assert list(names["run"].abandoned_events("train.step_ended")) == []
