"""Losses and steps of the user's own, what step hooks see, and several evaluation sets."""

import contextlib
import functools
import os
import weakref

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import orchestra
import orchestra.dataset as ds
from orchestra import Run
from tests.support.toys import Crash, CrashAt, make_trainer, on, rows, scripted_metric

ROWS = [{"x": [i / 7, 1.0], "labels": float(i % 3)} for i in range(7)]


class Outputs(torch.nn.Linear):
    """Knows no loss."""

    def __init__(self):
        torch.manual_seed(0)
        super().__init__(2, 1)

    def forward(self, x):
        return super().forward(x)[:, 0]


class Regression(Outputs):
    def forward(self, x, labels=None):
        outputs = super().forward(x)
        return {"loss": squared(outputs, labels), "logits": outputs}


def squared(outputs, labels, num_items_in_batch=None):
    return ((outputs.float() - labels) ** 2).mean()


class OwnLoss(orchestra.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False):
        labels = inputs.pop("labels")
        outputs = model(inputs["x"])
        return (squared(outputs, labels), outputs) if return_outputs else squared(outputs, labels)


def build(model, cls=orchestra.Trainer, folder="run", given=None, **arguments):
    defaults = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_steps": 6}
    args = orchestra.TrainingArguments(
        folder, learning_rate=0.1, disable_tqdm=True, logging_steps=1, **{**defaults, **arguments}
    )
    return cls(model, args, **{"train_dataset": ROWS, "eval_dataset": ROWS, **(given or {})})


def results(trainer):
    trainer.train("auto")
    output = trainer.predict(ROWS)
    return [*output.predictions, *output.label_ids, output.metrics["test_loss"]]


@pytest.mark.parametrize(
    "custom",
    [
        lambda: build(Outputs(), OwnLoss),
        lambda: build(Outputs(), given={"compute_loss_func": squared}),
    ],
    ids=["compute_loss", "compute_loss_func"],
)
def test_a_loss_outside_the_model_trains_and_evaluates_as_one_inside(custom):
    trainer = custom()
    np.testing.assert_allclose(
        results(trainer), results(build(Regression(), folder="usual")), rtol=1e-5
    )
    unlabelled = trainer.predict([{"x": row["x"]} for row in ROWS])
    assert unlabelled.predictions.shape == (7,)
    assert "test_loss" not in unlabelled.metrics


def test_label_names_keep_a_column_and_reach_compute_metrics():
    class Weighted(orchestra.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, **kwargs):
            outputs = model(inputs["x"])
            loss = (inputs["weight"] * (outputs - inputs["target"]) ** 2).mean()
            return (loss, outputs) if return_outputs else loss

    data = [{"x": row["x"], "target": row["labels"], "weight": 2.0} for row in ROWS]
    trainer = build(
        Outputs(), Weighted, given={"train_dataset": data}, label_names=["target", "weight"]
    )
    trainer.train()
    targets, weights = trainer.predict(data).label_ids
    assert (targets.tolist(), set(weights)) == ([row["labels"] for row in ROWS], {2.0})


@pytest.mark.parametrize("collator", [None, torch.utils.data.default_collate])
def test_columns_that_a_plain_module_cannot_take_are_left_out_after_the_users_collator(collator):
    data = [{"x": torch.tensor(row["x"]), "label": row["labels"], "name": "a"} for row in ROWS]
    seen = []
    noting = collator and (lambda rows: seen.extend(rows[0]) or collator(rows))
    given = {"train_dataset": data, "data_collator": noting}
    assert build(Regression(), given=given).train().global_step == 6
    assert set(seen) == ({"x", "label", "name"} if collator else set())
    with pytest.raises(TypeError, match="unexpected keyword argument 'name'"):
        build(Regression(), given=given, remove_unused_columns=False).train()


def test_step_hooks_get_the_batch_the_loss_and_the_outputs():
    seen = []

    class Watch(orchestra.TrainerCallback):
        def on_step_begin(self, args, state, control, **kwargs):
            assert (kwargs["loss"], kwargs["outputs"]) == (None, None)
            seen.append(kwargs["batch"])

        def on_substep_end(self, args, state, control, batch, loss, outputs, **kwargs):
            assert batch is seen[-1]
            assert loss == squared(outputs["logits"], batch["labels"]).item()

        def on_step_end(self, args, state, control, batch, loss, outputs, **kwargs):
            assert batch is not seen[-1]
            assert len(outputs["logits"]) == len(batch["x"])
            seen[-1] = loss

        def on_epoch_end(self, args, state, control, **kwargs):
            assert "batch" not in kwargs

    trainer = build(Regression(), given={"callbacks": [Watch()]})
    trainer.train()
    assert seen == [log["loss"] for log in trainer.state.log_history[:-1]]


