"""What is particular to `JaxModel`. The suite for every backend has the rest."""

import gc
import os
import subprocess
import sys
import textwrap
import weakref
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from safetensors.numpy import load_file

import orchestra
import orchestra.dataset as ds
from orchestra import ExportableState, JaxModel, ResumeError, Run, TrainerCallback, events, hapi
from orchestra.codec import Deferred, strict_json
from orchestra.codec.arrays import fingerprint
from orchestra.codec.packing import Packer, pack, unpack
from orchestra.errors import UnstorableError
from tests.support.toys import Crash, CrashAt, make_trainer, on, rows
from tests.trainer.parts import logged, untimed

ROOT = Path(__file__).parents[2]


def predict(params, batch):
    return batch["x"] @ params["w"]


def squared_error(params, batch, key):
    return jnp.mean((predict(params, batch) - batch["labels"]) ** 2)


def noisy_error(params, batch, key):
    return squared_error(params, batch, key) + 0.1 * jax.random.normal(key, (2,)) @ params["w"]


def total(params, batch, key):
    """Every gradient is 1."""
    return sum(leaf.sum() for leaf in jax.tree.leaves(params))


def build(loss_fn=noisy_error, params=None, tx=None, *, trainer=None, **arguments):
    model = JaxModel({"w": np.zeros(2)} if params is None else params, loss_fn, predict)
    parts = {"model": model, "optimizers": (tx, None), **(trainer or {})}
    return make_trainer(trainer=parts, **{"max_steps": 6, "save_steps": 2, **arguments})


def trained(*positional, resume=None, **arguments):
    trainer = build(*positional, **arguments)
    trainer.train(resume)
    return trainer


def resumed(*positional, callbacks=list, **arguments):
    with pytest.raises(Crash):
        trained(*positional, callbacks=[*callbacks(), CrashAt(3)], **arguments)
    return trained(*positional, callbacks=callbacks(), resume=True, **arguments)


