"""Evaluating and keeping other weights than the trained ones: an average, or an optimiser's."""

import copy

import numpy as np
import pytest
import schedulefree
import torch
import transformers
from safetensors.torch import load_file
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import orchestra
from orchestra import hapi
from tests.drift.jobs import Net, assert_resumes_exactly, attempt, outcome, table, trainer_of
from tests.pretrained.parts import bert, same_weights, sentences, trainer_for, with_lora
from tests.support.toys import linear_model, make_trainer, on

BEST = {"eval_strategy": "steps", "eval_steps": 3, "save_steps": 3, "load_best_model_at_end": True}


def loss_of(weights):
    model = Net().eval()
    model.load_state_dict(weights)
    return model(**torch.utils.data.default_collate(table(seed=1))).pop("loss").item()


def averaging(folder, form="module", **arguments):
    model = Net()
    ema = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.7))
    forms = {
        "module": {"eval_weights": ema},
        "module among the parts": {"eval_weights": ema, "parts": {"ema": ema}},
        "dict": {"eval_weights": ema.module.state_dict(), "parts": {"ema": ema}},
        "function": {"eval_weights": lambda: ema.module, "parts": {"ema": ema}},
        "unused": {"parts": {"ema": ema}},
    }
    update = on("on_optimizer_step", lambda *_, **__: ema.update_parameters(model))
    parts = {"callbacks": [update], "eval_dataset": table(seed=1), **forms[form]}
    return trainer_of(folder, model, arguments=arguments, **parts)


def schedule_free(folder, wrapped=False, callbacks=(), **arguments):
    model = Net()
    if wrapped:
        optimizer = schedulefree.ScheduleFreeWrapper(torch.optim.SGD(model.parameters(), 1.0))
        schedule = torch.optim.lr_scheduler.ConstantLR(optimizer.base, 1.0)
    else:
        optimizer, schedule = schedulefree.AdamWScheduleFree(model.parameters(), 0.05), None
    return trainer_of(
        folder,
        model,
        arguments={"lr_scheduler_type": "constant", "max_grad_norm": 0, **arguments},
        optimizers=(optimizer, schedule),
        eval_dataset=table(seed=1),
        callbacks=list(callbacks),
    )


BUILDS = {
    **{
        form: lambda folder, form=form, **arguments: averaging(folder, form, **arguments)
        for form in ("module", "module among the parts", "dict", "function")
    },
    "schedule-free": schedule_free,
    "schedule-free wrapper": lambda folder, **arguments: schedule_free(folder, True, **arguments),
}


@pytest.mark.parametrize("name", BUILDS)
def test_the_best_score_is_that_of_the_loaded_model_its_checkpoint_and_its_export(name):
    trainer = attempt(lambda folder: BUILDS[name](folder, **BEST))
    trainer.save_model("export")
    best = pytest.approx(trainer.state.best_metric, rel=1e-6)
    assert trainer.state.best_global_step < 12
    assert loss_of(trainer.model.state_dict()) == best
    assert loss_of(load_file(f"{trainer.state.best_model_checkpoint}/model.safetensors")) == best
    assert loss_of(load_file("export/model.safetensors")) == best
    assert trainer.evaluate()["eval_loss"] == best


@pytest.mark.parametrize("save_async", [False, True])
@pytest.mark.parametrize("name", BUILDS)
def test_a_resume_goes_on_with_the_trained_weights(name, save_async, warnings_logged):
    arguments = {"eval_strategy": "steps", "eval_steps": 2, "save_async": save_async}
    assert_resumes_exactly(lambda folder: BUILDS[name](folder, **arguments), warnings_logged)


def test_the_average_is_evaluated_and_training_does_not_notice():
    plain = attempt(lambda folder: averaging(folder, "unused"), "plain")
    trainer = attempt(lambda folder: averaging(folder, eval_strategy="steps", eval_steps=1))
    assert same_weights(trainer.model, plain.model)
    with trainer.using_eval_weights():
        average = copy.deepcopy(trainer.model.state_dict())
    assert same_weights(trainer.model, plain.model)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(loss_of(average))
    assert loss_of(average) != pytest.approx(loss_of(plain.model.state_dict()))