class OnlyTheModel(orchestra.TrainerCallback):
    def on_step_end(self, args, state, control, model):
        assert isinstance(model, Regression)


class UnderDecorators(orchestra.TrainerCallback):
    @torch.no_grad()
    @torch.autocast("cpu")
    @contextlib.contextmanager(lambda: (yield))()
    def on_step_end(self, args, state, control, model):
        assert isinstance(model, Regression)
        assert not torch.is_grad_enabled()


class OwnFlow(orchestra.DefaultFlowCallback):
    @functools.wraps(orchestra.DefaultFlowCallback.on_step_end)
    def on_step_end(self, args, state, control, **kwargs):
        assert len(kwargs["outputs"]["logits"]) == len(kwargs["batch"]["x"])
        assert type(kwargs["loss"]) is float
        return super().on_step_end(args, state, control, **kwargs)


@pytest.mark.parametrize(
    ("callback", "are_kept"),
    [
        (OnlyTheModel, False),
        (UnderDecorators, False),
        (orchestra.ProgressCallback, False),
        (OwnFlow, True),
    ],
)
def test_outputs_are_kept_only_for_a_hook_that_takes_them(callback, are_kept):
    class Noting(orchestra.TrainerCallback):
        def on_step_end(self, args, state, control):
            kept.append(logits[-1]() is not None)

    kept, logits, model = [], [], Regression()
    model.register_forward_hook(lambda _, __, result: logits.append(weakref.ref(result["logits"])))
    build(model, given={"callbacks": [callback, Noting]}).train()
    assert kept == [are_kept] * 6


def test_a_loss_that_cannot_return_outputs_trains_beside_a_hook_that_takes_them():
    class OnlyALoss(orchestra.Trainer):
        def compute_loss(self, model, inputs):
            return squared(model(inputs["x"]), inputs["labels"])

    seen = []
    hook = on("on_step_end", lambda *_, outputs, **__: seen.append(outputs))
    build(Outputs(), OnlyALoss, given={"callbacks": [hook]}).train()
    assert seen == [None] * 6


def test_an_override_of_log_sees_every_log_and_a_step_can_log():
    class Chatty(orchestra.Trainer):
        def training_step(self, model, inputs, num_items_in_batch=None):
            self.log({"rows": len(inputs["x"])})
            return super().training_step(model, inputs)

        def log(self, logs, start_time=None):
            super().log({**logs, "mine": 1}, start_time)

    chatty, usual = build(Regression(), Chatty), build(Regression(), folder="usual")
    for trainer in (chatty, usual):
        trainer.train()
        trainer.evaluate()
    history = chatty.state.log_history
    assert all(log["mine"] for log in history)
    assert sum("rows" in log for log in history) == 12
    losses = [
        [log["loss"] for log in t.state.log_history if "loss" in log] for t in (chatty, usual)
    ]
    np.testing.assert_allclose(*losses, rtol=1e-6)
    assert Run("run").metrics() == history[:-1]


def test_each_of_several_evaluation_sets_has_its_prefix_and_one_decides_the_best():
    sets = {"small": rows(2), "large": ds.GeneratorDataset(rows(9))}
    trainer = make_trainer(
        trainer={"eval_dataset": sets},
        eval_strategy="epoch",
        save_strategy="epoch",
        metric_for_best_model="large_loss",
    )
    trainer.train()
    metrics = trainer.evaluate()
    assert metrics["eval_small_loss"] == trainer.evaluate("small")["eval_loss"]
    assert metrics["eval_large_loss"] == pytest.approx(
        trainer.evaluate({"b": rows(9)})["eval_b_loss"]
    )
    losses = [log.get("eval_large_loss", np.inf) for log in Run("run").metrics()]
    assert trainer.state.best_metric == min(losses)
    with pytest.raises(KeyError, match="Did you mean 'large'"):
        trainer.evaluate("larg")