def assert_identical(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for one, other in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert isinstance(one, jax.Array)
        assert jax.typeof(one) == jax.typeof(other)
        assert fingerprint(one) == fingerprint(other)


def run_python(code, **environment):
    command = [sys.executable, "-c", textwrap.dedent(code)]
    environment = {**os.environ, "PYTHONPATH": str(ROOT), **environment}
    done = subprocess.run(command, capture_output=True, text=True, check=False, env=environment)
    assert done.returncode == 0, done.stderr


@pytest.fixture
def compilations():
    seen = []

    def note(event, seconds, **_):
        if event.endswith("backend_compile_duration"):
            seen.append(event)

    jax.monitoring.register_event_duration_secs_listener(note)
    yield seen
    jax.monitoring.unregister_event_duration_listener(note)


# The model


@pytest.mark.parametrize("missing", ["jax", "optax"])
def test_a_missing_library_gives_the_install_command(missing, monkeypatch):
    monkeypatch.setitem(sys.modules, missing, None)
    with pytest.raises(ImportError, match=rf"JaxModel needs {missing}.*\[jax\]"):
        JaxModel({"w": 0.0}, total)


@pytest.mark.parametrize(
    "tx",
    [None, optax.adam(0.1), optax.inject_hyperparams(optax.adam)(lambda step: 0.1 / (step + 1))],
    ids=["default", "given", "injected"],
)
def test_nothing_is_compiled_again_when_the_rate_or_the_share_changes(tx, compilations):
    counts = []
    trained(
        lambda *arguments: noisy_error(*arguments),  # noqa: PLW0108
        {"w": np.zeros(2), "weak": 1.0},
        tx,
        gradient_accumulation_steps=3,  # an epoch's last step has only two batches
        callbacks=[on("on_step_end", lambda *_, **__: counts.append(len(compilations)))],
    )
    assert counts[-1] == counts[0] > 0


def test_compiled_code_does_not_keep_a_loss_function_alive():
    def loss_fn(*arguments):
        return total(*arguments)

    reference = weakref.ref(loss_fn)
    trained(loss_fn)
    del loss_fn
    gc.collect()
    assert reference() is None


def test_trees_that_the_user_holds_stay_intact():
    start, held = {"w": jnp.zeros(2)}, []
    keep = on("on_step_end", lambda *_, model, **__: held.append(model.params))
    trainer = trained(params=start, callbacks=[keep])
    assert start["w"].tolist() == [0, 0]
    assert len({tuple(params["w"].tolist()) for params in held}) == 6
    assert_identical(trainer.model.params, held[-1])


@pytest.mark.parametrize("in_place", [False, True])
def test_training_goes_on_from_what_a_callback_assigns(in_place):
    def reset(state, control, model, **_):
        if in_place:
            model.params["w"] = np.full(2, 5.0)
        else:
            model.params = {"w": np.full(2, 5.0)}

    callbacks = [on("on_pre_optimizer_step", reset)]
    arguments = {"max_grad_norm": 0, "lr_scheduler_type": "constant", "callbacks": callbacks}
    assert trained(total, tx=optax.sgd(1.0), **arguments).model.params["w"].tolist() == [4, 4]


def test_assigning_a_tree_of_another_shape_is_refused():
    grow = on("on_step_end", lambda *_, model, **__: model.params.update(extra=1.0))
    with pytest.raises(ValueError, match="no longer fits the optimiser: extra is new"):
        trained(callbacks=[grow])


def test_a_lone_complex_array_descends():
    trainer = trained(lambda z, *_: abs(z - 1j) ** 2, 0j, optax.sgd(0.5), max_grad_norm=0)
    assert trainer.model.params.item() == pytest.approx(1j)


def test_each_batch_of_a_step_has_a_key_that_nothing_else_changes():
    def draws(**arguments):
        seen = []
        hooks = ("on_substep_end", "on_pre_optimizer_step")
        callbacks = [on(hook, lambda *_, loss, **__: seen.append(loss)) for hook in hooks]
        trained(lambda p, b, key: jax.random.uniform(key), callbacks=callbacks, **arguments)
        return seen

    single = draws(max_steps=2)
    triple = draws(max_steps=2, gradient_accumulation_steps=3, eval_strategy="steps", eval_steps=1)
    assert [triple[0], triple[3]] == single
    assert len(set(triple)) == len(triple)


def test_use_cpu_moves_the_parameters_the_optimizer_and_the_batches():
    """A second CPU device stands in for an accelerator."""
    run_python(
        """
        import jax, numpy as np
        from tests.support.toys import make_trainer, orchestra

        for use_cpu in (False, True):
            other = jax.devices()[1]
            model = orchestra.JaxModel(jax.device_put(0.0, other), lambda p, b, k: p * b["x"].sum())
            collate = lambda rows: {"x": jax.device_put(np.ones(len(rows)), other)}
            parts = {"model": model, "data_collator": collate}
            for steps in (2, 4):
                arguments = {"max_steps": steps, "use_cpu": use_cpu}
                trainer = make_trainer(str(use_cpu), trainer=parts, **arguments)
                trainer.train("auto")
                for leaf in jax.tree.leaves([model.params, trainer.optimizer.state]):
                    assert leaf.devices() == {jax.devices()[0] if use_cpu else other}
        """,
        JAX_PLATFORMS="cpu",
        JAX_NUM_CPU_DEVICES="2",
    )


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (({"w": 0.0, "act": "relu"}, total), TypeError, "leaf 'act' is a str"),
        (({}, total), ValueError, "at least one array"),
        (({"a.b": 0.0, "a": {"b": 0.0}}, total), ValueError, "Two leaves have the key path 'a.b'"),
        (({"w": 0.0}, None), TypeError, "must be functions"),
        (({"w": 0}, total), ValueError, "no floating-point leaf"),
        (({"w": 0.0}, lambda p, b, k: None), ValueError, "returned no loss"),
        (({"w": 0.0}, lambda p, b, k: (p["w"], {})), ValueError, "nothing beside it"),
        (({"w": 0.0}, lambda p, b, k: p["w"] * b["x"]), ValueError, "mean loss"),
        (({"w": 0.0}, total), ValueError, "Give JaxModel a predict"),
        (({"w": 0.0}, total, lambda p, b: None), TypeError, "predict must return an array"),
    ],
)
def test_a_bad_model_is_refused_with_the_cause(arguments, error, message):
    def use():
        trainer = make_trainer(trainer={"model": JaxModel(*arguments)}, max_steps=1)
        trainer.train()
        trainer.predict(rows(2))

    with pytest.raises(error, match=message):
        use()


# Batches