def by_hand(batches):
    orchestra.set_seed(0)
    model = Net()
    optimizer = schedulefree.AdamWScheduleFree(model.parameters(), 0.05)
    optimizer.train()
    orchestra.set_seed(42)
    for batch in batches:
        model(**batch)["loss"].backward()
        optimizer.step()
        optimizer.zero_grad()
    optimizer.eval()
    return model


@pytest.mark.parametrize("interval", [1, 100])
def test_a_schedule_free_run_ends_as_a_plain_loop_however_often_it_evaluates_and_saves(interval):
    batches = []
    spy = on("on_step_begin", lambda *_, batch, **__: batches.append(batch))
    often = {"eval_strategy": "steps", "eval_steps": interval, "save_steps": interval}
    trainer = attempt(lambda folder: schedule_free(folder, callbacks=[spy], **often))
    expected = by_hand(batches)
    assert same_weights(trainer.model, expected)
    checkpoint = load_file("run/checkpoint-12/model.safetensors")
    assert all(value.equal(checkpoint[name]) for name, value in expected.state_dict().items())


def test_a_callback_that_switches_the_modes_itself_goes_on_working():
    switch = on("on_step_end", lambda *_, optimizer, **__: optimizer.eval())
    often = {"eval_strategy": "steps", "eval_steps": 2}
    switched = attempt(lambda folder: schedule_free(folder, callbacks=[switch], **often), "a")
    left = attempt(lambda folder: schedule_free(folder, **often), "b")
    torch.testing.assert_close(switched.model.state_dict(), left.model.state_dict())


def test_a_callback_that_switches_back_after_an_evaluation_is_not_warned(warnings_logged):
    switches = [
        on("on_step_end", lambda *_, optimizer, **__: optimizer.eval()),
        on("on_evaluate", lambda *_, optimizer, **__: optimizer.train()),
    ]
    attempt(lambda folder: schedule_free(folder, False, switches, **BEST))
    assert warnings_logged() == []


class Counting(torch.nn.Module):
    passes = 0

    def forward(self, x):
        self.passes += self.training
        return x / (1 + self.passes)

    def get_extra_state(self):
        return self.passes

    def set_extra_state(self, state):
        self.passes = state


def with_a_parameter_of_the_loss(scale):
    def loss(outputs, labels, num_items_in_batch):
        return torch.nn.functional.cross_entropy(outputs["logits"], labels) + scale.square().sum()

    model = Net()
    optimizer = schedulefree.AdamWScheduleFree([*model.parameters(), scale], 0.5)
    return {"model": model, "optimizers": (optimizer, None), "compute_loss_func": loss}


UNNOTICED = {
    "extra state": lambda _: {"model": Net(Counting()), "eval_weights": Net(Counting())},
    "a function that draws": lambda _: {"eval_weights": Net},
    "a parameter of the loss": with_a_parameter_of_the_loss,
}


@pytest.mark.parametrize("name", UNNOTICED)
def test_training_does_not_notice_a_save(name):
    def trained(folder, **arguments):
        orchestra.set_seed(0)
        scale = torch.nn.Parameter(torch.randn(200))
        trainer = trainer_of(folder, arguments=arguments, **UNNOTICED[name](scale))
        trainer.train()
        return outcome(trainer), scale.tolist()

    assert trained("often", save_steps=2) == trained("never", save_strategy="no")


def test_a_nan_in_a_buffer_is_not_taken_for_a_switch_of_modes():
    trainer = schedule_free("run")
    trainer.model.register_buffer("unset", torch.tensor(float("nan")))
    trainer.train()
    assert trainer.evaluate()["eval_loss"] == trainer.evaluate()["eval_loss"]


def test_an_optimiser_is_not_switched_before_its_first_step():
    class Averaging(schedulefree.AdamWScheduleFree):
        def eval(self):
            assert self.state
            super().eval()

    model, first = Net(), {"eval_on_start": True}
    parts = {"optimizers": (Averaging(model.parameters()), None), "eval_dataset": table(seed=1)}
    expected = loss_of(model.state_dict())
    trainer = trainer_of("run", model, arguments=first, **parts)
    trainer.train()
    assert trainer.state.log_history[0]["eval_loss"] == pytest.approx(expected)


