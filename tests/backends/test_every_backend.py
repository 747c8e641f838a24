"""One suite for all backends, on one problem: least squares with a weight and a bias."""

import functools

import jax
import numpy as np
import optax
import pytest
import torch
from safetensors.numpy import load_file

import orchestra
import orchestra.dataset as ds
from tests.support.toys import Crash, CrashAt, make_trainer, on
from tests.trainer.parts import logged, setting, untimed

X = np.random.default_rng(0).normal(size=(7, 2))
Y = X @ [3.0, -2.0] + 1
ROWS = [{"x": x, "labels": y} for x, y in zip(X, Y, strict=True)]
START = {"weight": np.array([0.5, 0.25]), "bias": np.array([-1.0])}


def outputs_of(params, x):
    return x @ params["weight"] + params["bias"]


def loss_and_grad(params, x, labels):
    error = outputs_of(params, x) - labels
    grads = {"weight": 2 * x.T @ error / len(x), "bias": 2 * error.mean(keepdims=True)}
    return np.mean(error**2), grads


def norm(arrays):
    return np.sqrt(sum(np.sum(array**2) for array in arrays.values()))


class Numpy:
    SGD, AdamW = orchestra.SGD, orchestra.AdamW

    @staticmethod
    def model(noise=0.0):
        def noisy(params, batch, rng):
            x = batch["x"] + noise * rng.normal(size=batch["x"].shape)
            return loss_and_grad(params, x, batch["labels"])

        params = {name: array.copy() for name, array in START.items()}
        return orchestra.NumpyModel(params, noisy, lambda p, batch: outputs_of(p, batch["x"]))

    @staticmethod
    def parameters(model):
        return model.params


class Torch(torch.nn.Module):
    SGD, AdamW = torch.optim.SGD, torch.optim.AdamW

    def __init__(self, noise=0.0):
        super().__init__()
        self.noise = noise
        for name, array in START.items():
            self.register_parameter(name, torch.nn.Parameter(torch.tensor(array)))

    @classmethod
    def model(cls, noise=0.0):
        return cls(noise)

    def forward(self, x, labels=None):
        outputs = (x + self.noise * torch.randn_like(x)) @ self.weight + self.bias
        if labels is None:
            return {"outputs": outputs}
        return {"loss": ((outputs - labels) ** 2).mean(), "outputs": outputs}


class Jax:
    @staticmethod
    def SGD(params, lr, momentum=None, weight_decay=0.0):
        sgd = optax.inject_hyperparams(optax.sgd)(lr, momentum)
        return optax.chain(optax.add_decayed_weights(weight_decay), sgd)

    @staticmethod
    def AdamW(params, lr, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.01):
        return optax.inject_hyperparams(optax.adamw)(lr, *betas, eps, weight_decay=weight_decay)

    @staticmethod
    def model(noise=0.0):
        return orchestra.JaxModel(START, Jax.loss_fn(noise), Jax.predict)

    @staticmethod
    @functools.cache  # the same function is compiled only once
    def loss_fn(noise):
        def noisy(params, batch, key):
            x = batch["x"] + noise * jax.random.normal(key, batch["x"].shape)
            return ((outputs_of(params, x) - batch["labels"]) ** 2).mean()

        return noisy

    @staticmethod
    def predict(params, batch):
        return outputs_of(params, batch["x"])

    @staticmethod
    def parameters(model):
        return model.params


BACKENDS = [Numpy, Torch, Jax]


@pytest.fixture(params=BACKENDS, ids=["numpy", "torch", "jax"])
def backend(request):
    jax.config.update("jax_enable_x64", True)
    yield request.param
    jax.config.update("jax_enable_x64", False)


def weights(model):
    arrays = model.state_dict() if isinstance(model, torch.nn.Module) else model.params
    return {name: np.array(array.tolist()) for name, array in arrays.items()}


def assert_close(actual, expected):
    assert actual.keys() == expected.keys()
    for name, array in expected.items():
        np.testing.assert_allclose(actual[name], array, rtol=1e-6, err_msg=name)


def build(backend, optimizer=None, settings=None, *, noise=0.0, data=ROWS, **arguments):
    """By default each step takes all rows, with no clipping, at a constant rate."""
    model = backend.model(noise)
    parts = {"model": model, "train_dataset": data, "eval_dataset": ROWS}
    if optimizer:
        made = getattr(backend, optimizer)(backend.parameters(model), lr=0.1, **(settings or {}))
        parts["optimizers"] = (made, None)
    defaults = {
        "per_device_train_batch_size": 7,
        "per_device_eval_batch_size": 3,
        "max_grad_norm": 0,
        "lr_scheduler_type": "constant",
        "logging_steps": 1,
        "save_strategy": "no",
    }
    return make_trainer(trainer=parts, **{**defaults, **arguments})


