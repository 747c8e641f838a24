"""What other libraries' optimisers, models and batches expect of a trainer."""

from typing import NamedTuple

import pytest
import torch
import transformers
from safetensors.torch import save_file
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import orchestra
from orchestra import hapi
from tests.drift.jobs import Net, assert_resumes_exactly, attempt, table, trainer_of
from tests.pretrained.parts import (
    bert,
    completions,
    gpt2,
    pad_labels_too,
    same_weights,
    sentences,
    trainer_for,
    with_lora,
)
from tests.support.toys import on


class SharpnessAware(torch.optim.Optimizer):
    """Steps by the gradient at a point uphill. Its inner optimiser is in no `state_dict`."""

    def __init__(self, parameters, through_data):
        super().__init__(parameters, {"lr": 0.05})
        self.inner = torch.optim.SGD(self.param_groups, momentum=0.9)
        self.through_data = through_data

    @torch.no_grad()
    def step(self, closure=None):
        parameters = self.param_groups[0]["params"]
        weights = [each.data if self.through_data else each for each in parameters]
        uphill = [0.1 * each.grad for each in parameters]
        for weight, move in zip(weights, uphill, strict=True):
            weight.add_(move)
        with torch.enable_grad():
            closure()
        for weight, move in zip(weights, uphill, strict=True):
            weight.sub_(move)
        self.inner.step()


def sharpness_aware(folder, through_data=False, callbacks=(), **arguments):
    model = Net()
    return trainer_of(
        folder,
        model,
        arguments={"lr_scheduler_type": "constant", **arguments},
        optimizers=(SharpnessAware(model.parameters(), through_data), None),
        callbacks=list(callbacks),
    )


@pytest.mark.parametrize("max_norm", [0, 0.1])
@pytest.mark.parametrize("through_data", [False, True])
def test_a_sharpness_aware_optimiser_trains_as_in_a_plain_loop(through_data, max_norm):
    batches = []
    spy = on("on_step_begin", lambda *_, batch, **__: batches.append(batch))
    trainer = attempt(lambda f: sharpness_aware(f, through_data, [spy], max_grad_norm=max_norm))

    orchestra.set_seed(0)
    model = Net()
    optimizer = SharpnessAware(model.parameters(), through_data)
    orchestra.set_seed(42)
    for batch in batches:

        def closure(batch=batch):
            optimizer.zero_grad()
            model(**batch)["loss"].backward()
            if max_norm:
                nn.utils.clip_grad_norm_(model.parameters(), max_norm)

        closure()
        optimizer.step(closure)
    assert same_weights(trainer.model, model)


def test_a_sharpness_aware_optimiser_resumes_exactly(warnings_logged):
    assert_resumes_exactly(
        lambda folder: sharpness_aware(folder, gradient_accumulation_steps=2), warnings_logged
    )


def test_a_sharpness_aware_optimiser_is_refused_under_fp16():
    with pytest.raises(ValueError, match=r"several times, which fp16's scaler cannot. Use bf16"):
        sharpness_aware("run", fp16=True).train()


def test_an_optimiser_that_only_asks_for_the_loss_costs_no_second_pass():
    losses, passes = [], []

    class Asking(torch.optim.SGD):
        def step(self, closure=None):
            losses.append(float(closure()))
            super().step()

    model = Net()
    model.register_forward_hook(lambda *_: passes.append(1))
    optimizers = (Asking(model.parameters(), 0.1), None)
    arguments = {"gradient_accumulation_steps": 2}
    trainer = trainer_of("run", model, optimizers=optimizers, arguments=arguments)
    trainer.train()
    assert len(passes) == 24
    assert losses == pytest.approx([log["loss"] for log in trainer.state.log_history[:-1]])


class ScalingGradients(torch.optim.SGD):
    def step(self, closure=None):
        for each in self.param_groups[0]["params"]:
            each.grad.div_(each.grad.norm())
        if closure is not None:
            closure()
        super().step()


class Decaying(torch.optim.SGD):
    def step(self, closure=None):
        for each in self.param_groups[0]["params"]:
            each.data.mul_(0.9)
        super().step(closure)


class ByName(torch.optim.SGD):
    def step(self, *, closure=None):
        super().step(closure)


class ByPlace(torch.optim.SGD):
    def step(self, closure=None, /):
        super().step(closure)


@pytest.mark.parametrize("fp16", [False, True])
@pytest.mark.parametrize("kind", [ScalingGradients, Decaying, ByName, ByPlace])
def test_an_optimiser_that_needs_no_closure_trains_as_without_one(kind, fp16):
    class WithoutClosure(kind):
        def step(self):
            super().step()

    def trained(cls):
        def build(folder):
            model, arguments = Net(), {"fp16": fp16, "max_steps": 3}
            optimizers = (cls(model.parameters(), 0.1), None)
            return trainer_of(folder, model, optimizers=optimizers, arguments=arguments)

        return attempt(build, cls.__name__).model

    assert same_weights(trained(kind), trained(WithoutClosure))


