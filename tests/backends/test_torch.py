"""What only a torch model has: modes, buffers, dtypes, and torch's optimisers and loaders."""

import copy
import weakref

import numpy as np
import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, Dataset

import orchestra
from tests.support.toys import Crash, CrashAt, make_trainer, on
from tests.trainer.parts import logged, scored, untimed

ROWS = [{"x": torch.tensor([i / 10, (-1.0) ** i]), "labels": i / 5} for i in range(10)]


class Net(nn.Module):
    """Has dropout, and buffers of floats and of ints."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1d(4), nn.Dropout(0.5))
        self.head = nn.Linear(4, 1)

    def forward(self, x, labels):
        outputs = self.head(self.body(x.to(self.head.weight.dtype))).squeeze(1)
        return {"loss": ((outputs - labels) ** 2).mean(), "outputs": outputs}


def tied_net():
    net = Net()
    first, second = nn.Linear(4, 4), nn.Linear(4, 4)
    second.weight = first.weight
    net.body.extend([first, second])
    return net


class Wrapping(nn.Module):
    """Returns `wrap(loss, x)`, and notes its mode and whether it has gradients."""

    def __init__(self, wrap=lambda loss, x: (loss,)):
        super().__init__()
        self.w = nn.Parameter(torch.ones(2))
        self.wrap = wrap
        self.modes = []

    def forward(self, x, labels):
        self.modes.append((self.training, torch.is_grad_enabled()))
        return self.wrap((x @ self.w).square().mean(), x)


class TokenModel(nn.Module):
    """Each token's loss is its label times the weight."""

    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.ones(()))

    def forward(self, labels, num_items_in_batch=None):
        counted = labels[labels != -100]
        return {"loss": (self.w * counted).sum() / (num_items_in_batch or len(counted))}


def build(model=Net, *, optimizers=None, data=ROWS, parts=None, **arguments):
    orchestra.set_seed(0)
    made = model()
    parts = {"model": made, "train_dataset": data, "eval_dataset": ROWS, **(parts or {})}
    if optimizers:
        parts["optimizers"] = optimizers(made.parameters())
    return make_trainer(trainer=parts, **{"max_steps": 8, "logging_steps": 1, **arguments})


