"""State that no list of kinds has. A resume is exact, or else a save says that it will not be."""

import functools
import itertools
from collections import Counter, defaultdict, deque
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn

import orchestra
from orchestra import ExportableState, LiveRun, TrainerCallback
from tests.drift.jobs import Net, assert_resumes_exactly, attempt, outcome, table, trainer_of
from tests.support.toys import Crash, on


class CentreLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.centres = nn.Parameter(torch.randn(3, 3))

    def forward(self, outputs, labels, **_):
        return (outputs["logits"] - self.centres[labels]).square().mean()


@pytest.mark.parametrize("as_function", [False, True])
def test_a_loss_whose_parameters_are_in_the_optimiser_only(warnings_logged, as_function):
    def build(folder):
        model, loss = Net(), CentreLoss()
        optimizer = torch.optim.AdamW([*model.parameters(), *loss.parameters()], lr=0.05)
        function = functools.partial(CentreLoss.forward, loss) if as_function else loss
        return trainer_of(folder, model, compute_loss_func=function, optimizers=(optimizer, None))

    assert_resumes_exactly(build, warnings_logged)


@dataclass(slots=True)
class Statistics:
    mean: float = 1.0


def in_place(layer, size):
    layer.kept.data += size


def appended(layer, size):
    layer.kept.append(float(size))


def counted(layer, size):
    layer.kept[round(float(size), 1)] += 1


# How a layer starts its attribute, updates it, and reads a number from it.
MEMORIES = {
    "tensor": (lambda: torch.ones(()), lambda m, s: setattr(m, "kept", m.kept + s), float),
    "tensor's data": (lambda: torch.ones(()), in_place, float),
    "bfloat16": (lambda: torch.ones((), dtype=torch.bfloat16), in_place, float),
    "float64": (lambda: np.float64(1), lambda m, s: setattr(m, "kept", m.kept + float(s)), float),
    "float to tensor": (lambda: 1.0, lambda m, s: setattr(m, "kept", m.kept + s), float),
    "none to tensor": (lambda: None, lambda m, s: setattr(m, "kept", (m.kept or 0) + s), float),
    "array": (lambda: np.ones(2), lambda m, s: np.add(m.kept, float(s), out=m.kept), np.sum),
    "list": (lambda: [1.0], appended, sum),
    "deque": (lambda: deque([1.0], maxlen=7), appended, sum),
    "set": (lambda: {1}, lambda m, s: m.kept.add(len(m.kept) + 1), sum),
    "counter": (Counter, counted, lambda kept: sum(kept.values())),
    "defaultdict": (lambda: defaultdict(int), counted, lambda kept: sum(kept.values())),
    "slots": (Statistics, lambda m, s: setattr(m.kept, "mean", m.kept.mean + 1), lambda k: k.mean),
    "NumPy generator": (lambda: np.random.default_rng(0), lambda *_: None, lambda k: k.random()),
    "torch generator": (torch.Generator, lambda *_: None, lambda k: torch.rand((), generator=k)),
}


class Remembering(nn.Module):
    def __init__(self, start, update, read):
        super().__init__()
        self.kept, self.update, self.read = start(), update, read

    def forward(self, x):
        self.update(self, x.detach().abs().mean())
        return x / (1 + float(self.read(self.kept)))


@pytest.mark.parametrize("memory", MEMORIES)
def test_a_running_normaliser_in_a_plain_attribute(warnings_logged, memory):
    def build(folder):
        return trainer_of(folder, Net(Remembering(*MEMORIES[memory])))

    assert_resumes_exactly(build, warnings_logged)


def test_state_as_of_a_step_whose_evaluation_changes_it_further(warnings_logged):
    def build(folder):
        model = Net(Remembering(*MEMORIES["tensor's data"]))
        arguments = {"eval_strategy": "steps", "eval_steps": 5}
        return trainer_of(folder, model, eval_dataset=table(8, 1), arguments=arguments)

    assert_resumes_exactly(build, warnings_logged)


def test_a_subclass_that_steps_a_second_optimiser(warnings_logged):
    class WithCritic(orchestra.Trainer):
        def __init__(self, *args, **keywords):
            super().__init__(*args, **keywords)
            self.critic = nn.Linear(3, 1)
            self.critic_optimizer = torch.optim.Adam(self.critic.parameters(), lr=0.1)

        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            outputs = model(**inputs)
            self.critic_optimizer.zero_grad()
            (self.critic(outputs["logits"].detach()) - 1).square().mean().backward()
            self.critic_optimizer.step()
            return outputs["loss"] + self.critic(outputs["logits"]).square().mean()

    assert_resumes_exactly(lambda folder: trainer_of(folder, cls=WithCritic), warnings_logged)


def test_a_loss_with_a_counter_in_its_closure(warnings_logged):
    def build(folder):
        calls = 0

        def loss(outputs, labels, **_):
            nonlocal calls
            calls += 1
            return nn.functional.cross_entropy(outputs["logits"], labels) / calls

        return trainer_of(folder, compute_loss_func=loss)

    assert_resumes_exactly(build, warnings_logged)


