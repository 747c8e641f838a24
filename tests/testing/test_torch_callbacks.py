"""`check_callback` gives a callback that is written for torch a torch model."""

import sys
from functools import partial

import pytest
import torch

import orchestra
from orchestra.testing import check_callback

pytestmark = pytest.mark.usefixtures("unshrunk")
check = partial(check_callback, examples=3)


def norm_of(model):
    return sum(each.norm().item() for each in model.parameters())


READINGS = {
    "model": lambda model, **_: norm_of(model),
    "optimizer": lambda optimizer, **_: optimizer.param_groups[0]["params"][0].norm().item(),
    "outputs": lambda outputs, **_: outputs["logits"].max().item(),
    "batch": lambda batch, **_: batch["x"].abs().sum().item(),
    "numpy": lambda model, **_: float(model.params["weight"].sum()),
}


class Summing(orchestra.TrainerCallback):
    """Its own code does not show which kind of model it needs."""

    def __init__(self, read):
        self.read, self.total = read, 0.0

    def on_step_end(self, args, state, control, **kwargs):
        self.total += self.read(**kwargs)


class Exporting(orchestra.ExportableState):
    def state(self):
        return {"attributes": {"total": self.total}}


class ExportedSumming(Exporting, Summing):
    pass


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.long] * (name != "model")) for name in READINGS]
)
def test_whatever_it_reads_it_passes_only_if_it_exports(name):
    read = READINGS[name]
    check(partial(ExportedSumming, read))
    with pytest.raises(AssertionError, match="'total' is not"):
        check(partial(Summing, read))


class ByAttribute(orchestra.TrainerCallback):
    total = 0

    def on_step_end(self, args, state, control, model):
        self.total += hasattr(model, "parameters")


class ByType(orchestra.TrainerCallback):
    total = 0

    def on_step_end(self, args, state, control, model):
        self.params = None  # also the name of a NumpyModel's weights
        self.total += isinstance(model, torch.nn.Module)


@pytest.mark.parametrize("careful", [ByAttribute, ByType])
def test_one_that_leaves_other_models_alone_does_not_pass_by_doing_nothing(careful):
    with pytest.raises(AssertionError, match="'total' is not"):
        check(careful)


class Freezing(orchestra.TrainerCallback):
    def on_train_begin(self, args, state, control, model):
        self.params = list(model.parameters())
        self.norms = [m for m in model.modules() if isinstance(m, torch.nn.BatchNorm1d)]
        assert self.norms

    def on_step_begin(self, args, state, control):
        self.params[0].requires_grad_(state.global_step >= 2)
        for norm in self.norms:
            norm.eval()


@pytest.mark.long
def test_one_that_holds_parts_of_the_model_passes():
    check(Freezing)


def test_its_own_mistake_is_raised_and_not_the_wrong_kind_of_model():
    with pytest.raises(ZeroDivisionError):
        check(partial(Summing, lambda model, **_: norm_of(model) / 0))
    with pytest.raises(TypeError) as raised:
        check(partial(Summing, lambda outputs, **_: outputs["logist"]))
    assert "The second model gave KeyError('logist')" in raised.value.__notes__[-1]


def test_without_torch_the_error_is_that_of_the_numpy_model(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(AttributeError, match="'NumpyModel' object has no attribute 'parameters'"):
        check(partial(Summing, READINGS["model"]))


COUNTS = []


class Decorated(orchestra.TrainerCallback):
    @torch.no_grad()
    def on_step_end(self, args, state, control, model):
        COUNTS.append(norm_of(model))


def test_a_global_is_watched_through_a_decorator():
    with pytest.raises(AssertionError, match="COUNTS"):
        check(Decorated)