@pytest.mark.parametrize("removes", [True, False])
def test_text_never_reaches_the_loss_and_hooks_see_it_unless_it_is_removed(removes):
    seen = []
    look = on("on_step_end", lambda *_, batch, outputs, **__: seen.append((set(batch), outputs)))
    texts = [{**row, "text": f"row {i}", "id": np.str_(i)} for i, row in enumerate(rows(10))]
    parts = {"train_dataset": texts, "eval_dataset": texts}
    trainer = trained(trainer=parts, callbacks=[look], remove_unused_columns=removes)
    trainer.evaluate()
    assert seen[0] == ({"x", "labels"} if removes else set(texts[0]), None)
    assert_identical(trainer.model.params, trained().model.params)


def test_a_loss_that_asks_for_text_is_told_where_it_went():
    texts = [{**row, "text": "a"} for row in rows(4)]
    with pytest.raises(KeyError, match="text are left out"):
        trained(lambda p, batch, k: batch["text"], trainer={"train_dataset": texts})
    with pytest.raises(TypeError, match="Turn text into numbers"):
        trained(trainer={"train_dataset": [{"text": "a"}]})


@pytest.mark.parametrize("convert", [torch.tensor, jnp.asarray, np.ndarray.tolist])
def test_a_collator_may_return_tensors_jax_arrays_or_lists(convert):
    def collate(rows):
        return {name: convert(np.array([row[name] for row in rows])) for name in rows[0]}

    trainer = trained(trainer={"data_collator": collate})
    assert_identical(trainer.model.params, trained().model.params)


def test_a_dict_of_outputs_keeps_its_order_and_bfloat16_becomes_float32():
    model = JaxModel(0.0, total, lambda p, b: {"z": b["labels"].astype(jnp.bfloat16), "a": b["x"]})
    first, second = make_trainer(trainer={"model": model}).predict(rows(4)).predictions
    assert (first.dtype, first.shape, second.shape) == (np.float32, (4,), (4, 2))


def test_worker_processes_work_once_jax_has_started_its_threads():
    def data(workers):
        columns = {name: np.array([row[name] for row in rows(10)]) for name in ("x", "labels")}
        source = ds.NumpySlicesDataset({**columns, "pid": np.zeros(10, int)})
        return source.map(lambda _: os.getpid(), "pid", num_parallel_workers=workers)

    pids = set()
    look = on("on_step_end", lambda *_, batch, **__: pids.update(batch["pid"].tolist()))
    serial = trained(trainer={"train_dataset": data(None)})
    parallel = trained(trainer={"train_dataset": data(2)}, callbacks=[look])
    assert pids - {os.getpid()}
    assert_identical(parallel.model.params, serial.model.params)


def test_a_torch_loader_with_workers_works_once_jax_has_started_its_threads():
    def params(workers):
        loader = torch.utils.data.DataLoader(rows(10), 2, num_workers=workers)
        return trained(trainer={"train_dataset": loader}).model.params

    assert_identical(params(0), params(1))


# Optimisers


@pytest.mark.parametrize(
    ("optim", "kind"),
    [("adamw_torch_fused", "AdamW"), ("sgd", "SGD"), ("rmsprop", "RMSprop")],
)
def test_a_named_optimizer_does_what_torchs_does(optim, kind):
    weight = torch.tensor([1.0, -2.0], requires_grad=True)
    reference = getattr(torch.optim, kind)([weight], lr=0.1, weight_decay=0.3)
    for _ in range(6):
        reference.zero_grad()
        weight.sin().sum().backward()
        reference.step()
    trainer = trained(
        lambda params, *_: jnp.sin(params).sum(),
        np.array([1.0, -2.0]),
        optim=optim,
        weight_decay=0.3,
        max_grad_norm=0,
        lr_scheduler_type="constant",
    )
    assert trainer.model.params.tolist() == pytest.approx(weight.tolist(), abs=1e-4)


def test_a_named_optimizer_that_optax_computes_differently_is_refused():
    with pytest.raises(ValueError, match=r"no optim='adagrad'.*optimizers="):
        trained(optim="adagrad")


def test_biases_and_norms_are_not_decayed():
    params = {
        "Dense_0": {"kernel": 1.0, "bias": 1.0},
        "LayerNorm_0": {"scale": 1.0},
        "block/RMSNorm_1/scale": 1.0,
        "norm": {"scale": {"value": 1.0}},
    }
    after = trained(lambda *_: 0.0, params, weight_decay=0.5).model.params
    assert after["Dense_0"].pop("kernel") < 1
    assert jax.tree.leaves(after) == [1] * 4