def assert_same_weights(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def resumed_exactly(*, callbacks=(), **arguments):
    """Crash after a save at step 3 and resume. Check that it equals an unbroken run."""
    arguments = {"save_steps": 3, **arguments}
    with pytest.raises(Crash):
        build(callbacks=[*callbacks, CrashAt(5)], **arguments).train()
    resumed = build(callbacks=callbacks, **arguments)
    resumed.train(True)
    unbroken = build(folder="unbroken", callbacks=callbacks, **arguments)
    unbroken.train()
    assert_same_weights(resumed.model.state_dict(), unbroken.model.state_dict())
    assert untimed(resumed.state.log_history) == untimed(unbroken.state.log_history)
    return resumed


def test_a_model_trains_in_train_mode_and_is_evaluated_in_eval_mode_without_gradients():
    trainer = build(
        lambda: Wrapping().eval(), max_steps=2, eval_strategy="steps", per_device_eval_batch_size=10
    )
    trainer.train()
    trainer.predict(ROWS)
    training, evaluating = (True, True), (False, False)
    assert trainer.model.modes == [training, evaluating, training, evaluating, evaluating]


@pytest.mark.parametrize(
    "wrap",
    [lambda loss, x: {"x": x, "loss": loss}, lambda loss, x: (loss, x)],
    ids=["dict", "tuple"],
)
def test_the_loss_is_under_its_key_or_first_and_the_rest_are_predictions(wrap):
    trainer = build(lambda: Wrapping(wrap))
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    predictions, _, metrics = trainer.predict(ROWS)
    assert metrics["test_loss"] < before
    assert predictions.tolist() == [row["x"].tolist() for row in ROWS]


def test_a_loss_of_one_element_may_be_first_in_a_tuple_as_it_may_be_in_a_dict():
    trainer = build(lambda: Wrapping(lambda loss, x: (loss.reshape(1), x)), max_steps=1)
    assert trainer.train().global_step == 1


def test_several_outputs_reach_compute_metrics_as_a_tuple_of_arrays():
    calls = []
    parts = {"compute_metrics": lambda p: calls.append(p) or {}}
    build(lambda: Wrapping(lambda loss, x: (loss, x, x[:, 0])), parts=parts).evaluate()
    [given] = calls
    assert [(type(each), each.shape) for each in (*given.predictions, given.label_ids)] == [
        (np.ndarray, (10, 2)),
        (np.ndarray, (10,)),
        (np.ndarray, (10,)),
    ]


def test_gradients_are_clipped_before_the_optimizer_hooks_and_zeroed_before_step_end():
    norms = []

    def note(state, control, model, **_):
        norms.append(0 if model.w.grad is None else model.w.grad.norm().item())

    hooks = ["on_pre_optimizer_step", "on_optimizer_step", "on_step_end"]
    build(Wrapping, callbacks=[on(h, note) for h in hooks], max_steps=1, max_grad_norm=0.01).train()
    assert norms == pytest.approx([0.01, 0.01, 0], rel=1e-3)


@pytest.mark.parametrize("hook", ["on_pre_optimizer_step", "on_optimizer_step"])
def test_the_logged_norm_is_from_before_a_callback_changed_the_gradients(hook):
    def erase(state, control, model, **_):
        model.w.grad.zero_()

    plain = build(Wrapping, max_steps=1, max_grad_norm=0)
    erased = build(Wrapping, max_steps=1, max_grad_norm=0, callbacks=[on(hook, erase)])
    plain.train()
    erased.train()
    assert logged(erased, "grad_norm")[1] == logged(plain, "grad_norm")[1] > 0


@pytest.mark.parametrize(
    ("labels", "loss"),
    [
        ([[4, -100, -100], [0, 0, 0]], 1),
        ([[4, 2, -100], [-100, -100, -100]], 3),
    ],
    ids=["1 and 3 tokens", "2 tokens and none"],
)
def test_a_model_that_counts_items_weighs_its_batches_by_their_labels(labels, loss):
    trainer = build(
        TokenModel,
        optimizers=lambda parameters: (optim.SGD(parameters, lr=0.1), None),
        data=[{"labels": torch.tensor(row)} for row in labels],
        per_device_train_batch_size=1,
        gradient_accumulation_steps=2,
        max_steps=1,
        max_grad_norm=0,
    )
    trainer.train()
    assert logged(trainer, "loss") == logged(trainer, "grad_norm") == {1: pytest.approx(loss)}
    assert trainer.model.w.item() == pytest.approx(1 - 0.1 * loss)


def test_buffers_and_dropout_resume_bit_for_bit():
    assert resumed_exactly().model.body[1].num_batches_tracked == 8


def test_tied_weights_resume_and_stay_tied():
    *_, first, second = resumed_exactly(model=tied_net).model.body
    assert first.weight is second.weight


def test_a_bfloat16_model_resumes_and_predicts():
    trainer = resumed_exactly(model=lambda: Net().bfloat16())
    assert trainer.model.head.weight.dtype == torch.bfloat16
    expected = trainer.model.eval()(torch.stack([row["x"] for row in ROWS[:8]]), 0)["outputs"]
    assert trainer.predict(ROWS[:8]).predictions.tolist() == expected.tolist()


@pytest.mark.parametrize("model", [Net, tied_net])
def test_the_best_model_is_loaded_with_its_buffers(model):
    states = []
    noting = on("on_step_end", lambda *_, model, **__: states.append(copy.deepcopy(model)))
    parts = {"model": model(), "train_dataset": ROWS, "eval_dataset": ROWS}
    trainer = scored([1, 3, 2], trainer=parts, callbacks=[noting], load_best_model_at_end=True)
    trainer.train()
    assert_same_weights(trainer.model.state_dict(), states[1].state_dict())


def test_noise_drawn_in_getitem_resumes_bit_for_bit():
    class Noisy(Dataset):
        def __len__(self):
            return len(ROWS)

        def __getitem__(self, index):
            return {"x": ROWS[index]["x"] + torch.randn(2), "labels": np.random.random()}

    assert resumed_exactly(data=Noisy()).state.global_step == 8


def sequential(optimizer):
    warm = lr_scheduler.LinearLR(optimizer, 0.1, total_iters=4)
    return lr_scheduler.SequentialLR(optimizer, [warm, lr_scheduler.StepLR(optimizer, 1)], [4])


SCHEDULERS = {
    "OneCycleLR": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=8),
    "MultiStepLR": lambda optimizer: lr_scheduler.MultiStepLR(optimizer, [2, 6]),
    "SequentialLR": sequential,
    "LambdaLR": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step),
    "CosineAnnealingLR": lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 8),
}


def with_scheduler(make_scheduler):
    def optimizers(parameters):
        optimizer = optim.SGD(parameters, lr=0.1, momentum=0.9)
        return optimizer, make_scheduler(optimizer)

    return optimizers


@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_users_scheduler_gives_its_own_rates_across_a_resume(name):
    optimizers = with_scheduler(SCHEDULERS[name])
    optimizer, scheduler = optimizers(Net().parameters())
    rates = []
    for _ in range(8):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    assert list(logged(resumed_exactly(optimizers=optimizers), "learning_rate").values()) == rates


