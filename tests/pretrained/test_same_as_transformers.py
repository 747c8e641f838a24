"""The same weights, batches and arguments give the same losses as `transformers.Trainer`."""

import numpy as np
import pytest
import torch
import transformers

import orchestra
from tests.pretrained import parts

ARGUMENTS = {
    "max_steps": 50,
    "per_device_train_batch_size": 4,
    "learning_rate": 3e-3,
    "weight_decay": 0.1,
    "warmup_steps": 5,
    "logging_steps": 1,
    "save_strategy": "no",
    "disable_tqdm": True,
    "use_cpu": True,
}


class InOrder(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


def history(library, build, rows, given, arguments, subclass=lambda base: base):
    # Transformers weights evaluated batches by their rows, which is right only for a single one.
    size = {"per_device_eval_batch_size": 5 if library is orchestra else 13}
    trainer = subclass(library.Trainer)(
        model=build(),
        args=library.TrainingArguments("run", **{**ARGUMENTS, **size, **arguments}),
        train_dataset=InOrder(rows),
        eval_dataset=rows[:13],
        processing_class=parts.tokenizer(),
        **given,
    )
    trainer.train()
    trainer.evaluate()
    logs = trainer.state.log_history
    names = ("loss", "learning_rate", "grad_norm", "eval_loss", "eval_score")
    return {name: [log[name] for log in logs if name in log] for name in names}


def assert_same(build, rows, given=None, subclass=lambda base: base, **arguments):
    ours, theirs = (
        history(library, build, rows, given or {}, arguments, subclass)
        for library in (orchestra, transformers)
    )
    assert len(ours["loss"]) == arguments.get("max_steps", 50)
    assert ours["loss"][0] != ours["loss"][-1]
    for name, values in theirs.items():
        tolerance = 1e-4 if name == "grad_norm" else 1e-5
        np.testing.assert_allclose(ours[name], values, rtol=0, atol=tolerance, err_msg=name)


def test_a_classifier():
    def score(p):
        return {"score": float(p.predictions[np.arange(13), p.label_ids].mean())}

    assert_same(parts.bert, parts.sentences(64), {"compute_metrics": score})


def test_a_classifier_that_ignores_the_count_still_gets_the_mean_under_accumulation():
    """Transformers sums the batches' means for such a model, unless it is told otherwise."""

    def told():
        model = parts.bert()
        model.accepts_loss_kwargs = False
        return model

    rows, arguments = parts.sentences(64), {"gradient_accumulation_steps": 2}
    ours = history(orchestra, parts.bert, rows, {}, arguments)
    theirs = history(transformers, told, rows, {}, arguments)
    np.testing.assert_allclose(ours["loss"], theirs["loss"], rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    "build",
    [parts.gpt2, parts.llama, lambda: parts.with_lora(parts.llama())],
    ids=["gpt2", "llama", "lora"],
)
def test_a_causal_model_with_accumulation_and_ragged_labels(build):
    given = {"data_collator": parts.pad_labels_too()}
    assert_same(build, parts.completions(60), given, gradient_accumulation_steps=3)


def test_an_encoder_and_decoder():
    assert_same(
        parts.t5, parts.completions(60), {"data_collator": parts.pad_labels_too()}, max_steps=8
    )


def test_a_loss_function_that_divides_by_the_count():
    def smoothed(outputs, labels, num_items_in_batch):
        logits, labels = outputs.logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()
        total = torch.nn.functional.cross_entropy(
            logits, labels, reduction="sum", label_smoothing=0.1
        )
        return total / num_items_in_batch

    given = {"data_collator": parts.pad_labels_too(), "compute_loss_func": smoothed}
    assert_same(
        parts.llama, parts.completions(60), given, gradient_accumulation_steps=3, max_steps=8
    )


def doubling_the_loss(base):
    class Doubled(base):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
            return (2 * loss, outputs) if return_outputs else 2 * loss

    return Doubled


def reversing_the_rows(base):
    class Reversed(base):
        def training_step(self, model, inputs, num_items_in_batch=None):
            flipped = {name: value.flip(0) for name, value in inputs.items()}
            return super().training_step(model, flipped, num_items_in_batch)

    return Reversed


def with_its_own_backward(base):
    class Own(base):
        def training_step(self, model, inputs, num_items_in_batch=None):
            inputs = self._prepare_inputs(inputs)
            with self.compute_loss_context_manager():
                loss = self.compute_loss(model, inputs, num_items_in_batch=num_items_in_batch)
            self.accelerator.backward(loss)
            return loss.detach()

    return Own


@pytest.mark.parametrize("subclass", [doubling_the_loss, reversing_the_rows, with_its_own_backward])
def test_a_subclass(subclass):
    given = {"data_collator": parts.pad_labels_too()}
    rows = parts.completions(60)
    assert_same(parts.llama, rows, given, subclass, gradient_accumulation_steps=3, max_steps=8)


@pytest.mark.parametrize("optim", ["adamw_torch_fused", "sgd", "adagrad", "rmsprop"])
def test_an_optimiser(optim):
    assert_same(parts.bert, parts.sentences(32), optim=optim, max_steps=8, learning_rate=1e-3)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("constant_with_warmup", None),
        ("cosine", None),
        ("cosine", {"num_cycles": 1.5}),
        ("cosine_with_min_lr", {"min_lr": 0.1}),
        ("cosine_with_min_lr", {"min_lr_rate": 0.3}),
        ("cosine_with_restarts", {"num_cycles": 3}),
        ("polynomial", None),
        ("polynomial", {"power": 2.0, "lr_end": 0.01}),
        ("inverse_sqrt", None),
        ("inverse_sqrt", {"timescale": 7}),
    ],
)
def test_a_schedule(kind, settings):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.5)
    schedule = transformers.get_scheduler(kind, optimizer, 3, 23, settings)
    expected = []
    for _ in range(23):
        expected += schedule.get_last_lr()
        optimizer.step()
        schedule.step()

    args = orchestra.TrainingArguments(
        **{**ARGUMENTS, "max_steps": 23, "learning_rate": 0.5, "warmup_steps": 0},
        warmup_ratio=0.1,
        lr_scheduler_type=transformers.SchedulerType(kind),
        lr_scheduler_kwargs=settings,
    )
    model = orchestra.NumpyModel({}, lambda params, batch, rng: (0, {}))
    trainer = orchestra.Trainer(model, args, train_dataset=[{"x": 0}])
    trainer.train()
    rates = [log["learning_rate"] for log in trainer.state.log_history[:-1]]
    np.testing.assert_allclose(rates, expected, atol=1e-12)


def test_every_argument_of_transformers_is_taken_or_refused_with_an_alternative():
    ours = orchestra.TrainingArguments().to_dict()
    for name in transformers.TrainingArguments.__dataclass_fields__.keys() - ours.keys():
        with pytest.raises(TypeError, match=f"no argument '{name}'") as refusal:
            orchestra.TrainingArguments(**{name: None})
        assert "Did you mean" not in str(refusal.value)
        assert not str(refusal.value).endswith(f"'{name}'. Remove it.")