@pytest.mark.parametrize(
    "change",
    [{"learning_rate": 0.3}, {"weight_decay": 0.5}, {"adam_beta1": 0.2}, {"adam_epsilon": 0.5}],
    ids=str,
)
def test_changed_arguments_take_effect_on_a_resume_as_they_do_for_numpy(change):
    def loss_and_grad(params, batch, rng):
        return jax.value_and_grad(squared_error)(params, batch, None)

    def weights(folder, make_model):
        make_trainer(folder, trainer={"model": make_model()}, max_steps=3).train()
        trainer = make_trainer(folder, trainer={"model": make_model()}, max_steps=8, **change)
        trainer.train(True)
        return trainer.model.params["w"].tolist()

    expected = weights("numpy", lambda: orchestra.NumpyModel({"w": np.ones(2)}, loss_and_grad))
    actual = weights("jax", lambda: JaxModel({"w": np.ones(2)}, squared_error))
    assert actual == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("tx", "true_rates", "logged_rates"),
    [
        (optax.sgd(0.5), [0.5, 0.375, 0.25, 0.125], [1, 0.75, 0.5, 0.25]),
        (optax.inject_hyperparams(optax.sgd)(0.5), [0.5, 0.375, 0.25, 0.125], None),
        (optax.inject_hyperparams(optax.sgd)(lambda step: 1.0 + step), [1, 1.5, 1.5, 1], None),
    ],
    ids=["hidden", "injected", "injected schedule"],
)
def test_the_schedule_scales_the_updates_and_the_log_has_the_rate_or_the_factor(
    tx, true_rates, logged_rates
):
    trainer = resumed(total, 0.0, tx, max_steps=4, max_grad_norm=0, logging_steps=1)
    assert trainer.model.params == -sum(true_rates)
    assert list(logged(trainer, "learning_rate").values()) == (logged_rates or true_rates)


@pytest.mark.parametrize("in_optax", [False, True])
def test_a_callback_may_set_an_injected_rate_in_either_librarys_way(in_optax):
    def slow_down(state, control, optimizer, **_):
        if state.global_step == 1 and in_optax:
            optimizer.state.hyperparams["learning_rate"] = 0.25
        elif state.global_step == 1:
            optimizer.param_groups[0]["lr"] = 0.25

    trainer = resumed(
        total,
        0.0,
        optax.inject_hyperparams(optax.sgd)(0.5),
        callbacks=lambda: [on("on_step_end", slow_down)],
        lr_scheduler_type="constant",
        max_grad_norm=0,
        logging_steps=1,
    )
    assert list(logged(trainer, "learning_rate").values()) == [0.5] + [0.25] * 5
    assert trainer.model.params == -1.75


def test_an_optimizer_that_watches_the_loss_gets_the_steps():
    tx = optax.chain(optax.sgd(0.1), optax.contrib.reduce_on_plateau())
    trainer = resumed(tx=tx, gradient_accumulation_steps=2, logging_steps=1)
    best = trainer.optimizer.state[1].best_value
    assert best == pytest.approx(min(logged(trainer, "loss").values()))


def test_a_line_search_is_refused_and_the_remedy_works():
    with pytest.raises(TypeError, match=r"value_fn.*linesearch=None"):
        trained(tx=optax.lbfgs())
    tx = optax.lbfgs(0.1, linesearch=None)
    assert_identical(resumed(tx=tx).model.params, trained(tx=tx).model.params)


def test_resuming_with_another_optimizer_is_refused():
    trained(tx=optax.adam(0.1))
    with pytest.raises(ResumeError, match="not like the saved one"):
        trained(tx=optax.sgd(0.1, momentum=0.9), resume=True)


# Checkpoints and state


class Layer(NamedTuple):
    kernel: Any
    steps: Any


def assorted():
    return {
        "w": jnp.array([0.1, 0.7], jnp.bfloat16),
        "layers": [Layer(np.ones((2, 3)), jnp.int8(3)), None],
        "scale": 0.3,
        "mask": np.array([True, False]),
        "key": jax.random.key(5),
        "small": jnp.ones(40, jnp.float8_e5m2),
        "half": np.ones(2, np.float16),
        "empty": np.zeros((0, 2)),
    }


def assorted_error(params, batch, key):
    gain = (params["scale"] * params["w"]).sum() + params["layers"][0].kernel.sum()
    return noisy_error(params, batch, key) + 0.01 * gain * jax.random.uniform(params["key"])