def test_a_plateau_scheduler_follows_the_evaluations_across_a_resume():
    trainer = resumed_exactly(
        optimizers=with_scheduler(
            lambda optimizer: lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=2)
        ),
        parts={"compute_metrics": lambda _: {"flat": 1.0}},
        eval_strategy="steps",
        metric_for_best_model="flat",
    )
    assert list(logged(trainer, "learning_rate").values()) == [0.1] * 4 + [0.05] * 3 + [0.025]


@pytest.mark.parametrize("accumulation", [1, 2])
@pytest.mark.parametrize(
    "make_optimizer",
    [
        lambda parameters: optim.LBFGS(parameters, lr=0.1, max_iter=3),
        lambda parameters: optim.SGD(parameters, lr=0.1, momentum=0.9, nesterov=True),
        optim.Adagrad,
        optim.NAdam,
        optim.RMSprop,
    ],
    ids=["LBFGS", "Nesterov", "Adagrad", "NAdam", "RMSprop"],
)
def test_a_users_optimizer_trains_and_resumes_bit_for_bit(make_optimizer, accumulation):
    trainer = resumed_exactly(
        optimizers=lambda parameters: (make_optimizer(parameters), None),
        gradient_accumulation_steps=accumulation,
        max_grad_norm=0,
    )
    assert not torch.equal(trainer.model.head.weight, build().model.head.weight)


def test_another_kind_of_optimizer_is_refused_on_resume():
    build(max_steps=1).train()
    trainer = build(optimizers=lambda parameters: (optim.SGD(parameters), None))
    with pytest.raises(orchestra.ResumeError, match=r"AdamW.*SGD"):
        trainer.train(True)


@pytest.mark.parametrize(("hook", "step"), [("on_train_begin", None), ("on_step_end", 2)])
def test_layers_that_a_callback_froze_stay_frozen_after_a_resume(hook, step):
    frozen = []

    def freeze(state, control, model, **_):
        if step in (None, state.global_step):
            frozen.append(copy.deepcopy(model.body.requires_grad_(False).eval()))

    trainer = resumed_exactly(callbacks=[on(hook, freeze)], eval_strategy="steps")
    assert_same_weights(trainer.model.body.state_dict(), frozen[0].state_dict())


def test_layers_that_a_callback_thawed_stay_trainable_after_a_resume():
    def freeze(state, control, model, **_):
        model.body.requires_grad_(False)

    def thaw(state, control, model, **_):
        if state.global_step == 2:
            model.body.requires_grad_(True)

    trainer = resumed_exactly(callbacks=[on("on_train_begin", freeze), on("on_step_end", thaw)])
    assert not torch.equal(trainer.model.body[0].weight, build().model.body[0].weight)


def test_a_dataloader_keeps_its_batches_and_gives_the_run_its_length():
    loader, sizes = DataLoader(ROWS, batch_size=4), []
    trainer = build(
        lambda: Wrapping(lambda loss, x: sizes.append(len(x)) or (loss,)), data=loader, max_steps=-1
    )
    assert len(trainer.get_train_dataloader()) == 3
    assert trainer.train().global_step == 9
    assert sizes == [4, 4, 2] * 3
    assert trainer.evaluate(loader)["eval_loss"] == pytest.approx(trainer.evaluate()["eval_loss"])


@pytest.mark.parametrize("batch_size", [2, 5], ids=["first epoch", "second epoch"])
@pytest.mark.parametrize("shuffle", [False, True])
def test_a_dataloader_resumes_bit_for_bit(shuffle, batch_size):
    trainer = resumed_exactly(data=DataLoader(ROWS, batch_size=batch_size, shuffle=shuffle))
    assert trainer.state.epoch == pytest.approx(8 * batch_size / 10)


def test_a_dataloader_whose_order_cannot_be_repeated_is_refused_on_resume():
    class Shuffling:
        passes = 0

        def __iter__(self):
            self.passes += 1
            return iter(np.random.default_rng(self.passes).permutation(len(ROWS)).tolist())

    def make():
        loader = DataLoader(ROWS, batch_size=2, sampler=Shuffling())
        return build(data=loader, save_steps=5, max_steps=12)

    make().train()
    with pytest.raises(orchestra.ResumeError, match="ignore_data_skip"):
        make().train("run/checkpoint-10")


def test_a_shuffling_dataloader_has_another_order_in_each_epoch():
    orders = []
    loader = DataLoader(ROWS, batch_size=10, shuffle=True)
    model = Wrapping(lambda loss, x: orders.append(tuple(x[:, 0].tolist())) or (loss,))
    build(lambda: model, data=loader, max_steps=3).train()
    assert len(set(orders)) == 3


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