@pytest.mark.parametrize(
    ("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)]
)
def test_mixed_precision_is_for_the_model_alone(precision, dtype):
    seen = set()

    class Noting(Outputs):
        def forward(self, x):
            seen.add(("inside", (outputs := super().forward(x)).dtype))
            return outputs

    class Checking(OwnLoss):
        def compute_loss(self, model, inputs, return_outputs=False):
            outputs = model(inputs["x"])
            seen.add(("outside", (outputs[None] @ outputs).dtype))
            return super().compute_loss(model, inputs, return_outputs)

    mixed = build(Noting(), Checking, max_steps=30, **{precision: True})
    mixed.train()
    assert seen == {("inside", dtype), ("outside", torch.float32)}
    assert mixed.model.weight.dtype == torch.float32
    assert "forward" not in vars(mixed.model)
    full = build(Regression(), folder="full", max_steps=30)
    full.train()
    assert mixed.evaluate()["eval_loss"] == pytest.approx(full.evaluate()["eval_loss"], rel=0.1)


@pytest.mark.parametrize("max_grad_norm", [0, 1.0])
def test_fp16_leaves_out_steps_that_overflow_and_resumes_with_its_scale(max_grad_norm):
    def trained(folder, *callbacks):
        data = [{**row, "labels": 20.0} for row in ROWS]
        given = {"train_dataset": data, "callbacks": callbacks}
        settings = {"max_steps": 12, "save_steps": 3, "max_grad_norm": max_grad_norm}
        trainer = build(Regression(), folder=folder, given=given, fp16=True, **settings)
        trainer.train("auto")
        return trainer

    with pytest.raises(Crash):
        trained("broken", CrashAt(4))
    resumed, unbroken = trained("broken"), trained("unbroken")
    logs = unbroken.state.log_history[:-1]
    overflowed = [log for log in logs if not np.isfinite(log["grad_norm"])]
    assert 3 < len(overflowed) < 12
    assert {log["learning_rate"] for log in overflowed} == {0.1}
    assert 10 < logs[-1]["grad_norm"] < 100
    assert list(Run("broken").events()) == list(Run("unbroken").events())
    assert resumed.model.weight.equal(unbroken.model.weight)


@pytest.mark.parametrize("by_user", [False, True])
def test_a_compiled_model_trains_alike_and_saves_its_own_names(by_user):
    compiled = []

    def counting(graph, inputs):
        compiled.append(graph)
        return graph

    torch.compiler.reset()
    if by_user:
        trainer = build(torch.compile(Regression(), backend=counting))
    else:
        torch._dynamo.register_backend(counting, name="counting")
        trainer = build(Regression(), torch_compile_backend="counting")
    np.testing.assert_allclose(
        results(trainer), results(build(Regression(), folder="usual")), rtol=1e-5
    )
    trainer.save_model("saved")
    assert compiled
    assert set(load_file("saved/model.safetensors")) == {"weight", "bias"}
    assert set(load_file("run/checkpoint-6/model.safetensors")) == {"weight", "bias"}


class Stamped:
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return {"x": np.array([os.getpid(), 1.0]), "labels": 0.0}


def test_dataloader_workers_read_rows_run_maps_and_collate():
    def collate(rows):
        return {"x": np.array([[row["x"][0], os.getpid()] for row in rows]), "labels": np.zeros(2)}

    pipeline = ds.GeneratorDataset(rows(8)).map(lambda x: np.array([os.getpid(), 1.0]))
    for data in (Stamped(), pipeline):
        parts = {"train_dataset": data, "data_collator": collate}
        for workers in (0, 1):
            batches = make_trainer(
                trainer=parts, dataloader_num_workers=workers
            ).get_train_dataloader()
            places = {pid for batch in batches for pid in batch["x"].flat}
            assert (os.getpid() in places) == (workers == 0)


@pytest.mark.parametrize("greater_is_better", [False, True])
def test_reduce_on_plateau_has_torchs_rule_and_resumes(greater_is_better):
    values = np.random.default_rng(0).random(15).tolist()
    settings = {"factor": 0.5, "patience": 1, "cooldown": 1, "min_lr": 0.02, "threshold": 0.1}
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.1)
    mode = "max" if greater_is_better else "min"
    theirs, expected = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, mode, **settings), []
    for value in values:
        expected.append(optimizer.param_groups[0]["lr"])
        theirs.step(value)

    def trained(*callbacks):
        trainer = make_trainer(
            callbacks=callbacks,
            lr_scheduler_type="reduce_lr_on_plateau",
            lr_scheduler_kwargs=settings,
            metric_for_best_model="score",
            greater_is_better=greater_is_better,
            eval_strategy="steps",
            logging_steps=1,
            save_steps=2,
        )
        scripted_metric(trainer, values).train("auto")
        return [log["learning_rate"] for log in trainer.state.log_history if "loss" in log]

    with pytest.raises(Crash):
        trained(CrashAt(7))
    assert trained() == expected
    assert expected[-1] == 0.02


def test_dicts_among_outputs_and_labels_are_gathered():
    class Boxes(Outputs):
        def forward(self, x, labels):
            return {"loss": x.sum(), "logits": x}

    def collate(rows):
        labels = [{"boxes": torch.ones(int(row["labels"]), 4)} for row in rows]
        return {"x": torch.tensor([row["x"] for row in rows]), "labels": labels}

    given = {
        "data_collator": collate,
        "preprocess_logits_for_metrics": lambda logits, labels: {"first": logits[:, 0]},
    }
    output = build(Boxes(), given=given, per_device_eval_batch_size=3).predict(ROWS)
    assert output.predictions["first"].shape == (7,)
    assert [len(row["boxes"]) for row in output.label_ids] == [row["labels"] for row in ROWS]