def trained(*positional, **arguments):
    trainer = build(*positional, **arguments)
    trainer.train()
    return trainer


def descent(steps, max_norm=np.inf):
    """Return the weights after plain gradient descent, and each step's loss and gradient norm."""
    params, losses, norms = START, {}, {}
    for step in range(1, steps + 1):
        losses[step], grads = loss_and_grad(params, X, Y)
        norms[step] = norm(grads)
        scale = 0.1 * min(1, max_norm / norms[step])
        params = {name: array - scale * grads[name] for name, array in params.items()}
    return params, losses, norms


@pytest.mark.parametrize(("size", "accumulation"), [(7, 1), (1, 7), (3, 3), (5, 2), (2, 10)])
def test_accumulated_batches_equal_one_big_batch(backend, size, accumulation):
    trainer = trained(
        backend, "SGD", per_device_train_batch_size=size, gradient_accumulation_steps=accumulation
    )
    params, losses, norms = descent(3)
    assert_close(weights(trainer.model), params)
    assert logged(trainer, "loss") == pytest.approx(losses)
    assert logged(trainer, "grad_norm") == pytest.approx(norms)


@pytest.mark.parametrize("accumulation", [1, 2])
@pytest.mark.parametrize("max_norm", [2, 1000, 0], ids=["clipped", "below the limit", "off"])
def test_clipping_limits_the_step_and_the_log_has_the_norm_before(backend, max_norm, accumulation):
    trainer = trained(
        backend,
        "SGD",
        max_grad_norm=max_norm,
        per_device_train_batch_size=8 // accumulation,
        gradient_accumulation_steps=accumulation,
    )
    params, _, norms = descent(3, max_norm or np.inf)
    assert min(norms.values()) > 2
    np.testing.assert_allclose(weights(trainer.model)["weight"], params["weight"], rtol=1e-5)
    assert logged(trainer, "grad_norm") == pytest.approx(norms, rel=1e-5)


@pytest.mark.parametrize(
    "arguments",
    [
        {"logging_steps": 2},
        {"logging_strategy": "epoch"},
        {"logging_strategy": "epoch", "eval_strategy": "steps", "eval_steps": 1},
        {"logging_strategy": "epoch", "save_strategy": "steps", "save_steps": 1},
        {"callbacks": [on("on_optimizer_step", lambda *_, **__: None)]},
    ],
    ids=["some steps", "at epoch end", "after an evaluation", "after a save", "with a listener"],
)
@pytest.mark.parametrize(
    ("optimizer", "settings"),
    [(None, None), ("SGD", {"momentum": 0.9, "weight_decay": 0.1})],
    ids=["default", "SGD"],
)
def test_without_clipping_the_norm_is_the_same_whenever_it_is_logged(
    backend, optimizer, settings, arguments
):
    lazy, eager = (
        trained(backend, optimizer, settings, max_steps=4, max_grad_norm=limit, **arguments)
        for limit in (0, 1e9)
    )
    assert logged(eager, "grad_norm")[4] > 0
    assert logged(lazy, "grad_norm") == pytest.approx(logged(eager, "grad_norm"))


def test_the_gradients_of_an_abandoned_step_do_not_reach_the_next(backend):
    leaving = setting("should_epoch_stop", "on_substep_end")
    once = on("on_epoch_end", lambda *_, **__: trainer.pop_callback(leaving) and None)
    trainer = build(
        backend,
        "SGD",
        callbacks=[leaving, once],
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
    )
    assert trainer.train().global_step == 2
    assert_close(weights(trainer.model), descent(2)[0])


@pytest.mark.parametrize(
    ("optimizer", "settings"),
    [
        ("SGD", {}),
        ("SGD", {"momentum": 0.9}),
        ("SGD", {"momentum": 0.5, "weight_decay": 0.1}),
        ("AdamW", {}),
        ("AdamW", {"betas": (0.5, 0.8), "eps": 0.1, "weight_decay": 0.3}),
    ],
    ids=str,
)
def test_an_optimizer_does_what_torchs_does_in_a_plain_loop(backend, optimizer, settings):
    model = Torch()
    reference = getattr(torch.optim, optimizer)(model.parameters(), lr=0.1, **settings)
    batches = [(X[start : start + 3], Y[start : start + 3]) for start in (0, 3, 6)]
    for batch in batches * 3:
        reference.zero_grad()
        model(*map(torch.tensor, batch))["loss"].backward()
        reference.step()
    in_order = ds.NumpySlicesDataset({"x": X, "labels": Y}, shuffle=False)
    trainer = trained(backend, optimizer, settings, data=in_order, per_device_train_batch_size=3)
    assert_close(weights(trainer.model), weights(model))


