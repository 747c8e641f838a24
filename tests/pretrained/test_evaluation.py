"""Losses and outputs that are the same however the rows are batched."""

import dataclasses

import numpy as np
import pytest
import torch
import transformers
from torch import nn

from tests.drift.jobs import Net, table, trainer_of
from tests.pretrained.parts import bert, gpt2, llama, pad_labels_too, sentences, trainer_for


def uneven_completions(counts):
    ids = np.random.default_rng(0).integers(3, 30, (len(counts), 16)).tolist()
    return [
        {"input_ids": row, "labels": [-100] * (16 - count) + row[16 - count :]}
        for row, count in zip(ids, counts, strict=True)
    ]


@pytest.mark.parametrize("batch_size", [1, 3, 8])
@pytest.mark.parametrize("counts", [[1, 15] * 4, [0, 0, 0, 1, 15, 2, 0, 7]])
def test_the_evaluation_loss_is_that_of_one_batch_with_all_the_tokens(batch_size, counts):
    model, rows = llama(), uneven_completions(counts)
    expected = model.eval()(**pad_labels_too()(rows)).loss.item()
    trainer = trainer_for(model, rows, per_device_eval_batch_size=batch_size)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(expected, rel=1e-6)
    assert trainer.predict(rows).metrics["test_loss"] == pytest.approx(expected, rel=1e-6)


def test_without_any_token_that_counts_there_is_no_loss_that_could_be_the_best():
    trainer = trainer_for(llama(), uneven_completions([0, 0]))
    assert np.isnan(trainer.evaluate()["eval_loss"])


def test_attentions_of_dynamically_padded_batches_are_padded_along_both_axes():
    config = bert().config
    config._attn_implementation = "eager"
    config.output_attentions = config.output_hidden_states = True
    model, rows = transformers.BertForSequenceClassification(config).eval(), sentences(7)
    trainer = trainer_for(model, rows, per_device_eval_batch_size=1)
    logits, hidden_states, attentions = trainer.predict(rows).predictions

    longest = max(len(row["input_ids"]) for row in rows)
    assert logits.shape == (7, 2)
    assert [each.shape for each in hidden_states] == [(7, longest, 16)] * 3
    assert [each.shape for each in attentions] == [(7, 2, longest, longest)] * 2
    for number, row in enumerate(rows):
        length = len(row["input_ids"])
        expected = np.full((2, longest, longest), -100.0)
        own = model(torch.tensor([row["input_ids"]])).attentions[1][0]
        expected[:, :length, :length] = own.detach()
        np.testing.assert_allclose(attentions[1][number], expected, rtol=1e-5)


@dataclasses.dataclass
class Pair:
    left: torch.Tensor
    right: torch.Tensor | None


class Returning(nn.Module):
    def __init__(self, make):
        super().__init__()
        self.make = make

    def forward(self, n):
        return {"n": n, "other": self.make(n)}


def predicted(make, batch_size):
    arguments = {"per_device_eval_batch_size": batch_size}
    trainer = trainer_of("run", Returning(make), arguments=arguments)
    return trainer.predict([{"n": n} for n in (1, 2, 3, 1, 2)]).predictions


N = np.array([1, 2, 3, 1, 2])
RAGGED = np.where(np.arange(3) < N[:, None], np.arange(3), -100)
OUTPUTS = {
    "nested dicts": (lambda n: {"a": {"b": n, "c": (n, -n)}}, {"a": {"b": N, "c": (N, -N)}}),
    "a tuple with None": (lambda n: (None, n), (None, N)),
    "a list of layers": (lambda n: [n, -n], (N, -N)),
    "a dataclass": (lambda n: Pair(n, None), {"left": N, "right": None}),
    "an array": (lambda n: n.numpy() * 2, 2 * N),
    "a tensor for each row": (lambda n: [torch.arange(each) for each in n], RAGGED),
    "a list for each row": (lambda n: [list(range(each)) for each in n], RAGGED),
    "a text for each row": (lambda n: ["a" * each for each in n], ["a" * each for each in N]),
    "a sparse tensor": (lambda n: n.to_sparse(), N),
    "float8": (lambda n: n.to(torch.float8_e4m3fn), N),
    "a squeezed tensor": (lambda n: torch.stack([n, n], 1).squeeze(), np.stack([N, N], 1)),
}


@pytest.mark.parametrize("batch_size", [2, 4])
@pytest.mark.parametrize("kind", OUTPUTS)
def test_outputs_of_any_form_are_gathered(kind, batch_size):
    make, expected = OUTPUTS[kind]
    np.testing.assert_equal(predicted(make, batch_size), (N, expected))


def test_what_only_some_batches_return_is_padded_for_the_others():
    _, other = predicted(lambda n: {"all": n, **({"some": n} if 3 in n else {})}, 2)
    np.testing.assert_equal(other, {"all": N, "some": [-100, -100, 3, 1, -100]})


def test_an_output_without_rows_is_named_once(warnings_logged):
    np.testing.assert_equal(predicted(lambda n: object(), 2), N)
    [warning] = warnings_logged()
    assert "'other' is a object, which is left out" in warning


def test_outputs_that_cannot_be_joined_are_named():
    with pytest.raises(ValueError, match=r"outputs\[1\] cannot be joined.*2 items.*3 in another"):
        predicted(lambda n: (n,) * (2 + (3 in n)), 2)


@pytest.mark.parametrize(("steps", "warnings"), [(12, 1), (10, 0)])
def test_last_steps_that_the_best_model_discards_unevaluated_are_named(
    steps, warnings, warnings_logged
):
    best = {"load_best_model_at_end": True, "eval_strategy": "steps", "eval_steps": 5}
    trainer = trainer_of("run", Net(), arguments={**best, "max_steps": steps}, eval_dataset=table())
    trainer.train()
    assert [log["step"] for log in trainer.state.log_history if "eval_loss" in log] == [5, 10]
    assert len(warnings_logged()) == warnings
    assert all("step 10 of 12" in each and "divide 12" in each for each in warnings_logged())


def test_gpt2_reports_its_own_loss_once_it_has_a_loss_type():
    model, rows = gpt2(), uneven_completions([16, 3] * 2)
    model.loss_type = "ForCausalLM"
    expected = model.eval()(**pad_labels_too()(rows)).loss.item()
    trainer = trainer_for(model, rows, per_device_eval_batch_size=3)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(expected, rel=1e-6)