def assigning(**arguments):
    trainer = make_trainer()
    vars(trainer.args).update(arguments)
    return trainer


@pytest.mark.parametrize(
    ("make", "error", "text"),
    [
        (lambda: make_trainer(bf16=True), ValueError, "bf16 is for a torch model"),
        (lambda: make_trainer(trainer={"compute_loss_func": abs}), ValueError, "for a torch model"),
        (lambda: make_trainer(trainer={"tokenizer": None}), TypeError, "Use processing_class"),
        (lambda: make_trainer(optim="rmsprop").train(), ValueError, "no optim='rmsprop'"),
        (lambda: make_trainer(optim="lion_8bit"), ValueError, r"optimizers=\(optimizer"),
        (lambda: make_trainer(bf16=True, fp16=True), ValueError, "Choose one"),
        (lambda: make_trainer(warmup_steps=2, warmup_ratio=0.1), ValueError, "Choose one"),
        (lambda: make_trainer(lr_scheduler_kwargs={"power": 2}), ValueError, "linear takes none"),
        (lambda: make_trainer(lr_scheduler_type="cosine_with_min_lr"), ValueError, "min_lr_rate"),
        (
            lambda: make_trainer(lr_scheduler_type="reduce_lr_on_plateau"),
            ValueError,
            "eval_strategy",
        ),
        (lambda: make_trainer(label_names="labels"), TypeError, "a list of names"),
        (lambda: make_trainer(evaluation_strategy="epoch"), TypeError, "Use eval_strategy"),
        (
            lambda: build(Regression(), gradient_checkpointing=True),
            ValueError,
            "torch.utils.checkpoint",
        ),
        (lambda: make_trainer().evaluate(None, None), TypeError, "no ignore_keys"),
        (
            lambda: assigning(label_smoothing_factor=0.1).train(),
            TypeError,
            "was assigned.*compute_loss_func",
        ),
        (
            lambda: build(
                Regression(), type("Mine", (orchestra.Trainer,), {"_prepare_inputs": abs})
            ),
            TypeError,
            "Mine overrides _prepare_inputs",
        ),
        (lambda: build(Outputs()).train(), ValueError, "compute_loss_func"),
        (
            lambda: build(
                Regression(), type("Mine", (orchestra.Trainer,), {"create_optimizer": abs})
            ),
            TypeError,
            "Mine overrides create_optimizer, which Orchestra never calls",
        ),
        (
            lambda: build(
                Regression(), type("Mine", (orchestra.Trainer,), {"training_step": lambda *_: None})
            ).train(),
            TypeError,
            "training_step must return",
        ),
    ],
)
def test_what_would_be_ignored_or_cannot_work_is_refused_by_name(make, error, text):
    with pytest.raises(error, match=text):
        make()


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
class TestOnAGpu:
    @pytest.mark.parametrize("use_cpu", [False, True])
    def test_the_model_goes_there_unless_use_cpu(self, use_cpu):
        trainer = build(Regression(), use_cpu=use_cpu, eval_accumulation_steps=2)
        expected = results(build(Regression(), folder="cpu", use_cpu=True))
        np.testing.assert_allclose(results(trainer), expected, rtol=1e-3)
        assert trainer.model.weight.is_cuda != use_cpu

    def test_copying_ahead_and_not_waiting_for_the_loss_change_nothing(self):
        wait = on("on_step_end", lambda *_, loss, **__: None)
        build(
            Regression(), folder="plain", given={"callbacks": [wait]}, dataloader_pin_memory=False
        ).train()
        build(Regression()).train()
        assert list(Run("run").events()) == list(Run("plain").events())

    def test_a_step_waits_neither_for_the_device_nor_for_its_own_loss(self, monkeypatch):
        waits, synchronize = [], torch.cuda.Event.synchronize
        monkeypatch.setattr(torch.cuda.Event, "synchronize", lambda e: waits.append(synchronize(e)))

        class Forbid(orchestra.TrainerCallback):
            def on_step_end(self, args, state, control):
                torch.cuda.set_sync_debug_mode("error" if 2 <= state.global_step < 5 else "default")
                # A step has the losses of two batches, and a norm.
                assert len(waits) <= 3 * (state.global_step - 1)

        given = {"callbacks": [Forbid()]}
        trainer = build(Regression(), given=given, logging_strategy="no", save_strategy="no")
        try:
            assert trainer.train().global_step == 6
        finally:
            torch.cuda.set_sync_debug_mode("default")