def test_the_default_optimizer_is_adamw_with_the_arguments_and_no_decay_of_biases(backend):
    model = Torch()
    groups = [{"params": [model.weight]}, {"params": [model.bias], "weight_decay": 0}]
    reference = torch.optim.AdamW(groups, lr=0.1, betas=(0.5, 0.8), eps=0.1, weight_decay=0.3)
    for _ in range(3):
        reference.zero_grad()
        model(torch.tensor(X), torch.tensor(Y))["loss"].backward()
        reference.step()
    trainer = trained(backend, adam_beta1=0.5, adam_beta2=0.8, adam_epsilon=0.1, weight_decay=0.3)
    assert_close(weights(trainer.model), weights(model))


def test_a_given_optimizer_follows_the_schedule_from_its_own_rate(backend):
    trainer = trained(backend, "SGD", learning_rate=9, lr_scheduler_type="linear", max_steps=4)
    rates = list(logged(trainer, "learning_rate").values())
    assert rates == pytest.approx([0.1, 0.075, 0.05, 0.025])


@pytest.mark.parametrize("offset", [1, 2])
def test_an_optimizer_of_another_backend_is_refused(backend, offset):
    other = BACKENDS[BACKENDS.index(backend) - offset]
    optimizer = other.SGD(other.parameters(other.model()), lr=0.1)
    trainer = make_trainer(trainer={"model": backend.model(), "optimizers": (optimizer, None)})
    with pytest.raises(TypeError, match="optimiser"):
        trainer.train()


def test_evaluation_gives_the_loss_over_all_rows_and_leaves_the_weights(backend):
    trainer = build(backend)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(loss_and_grad(START, X, Y)[0])
    np.testing.assert_equal(weights(trainer.model), START)


def test_prediction_gives_outputs_and_labels_in_order(backend):
    predictions, labels, metrics = build(backend).predict(ROWS)
    assert (type(predictions), type(labels)) == (np.ndarray, np.ndarray)
    np.testing.assert_allclose(predictions, outputs_of(START, X))
    np.testing.assert_equal(labels, Y)
    assert metrics["test_loss"] == pytest.approx(loss_and_grad(START, X, Y)[0])


def test_prediction_needs_no_labels(backend):
    predictions, labels, metrics = build(backend).predict([{"x": x} for x in X])
    np.testing.assert_allclose(predictions, outputs_of(START, X))
    assert (labels, untimed([metrics])) == (None, [{}])


def test_a_models_noise_follows_the_seed(backend):
    first, again, other = (
        logged(trained(backend, noise=0.5, data=ROWS[:1], learning_rate=0, seed=seed), "loss")
        for seed in (1, 1, 2)
    )
    assert first == again
    assert len({*first.values(), *other.values()}) == 6


def test_evaluation_has_random_numbers_of_its_own_and_can_be_redone(backend):
    plain = trained(backend, noise=0.5)
    evaluated = trained(backend, noise=0.5, eval_strategy="steps")
    np.testing.assert_equal(weights(evaluated.model), weights(plain.model))
    assert logged(evaluated, "eval_loss")[3] == plain.evaluate()["eval_loss"]


def test_a_checkpoint_has_the_exact_weights_by_name_and_gives_them_back(backend):
    saved = weights(trained(backend, save_strategy="steps").model)
    np.testing.assert_equal(load_file("run/checkpoint-3/model.safetensors"), saved)
    restored = build(backend, save_strategy="steps")
    restored.train(True)
    np.testing.assert_equal(weights(restored.model), saved)


@pytest.mark.parametrize("max_norm", [0, 1])
@pytest.mark.parametrize("optimizer", [None, "SGD", "AdamW"])
def test_a_noisy_run_resumes_bit_for_bit(backend, optimizer, max_norm):
    def make(**arguments):
        return build(
            backend,
            optimizer,
            {"momentum": 0.9} if optimizer == "SGD" else None,
            noise=0.5,
            per_device_train_batch_size=2,
            max_grad_norm=max_norm,
            lr_scheduler_type="linear",
            logging_strategy="epoch",
            save_strategy="steps",
            save_steps=4,
            **arguments,
        )

    with pytest.raises(Crash):
        make(callbacks=[CrashAt(6)]).train()
    resumed, unbroken = make(), make(folder="unbroken")
    resumed.train(True)
    unbroken.train()
    np.testing.assert_equal(weights(resumed.model), weights(unbroken.model))
    assert untimed(resumed.state.log_history) == untimed(unbroken.state.log_history)