class Average(TrainerCallback):
    """Pulls the model towards its running mean, as Lookahead does."""

    def on_train_begin(self, args, state, control, model, **_):
        self.mean = model.last.weight.detach().clone()

    def on_step_end(self, args, state, control, model, **_):
        self.mean.lerp_(model.last.weight.detach(), 0.2)
        model.last.weight.data.lerp_(self.mean, 0.5)


class AverageWithStateDict(Average):
    def state_dict(self):
        return {"mean": self.mean}

    def load_state_dict(self, state):
        self.mean.copy_(state["mean"])


def test_a_callback_with_a_state_dict_and_no_mixin(warnings_logged):
    def build(folder):
        return trainer_of(folder, callbacks=[AverageWithStateDict()])

    assert_resumes_exactly(build, warnings_logged)


def test_an_export_under_a_name_that_is_no_attribute_is_named_at_the_first_save(warnings_logged):
    class Exporting(Average, ExportableState):
        def state(self):
            return {"args": {}, "attributes": {"sd": {"mean": getattr(self, "mean", None)}}}

    attempt(lambda folder: trainer_of(folder, callbacks=[Exporting()]), crash_at=6)

    [warning] = warnings_logged()
    assert "Exporting" in warning
    assert "sd" in warning
    assert "load_state_dict" in warning


def test_parameters_that_a_callback_appends_to_a_group(warnings_logged):
    def thaw(state, control, model, optimizer, **_):
        if state.global_step == 3:
            optimizer.param_groups[0]["params"] += model.first.requires_grad_().parameters()

    def build(folder):
        model = Net()
        model.first.requires_grad_(False)
        optimizer = torch.optim.AdamW(model.last.parameters(), lr=0.05)
        callbacks = [on("on_step_end", thaw)]
        return trainer_of(folder, model, optimizers=(optimizer, None), callbacks=callbacks)

    assert_resumes_exactly(build, warnings_logged)


def test_a_hook_that_a_begin_hook_installs_is_no_lost_state(warnings_logged):
    def install(state, control, model, **_):
        model.first.register_forward_hook(lambda module, inputs, output: output.tanh())

    def build(folder):
        return trainer_of(folder, callbacks=[on("on_train_begin", install)])

    assert_resumes_exactly(build, warnings_logged)


def cycling():
    return Remembering(lambda: (n % 7 for n in itertools.count()), lambda *_: None, next)


def test_what_has_changed_and_is_no_data_is_named_once_at_the_first_save(warnings_logged):
    attempt(lambda folder: trainer_of(folder, Net(cycling())))

    [warning] = warnings_logged()
    assert "step 5" in warning
    assert "model.middle.kept (generator)" in warning
    assert "mark_as_cache" in warning


def test_a_cache_is_neither_saved_nor_named(warnings_logged, tmp_path):
    def build(folder):
        layer = orchestra.mark_as_cache(cycling(), "kept", "latest")
        layer.register_forward_hook(lambda m, _, output: setattr(m, "latest", output.detach()))
        return trainer_of(folder, Net(layer))

    attempt(build)

    assert warnings_logged() == []
    assert not list(tmp_path.glob("run/checkpoint-*/found*"))


def test_a_trainer_that_resumes_with_the_same_objects_forgets_their_later_changes():
    def build(folder):
        return trainer_of(folder, Net(Remembering(*MEMORIES["list"])))

    trainer = attempt(build)
    expected = outcome(trainer)

    trainer.train("run/checkpoint-5")

    assert outcome(trainer) == expected


@pytest.mark.parametrize("memory", ["tensor's data", "float to tensor", "NumPy generator"])
def test_an_own_loop_finds_state_in_its_parts(warnings_logged, memory):
    def train(folder, crash_at=None):
        orchestra.set_seed(0)
        model = Net(Remembering(*MEMORIES[memory]))
        optimizer = torch.optim.Adam(model.parameters())
        parts = {"model": model, "optimizer": optimizer}
        with LiveRun(folder, parts, save_steps=3, disable_tqdm=True) as run:
            for step in run.steps(8):
                if step == crash_at:
                    raise Crash
                model(torch.randn(3, 4), torch.arange(3))["loss"].backward()
                optimizer.step()
                optimizer.zero_grad()
        return model.first.weight.tolist()

    with pytest.raises(Crash):
        train("run", crash_at=6)

    assert train("run") == train("unbroken")
    assert warnings_logged() == []


class Curriculum:
    """A collator that adds less noise from call to call."""

    def __init__(self):
        self.calls = 0

    def __call__(self, rows):
        self.calls += 1
        batch = torch.utils.data.default_collate(rows)
        return {**batch, "x": batch["x"] + 1 / self.calls}


@pytest.mark.parametrize("accumulation", [1, 2])
def test_a_collator_that_counts_its_calls(warnings_logged, accumulation):
    def build(folder):
        arguments = {"gradient_accumulation_steps": accumulation}
        return trainer_of(folder, data_collator=Curriculum(), arguments=arguments)

    assert_resumes_exactly(build, warnings_logged)
