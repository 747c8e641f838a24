"""The Trainer goes round two of torch's wrappers, which nobody must be able to notice."""

import functools
import runpy
import weakref

import pytest
import torch
from torch import optim
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.overrides import TorchFunctionMode

import orchestra
from orchestra.backends._torch import shortcuts
from tests.backends.test_torch import ROWS, Wrapping


def weight_and_optimizer(kind=optim.SGD):
    weight = torch.nn.Parameter(torch.ones(3))
    weight.grad = torch.ones(3)
    return weight, kind([weight], lr=0.1)


@pytest.mark.parametrize("kind", [optim.SGD, optim.AdamW, optim.RMSprop, optim.Adagrad])
def test_the_weights_are_those_of_the_public_calls(kind):
    (ours, optimizer), (theirs, usual) = weight_and_optimizer(kind), weight_and_optimizer(kind)
    step = shortcuts.step_function(optimizer)
    for _ in range(3):
        shortcuts.backward(ours.sin().sum())
        step()
        theirs.sin().sum().backward()
        usual.step()
    assert ours.tolist() == theirs.tolist() != [1, 1, 1]


def test_both_shortcuts_are_taken_with_this_torch(monkeypatch):
    weight, optimizer = weight_and_optimizer()
    monkeypatch.setattr(torch.autograd, "_make_grads", None)
    monkeypatch.setattr(torch.autograd.profiler, "record_function", None)
    shortcuts.backward(weight.sum())
    shortcuts.step_function(optimizer)()
    assert weight.tolist() == pytest.approx([0.8] * 3)


@pytest.mark.parametrize(
    "register",
    [
        optim.SGD.register_step_pre_hook,
        optim.SGD.register_step_post_hook,
        lambda optimizer, hook: register_optimizer_step_pre_hook(hook),
        lambda optimizer, hook: register_optimizer_step_post_hook(hook),
    ],
)
def test_a_step_hook_runs_however_late_it_is_registered(register):
    optimizer, calls = weight_and_optimizer()[1], []
    step = shortcuts.step_function(optimizer)
    step()
    with register(optimizer, lambda *_: calls.append("hook")):
        step()
    step()
    assert calls == ["hook"]


@pytest.mark.parametrize("owner", [lambda optimizer: optimizer, type], ids=["instance", "class"])
def test_a_replaced_step_is_called(owner, monkeypatch):
    optimizer = weight_and_optimizer()[1]
    step = shortcuts.step_function(optimizer)
    monkeypatch.setattr(owner(optimizer), "step", lambda *_: "replaced")
    assert step() == "replaced"


@pytest.mark.parametrize("is_early", [False, True], ids=["after the import", "before it"])
@pytest.mark.parametrize("owner", [torch.Tensor, torch.autograd], ids=["method", "function"])
def test_a_replaced_backward_is_called(owner, is_early, monkeypatch):
    calls = []
    patch = functools.wraps(owner.backward)(lambda *_, **__: calls.append("patch"))
    monkeypatch.setattr(owner, "backward", patch)
    module = runpy.run_path(shortcuts.__file__) if is_early else vars(shortcuts)
    module["backward"](weight_and_optimizer()[0].sum())
    assert calls == ["patch"]


def test_the_profiler_sees_the_step():
    step = shortcuts.step_function(weight_and_optimizer()[1])
    with torch.autograd.profiler.profile() as profile:
        step()
    assert "Optimizer.step#SGD.step" in [event.name for event in profile.function_events]


def test_a_function_mode_sees_the_backward_pass():
    seen, loss = [], weight_and_optimizer()[0].sum()

    class Watching(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **(kwargs or {}))

    with Watching():
        shortcuts.backward(loss)
    assert torch.Tensor.backward in seen


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda weight: weight * 2, "only for scalar outputs"),
        (lambda weight: weight.sum().detach(), "does not require grad"),
        (lambda weight: weight.sum() * 1j, "real scalar outputs"),
    ],
)
def test_a_bad_loss_gets_torchs_own_error(spoil, message):
    with pytest.raises(RuntimeError, match=message):
        shortcuts.backward(spoil(weight_and_optimizer()[0]))


def test_outputs_that_nobody_reads_are_freed_before_the_backward_pass():
    were_alive = []

    def with_logits(loss, x):
        logits = x * 2
        reference = weakref.ref(logits)
        loss.register_hook(lambda _: were_alive.append(reference() is not None))
        return {"loss": loss, "logits": logits}

    args = orchestra.TrainingArguments("run", max_steps=2)
    orchestra.Trainer(Wrapping(with_logits), args, train_dataset=ROWS).train()
    assert were_alive == [False, False]