@pytest.mark.parametrize(
    "tx", [None, optax.adam(0.1, mu_dtype=jnp.bfloat16)], ids=["default", "given"]
)
def test_leaves_of_every_kind_and_the_optax_state_come_back_exactly(tx):
    start = {name: leaf for name, leaf in assorted().items() if name not in ("small", "half")}
    broken = resumed(assorted_error, start, tx)
    unbroken = trained(assorted_error, start, tx, folder="unbroken")

    assert_identical(broken.model.params, unbroken.model.params)
    assert_identical(broken.optimizer.state, unbroken.optimizer.state)
    assert broken.model.params["w"].dtype == jnp.bfloat16
    assert broken.model.params["layers"][0].steps == 3
    saved = load_file("run/checkpoint-6/model.safetensors")
    assert saved.keys() >= {"w", "layers.0.kernel", "layers.0.steps", "scale", "mask", "empty"}
    assert (saved["layers.0.steps"].dtype, saved["scale"].shape) == (np.int8, ())


def test_hapi_saves_and_loads_leaves_of_every_kind():
    saved = JaxModel(assorted(), total)
    hapi.Model(saved).save("model")
    loaded = JaxModel(jax.tree.map(jnp.zeros_like, saved.params), total)
    hapi.Model(loaded).load("model")
    assert_identical(loaded.params, saved.params)

    loaded.params["w"] = jnp.zeros(3, jnp.bfloat16)
    with pytest.raises(ValueError, match="w was saved with shape"):
        hapi.Model(loaded).load("model")


def test_hapi_trains_with_a_transformation_and_saves_its_state():
    def loss_fn(params, batch, key):
        return jnp.mean((batch[0] @ params - batch[2]) ** 2)

    def prepared():
        model = hapi.Model(JaxModel(np.zeros(2), loss_fn, lambda p, batch: batch[0] @ p))
        model.prepare(optax.adam(0.1))
        return model

    data = [(row["x"], "text", row["labels"]) for row in rows(10)]
    first, second = prepared(), prepared()
    before = first.evaluate(data, 10, verbose=0)["loss"]
    first.fit(data, batch_size=2, verbose=0)
    first.save("model")
    second.load("model")
    for model in (first, second):
        model.fit(data, batch_size=2, verbose=0)

    assert_identical(second.network.params, first.network.params)
    assert second.evaluate(data, 10, verbose=0)["loss"] < before
    assert second.predict(data, 4, stack_outputs=True, verbose=0)[0].shape == (10,)


@pytest.mark.parametrize("inline_bytes", [0, 1e9])
def test_packed_jax_arrays_come_back_as_they_were(inline_bytes):
    state = [
        *jax.tree.leaves(JaxModel(assorted(), total).params),
        *(jnp.asarray(-0.0), jnp.arange(3), jnp.full(3, 2), jnp.full(2, 0.1), jnp.asarray(1j)),
        jax.random.split(jax.random.key(1, impl="rbg")),
    ]
    packer = Packer(inline_bytes)
    stored = strict_json.encode(packer.pack(state, "state"))
    assert_identical(unpack(strict_json.decode(stored), packer.arrays), state)


def test_a_numpy_array_of_bfloat16_packs_too():
    array = np.array([0.1, 2], jnp.bfloat16)
    for value in (array, array[0]):
        assert repr(unpack(pack(value, "state"))) == repr(value)


def test_a_fingerprint_sees_the_values_of_jax_arrays():
    arrays = [jnp.zeros(2), jnp.ones(2), jax.random.key(0), jax.random.key(1)]
    arrays += [jnp.zeros(2, dtype) for dtype in (jnp.float8_e4m3fn, jnp.int4)]
    assert len(set(map(fingerprint, arrays))) == len(arrays)


class Average(TrainerCallback, ExportableState):
    """Begins with the model's own tree, uncopied, as JAX code does."""

    def __init__(self, decay):
        self.decay = decay

    def on_train_begin(self, args, state, control, model, **kwargs):
        self.average = model.params

    def on_step_end(self, args, state, control, model, **kwargs):
        self.average = optax.incremental_update(model.params, self.average, 1 - self.decay)

    def state(self):
        return {"args": {"decay": self.decay}, "attributes": {"average": self.average}}


def test_callbacks_that_average_the_parameters_resume_exactly():
    def averages(trainer):
        callbacks = trainer.callback_handler.callbacks
        return [each.average for each in callbacks if isinstance(each, Average)]

    start = {"w": np.zeros(2), "large": jnp.ones(3000, jnp.bfloat16)}
    broken = resumed(total, start, callbacks=lambda: [Average(0.5), Average(0.9)])
    unbroken = trained(total, start, folder="unbroken", callbacks=[Average(0.5), Average(0.9)])
    assert_identical(averages(broken), averages(unbroken))
    assert_identical(broken.model.params, unbroken.model.params)