def test_a_resume_tells_if_a_function_reads_an_average_that_was_not_saved(warnings_logged):
    class Average(orchestra.TrainerCallback):
        def on_train_begin(self, args, state, control, model, **kwargs):
            self.ema = AveragedModel(model)

        def on_optimizer_step(self, args, state, control, model, **kwargs):
            self.ema.update_parameters(model)

    def build(folder):
        average = Average()
        return trainer_of(folder, callbacks=[average], eval_weights=lambda: average.ema)

    attempt(build, crash_at=8)
    attempt(build)
    [warning] = warnings_logged()
    assert "eval_weights function gives (put what it reads into parts)" in warning


def test_a_jax_model_evaluates_a_tree_like_its_own():
    def loss(params, batch, key):
        return ((batch["x"] @ params["line"]["w"] - batch["labels"]) ** 2).mean()

    model = orchestra.JaxModel({"line": {"w": np.zeros(2)}}, loss)
    perfect = {"line": {"w": np.array([2.0, 0.0])}}
    trainer = make_trainer(trainer={"model": model, "eval_weights": perfect})
    assert trainer.evaluate()["eval_loss"] == 0
    assert model.params["line"]["w"].tolist() == [0, 0]


def test_hapi_trains_and_saves_with_a_schedule_free_optimiser():
    network = torch.nn.Linear(4, 3)
    optimizer = schedulefree.AdamWScheduleFree(network.parameters(), 0.05)
    model = hapi.Model(network)
    model.prepare(optimizer, torch.nn.CrossEntropyLoss())
    rows = [(row["x"], row["labels"]) for row in table()]
    model.fit(rows, rows, batch_size=4, epochs=2, save_dir="saved", verbose=0)
    assert not optimizer.param_groups[0]["train_mode"]
    assert load_file("saved/1.safetensors")["weight"].equal(network.weight)


@pytest.mark.parametrize("lora", [False, True])
def test_from_pretrained_opens_the_average(lora):
    model = with_lora(bert()) if lora else bert()
    ema = AveragedModel(model)
    update = on("on_optimizer_step", lambda *_, **__: ema.update_parameters(model))
    parts = {"eval_weights": ema, "callbacks": [update]}
    trainer_for(model, sentences(8), trainer=parts).train()
    if lora:
        opened = type(model).from_pretrained(bert(), "run/checkpoint-4")
    else:
        opened = transformers.AutoModelForSequenceClassification.from_pretrained("run/checkpoint-4")
    trained = [name for name, each in model.named_parameters() if each.requires_grad]
    assert all(opened.get_parameter(n).equal(ema.module.get_parameter(n)) for n in trained)
    assert not all(opened.get_parameter(n).equal(model.get_parameter(n)) for n in trained)


def test_a_numpy_model_evaluates_a_dict_of_arrays():
    model, perfect = linear_model(), {"w": np.array([2.0, 0.0])}
    trainer = make_trainer(trainer={"model": model, "eval_weights": perfect})
    trainer.train()
    assert trainer.evaluate()["eval_loss"] == 0
    assert model.params["w"].tolist() != [2, 0]


def test_a_hook_that_edits_the_evaluated_weights_is_told_that_the_edit_is_lost(warnings_logged):
    trainer = averaging("run")
    trainer.add_callback(on("on_evaluate", lambda *_, model, **__: model.last.reset_parameters()))
    trainer.evaluate()
    [warning] = warnings_logged()
    assert "has changed the model's weights during an evaluation" in warning


@pytest.mark.parametrize(
    ("given", "error", "message"),
    [
        ([torch.zeros(1)], TypeError, "must be a module, a dict"),
        ({"frist.bias": torch.zeros(8)}, ValueError, "'frist.bias', which the model lacks"),
        ({"first.bias": torch.zeros(1)}, ValueError, r"in the shape \(1,\), and the model in"),
        (torch.nn.Linear(1, 1), ValueError, "'weight', which the model lacks"),
    ],
)
def test_weights_that_do_not_fit_are_refused_before_the_first_step(given, error, message):
    steps = []
    spy = on("on_step_begin", lambda *_, **__: steps.append(1))
    with pytest.raises(error, match=message):
        trainer_of("run", eval_weights=given, callbacks=[spy]).train()
    assert steps == []