def test_an_optimiser_without_a_rate_is_given_none():
    class Polyak(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self, closure=None):
            parameters = self.param_groups[0]["params"]
            size = closure() / sum(each.grad.square().sum() for each in parameters)
            for each in parameters:
                each.sub_(0.1 * size * each.grad)

    model = Net()
    optimizer = Polyak(model.parameters(), {})
    assert trainer_of("run", model, optimizers=(optimizer, None)).train().global_step == 12
    assert "lr" not in optimizer.param_groups[0]


def with_a_compiled_layer(model):
    layers = next(each for each in model.modules() if isinstance(each, nn.ModuleList))
    layers[0] = torch.compile(layers[0], backend="eager")
    return model


@pytest.mark.parametrize("folder", ["run/checkpoint-4", "export"])
@pytest.mark.parametrize("lora", [False, True])
def test_from_pretrained_opens_a_model_with_a_compiled_layer(lora, folder):
    model = with_a_compiled_layer(with_lora(gpt2()) if lora else gpt2())
    with torch.compiler.set_stance("force_eager"):
        trainer = trainer_for(model, completions(8), trainer={"data_collator": pad_labels_too()})
        trainer.train()
        trainer.save_model("export")
        if lora:
            opened = type(model).from_pretrained(gpt2(), folder)
        else:
            opened = transformers.AutoModelForCausalLM.from_pretrained(folder)
        ids = torch.tensor([[3, 4, 5]])
        assert opened.eval()(ids).logits.equal(model.eval()(ids).logits)


def test_a_model_with_a_compiled_layer_resumes_exactly(warnings_logged):
    def build(folder):
        middle = torch.compile(nn.BatchNorm1d(8), backend="eager")
        return trainer_of(folder, Net(nn.Sequential(middle)))

    with torch.compiler.set_stance("force_eager"):
        assert_resumes_exactly(build, warnings_logged)


def test_hapi_loads_a_file_that_names_a_compiled_layer_as_torch_does():
    old, new = (nn.Sequential(torch.compile(nn.Linear(2, 2), backend="eager")) for _ in range(2))
    save_file(old.state_dict(), "old.safetensors")
    hapi.Model(new).load("old")
    assert same_weights(new, old)


class Wrapper(nn.Module):
    """As a SentenceTransformer does, it shows the config of a model that it is not."""

    def __init__(self):
        super().__init__()
        self.inner = bert()
        self.config = self.inner.config

    def forward(self, input_ids, attention_mask, labels):
        return self.inner(input_ids, attention_mask, labels=labels)

    def save_pretrained(self, path):
        self.inner.save_pretrained(path)


def test_a_wrapper_of_a_pretrained_model_is_saved_and_exported_in_its_own_way(tmp_path):
    trainer = trainer_for(Wrapper(), sentences(8))
    trainer.train()
    trainer.save_model("export")
    # With one, from_pretrained would find none of the weights, and make them up.
    assert not (tmp_path / "run/checkpoint-4/config.json").exists()
    opened = transformers.BertForSequenceClassification.from_pretrained("export")
    assert same_weights(opened, trainer.model.inner)


class Example(NamedTuple):
    x: torch.Tensor
    y: torch.Tensor


class PairTrainer(orchestra.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        x, y = inputs
        logits = model(x)["logits"]
        loss = nn.functional.cross_entropy(logits, y)
        return (loss, logits) if return_outputs else loss


X, Y = torch.utils.data.default_collate(table(10)).values()
PAIRS = {
    "a TensorDataset": lambda: TensorDataset(X, Y),
    "named tuples": lambda: list(map(Example, X, Y)),
    "a DataLoader": lambda: DataLoader(TensorDataset(X, Y), 4),
}


@pytest.mark.parametrize("kind", PAIRS)
def test_an_own_loss_trains_and_evaluates_on_pairs(kind, warnings_logged):
    def build(folder):
        data = {"train_dataset": PAIRS[kind](), "eval_dataset": PAIRS[kind]()}
        arguments = {"gradient_accumulation_steps": 2}
        return trainer_of(folder, cls=PairTrainer, arguments=arguments, **data)

    assert_resumes_exactly(build, warnings_logged)
    trainer = attempt(build)
    predictions, labels, metrics = trainer.predict(PAIRS[kind]())
    expected = trainer.model.eval()(X, Y)
    assert labels.tolist() == Y.tolist()
    assert predictions == pytest.approx(expected["logits"].detach().numpy(), abs=1e-5)
    assert metrics["test_loss"] == pytest.approx(expected["loss"].item())


class Boxed:
    def __init__(self, rows):
        self.x, self.y = torch.utils.data.default_collate(rows)

    def __iter__(self):
        return iter((self.x, self.y))


def test_batches_that_are_objects_count_by_their_rows():
    trainer = trainer_of("run", cls=PairTrainer)
    loss = trainer.evaluate(DataLoader(TensorDataset(X, Y), 4, collate_fn=Boxed))["eval_loss"]
    assert loss == pytest.approx(trainer.model.eval()(X, Y)["loss"].item())


def test_without_an_own_loss_pairs_are_refused_with_the_remedy():
    with pytest.raises(TypeError, match=r"must be a dict, but it is a list.*override compute_loss"):
        trainer_of("run", train_dataset=PAIRS["a DataLoader"]()).train()