def test_jax_arrays_in_logs_and_metrics_become_plain():
    metrics = {"one": jnp.bfloat16(0.5), "two": jnp.arange(2)}
    trainer = build(trainer={"compute_metrics": lambda _: metrics})
    result = trainer.evaluate()
    assert repr([result["eval_one"], result["eval_two"]]) == "[0.5, [0, 1]]"
    with pytest.raises(UnstorableError, match=r"logs\['key'\]"):
        trainer.log({"key": jax.random.key(0)})


# Losses that are still on the device


class Unhurried(TrainerCallback):
    """Calls `function(state)` in *hook*. Unlike `on`, it does not take the loss."""

    def __init__(self, hook, function):
        self.hook, self.function = hook, function

    def on_step_begin(self, args, state, control):
        self.call("on_step_begin", state)

    def on_optimizer_step(self, args, state, control):
        self.call("on_optimizer_step", state)

    def on_step_end(self, args, state, control):
        self.call("on_step_end", state)

    def call(self, hook, state):
        if hook == self.hook:
            self.function(state)


@pytest.fixture
def reads(monkeypatch):
    """A list that gains an item whenever a loss or a norm is fetched."""
    seen, initialize = [], Deferred.__init__

    def spying(self, read):
        initialize(self, lambda: seen.append(read) or read())

    monkeypatch.setattr(Deferred, "__init__", spying)
    return seen


def test_without_a_listener_a_steps_numbers_are_fetched_only_after_the_next(reads):
    counts = []
    note = Unhurried("on_step_end", lambda _: counts.append(len(reads)))
    trained(max_steps=5, save_strategy="no", callbacks=[note])
    assert counts == [0, 2, 4, 6, 8]


@pytest.mark.parametrize("accumulation", [1, 2])
@pytest.mark.parametrize("max_norm", [0, 1])
def test_listeners_get_floats_and_leave_the_history_as_it_is(accumulation, max_norm):
    arguments = {
        "gradient_accumulation_steps": accumulation,
        "max_grad_norm": max_norm,
        "logging_steps": 4,
        "save_steps": 5,
    }
    losses, ended = [], []
    hook = on("on_step_end", lambda *_, loss, **__: losses.append(loss))
    plain = build(folder="plain", **arguments)
    hooked = build(folder="hooked", callbacks=[hook], **arguments)
    subscribed = build(folder="subscribed", **arguments)
    subscribed.bus.subscribe(events.StepEnded, ended.append)

    for trainer in (plain, hooked, subscribed):
        trainer.train()
        run = Run(trainer.args.output_dir)
        assert list(run.events()) == list(Run("plain").events())
        assert run.state() == trainer.state
        assert untimed(run.metrics()) == untimed(plain.state.log_history)
    assert ended == list(Run("plain").events("train.step_ended"))
    assert losses == [event.loss for event in ended]
    assert {type(loss) for loss in losses} | {type(event.loss) for event in ended} == {float}
    assert {type(event.grad_norm) for event in ended} == {float if max_norm else type(None)}


@pytest.mark.parametrize("hook", ["on_step_end", "on_step_begin", "on_optimizer_step"])
def test_a_crash_loses_no_finished_steps_line(hook):
    def crash(state):
        if state.global_step == 3:
            raise Crash

    trainer = build(callbacks=[Unhurried(hook, crash)])
    with pytest.raises(Crash):
        trainer.train()
    trained(folder="unbroken")

    steps, expected = (list(Run(name).events("train.step_ended")) for name in ("run", "unbroken"))
    assert steps == expected[:3]
    assert Run("run").state() == trainer.state


def test_a_reader_of_the_live_journal_is_at_most_one_step_behind():
    lags = []

    def compare(state):
        lags.append(state.global_step - Run("run").state().global_step)

    trained(callbacks=[Unhurried("on_step_end", compare)])
    assert set(lags) <= {0, 1}


def test_a_loss_that_is_not_finite_survives_the_wait():
    trained(lambda params, *_: params * jnp.inf, 1.0, max_steps=2, save_strategy="no")
    first, second = Run("run").events("train.step_ended")
    assert (first.loss, first.grad_norm, np.isnan(second.loss)) == (np.inf, np.inf, True)
