"""Checkpoints of Transformers and PEFT models resume exactly, and open with `from_pretrained`."""

import os
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import orchestra
from orchestra import Run
from tests.pretrained import parts
from tests.pretrained.parts import same_weights, trainer_for
from tests.support.toys import Crash, CrashAt, on

IDS = torch.tensor([[3, 4, 5, 6]])


def language_trainer(model, folder="run", callbacks=(), **arguments):
    given = {"data_collator": parts.pad_labels_too(), "callbacks": callbacks}
    return trainer_for(model, parts.completions(12), folder, trainer=given, **arguments)


def logits(model):
    with torch.no_grad():
        return model.eval()(input_ids=IDS, labels=IDS).logits


@pytest.mark.parametrize(
    "build",
    [parts.gpt2, parts.t5, lambda: parts.bert(transformers.BertForMaskedLM)],
    ids=["gpt2", "t5", "bert"],
)
@pytest.mark.parametrize("folder", ["run/checkpoint-4", "saved"])
def test_from_pretrained_opens_it_with_its_weights_tied_and_its_tokenizer(build, folder):
    trainer = language_trainer(build())
    trainer.train()
    trainer.save_model("saved")

    loaded, report = type(trainer.model).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    assert same_weights(loaded, trainer.model)
    assert loaded.get_output_embeddings().weight is loaded.get_input_embeddings().weight
    assert loaded.config.architectures == [type(loaded).__name__]
    assert transformers.AutoTokenizer.from_pretrained(folder)("w0 w2")["input_ids"] == [3, 5]
    assert not [name for name in os.listdir(folder) if name.endswith((".bin", ".pt", ".pth"))]


@pytest.mark.parametrize("folder", ["run/checkpoint-4", "run"])
def test_an_adapter_is_saved_without_the_frozen_weights_and_opens_in_each_way(folder):
    parts.gpt2().save_pretrained("base")
    trainer = language_trainer(
        parts.with_lora(transformers.GPT2LMHeadModel.from_pretrained("base"))
    )
    trainer.train()
    trainer.save_model()

    names = [name for file in Path(folder).glob("*model.safetensors") for name in load_file(file)]
    assert names
    assert len({file.stat().st_mode for file in Path(folder).glob("adapter_*")}) == 1
    assert all("lora_" in name for name in names)
    assert not logits(trainer.model).equal(logits(parts.gpt2()))
    for loaded in (
        peft.PeftModel.from_pretrained(parts.gpt2(), folder),
        peft.AutoPeftModelForCausalLM.from_pretrained(folder),
        transformers.AutoModelForCausalLM.from_pretrained(folder),
    ):
        assert logits(loaded).equal(logits(trainer.model))


def thaw_for_one_step(state, control, model, **_):
    model.get_input_embeddings().weight.requires_grad_(state.global_step == 1)


@pytest.mark.parametrize(
    ("build", "arguments", "callbacks"),
    [
        (lambda: parts.gpt2(0.3), {}, []),
        (lambda: parts.gpt2(0.3), {"gradient_checkpointing": True, "bf16": True}, []),
        (lambda: parts.gpt2(0.3), {"dataloader_num_workers": 2, "fp16": True}, []),
        (lambda: parts.with_lora(parts.gpt2(0.3)), {"gradient_checkpointing": True}, []),
        (lambda: parts.with_lora(parts.llama()), {}, [on("on_step_begin", thaw_for_one_step)]),
    ],
    ids=["gpt2", "bf16, checkpointing", "fp16, workers", "lora", "thawed"],
)
def test_a_resume_is_exact(build, arguments, callbacks):
    def trained(folder, *more):
        best = {"eval_strategy": "steps", "eval_steps": 3, "load_best_model_at_end": True}
        settings = {"max_steps": 7, "save_steps": 3, "gradient_accumulation_steps": 2, **best}
        trainer = language_trainer(build(), folder, [*callbacks, *more], **settings, **arguments)
        trainer.train("auto")
        return trainer.model

    with pytest.raises(Crash):
        trained("broken", CrashAt(5))
    assert same_weights(trained("broken"), trained("unbroken"))
    assert list(Run("broken").events()) == list(Run("unbroken").events())


@pytest.mark.parametrize("workers", [0, 1, 3])
def test_a_collator_that_masks_at_random_gives_the_same_under_any_workers_and_resume(workers):
    def trained(folder, count, *callbacks):
        collator = transformers.DataCollatorForLanguageModeling(
            parts.tokenizer(), mlm_probability=0.5
        )
        rows = [{"input_ids": row["input_ids"]} for row in parts.sentences(14)]
        trainer = trainer_for(
            parts.bert(transformers.BertForMaskedLM),
            rows,
            folder,
            trainer={"data_collator": collator, "callbacks": callbacks},
            max_steps=7,
            save_steps=2,
            dataloader_num_workers=count,
        )
        trainer.train("auto")
        return trainer.model

    with pytest.raises(Crash):
        trained("broken", workers, CrashAt(3))
    assert same_weights(trained("broken", 2 * (not workers)), trained("unbroken", 0))


def test_a_resumed_model_still_returns_its_hidden_states():
    class Regularized(orchestra.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, **kwargs):
            outputs = model(**inputs, output_hidden_states=True)
            return outputs.loss + sum(each.abs().mean() for each in outputs.hidden_states)

    def trained(folder, *callbacks):
        trainer = language_trainer(parts.llama(), folder, callbacks, cls=Regularized, save_steps=2)
        trainer.train("auto")
        return trainer.model

    with pytest.raises(Crash):
        trained("broken", CrashAt(3))
    assert same_weights(trained("broken"), trained("unbroken"))


def test_a_best_adapter_from_before_a_thaw_is_warned_of(warnings_logged):
    best = {"eval_strategy": "steps", "eval_steps": 1, "save_steps": 1, "greater_is_better": True}
    thaw = [on("on_step_begin", thaw_for_one_step)]
    model = parts.with_lora(parts.llama())
    language_trainer(model, callbacks=thaw, load_best_model_at_end=True, **best).train()
    [warning] = warnings_logged()
    assert "checkpoint-1 lacks base_model.model.model.embed_tokens.weight" in warning


def test_another_base_model_is_warned_of(warnings_logged):
    language_trainer(parts.with_lora(parts.llama())).train()
    language_trainer(parts.with_lora(parts.llama())).train("auto")
    assert warnings_logged() == []
    other = parts.llama()
    other.lm_head.weight.data += 1
    language_trainer(parts.with_lora(other)).train("auto")
    [warning] = warnings_logged()
    assert "The frozen weights differ" in warning


def test_another_adapter_is_refused():
    language_trainer(parts.with_lora(parts.llama())).train()
    other = parts.with_lora(parts.llama(), target_modules=["k_proj"])
    with pytest.raises(orchestra.ResumeError, match=r"it lacks .*k_proj.lora_A"):
        language_trainer(other).train("auto")


def test_a_classifier_head_that_peft_trains_is_kept():
    trainer = trainer_for(parts.with_lora(parts.bert()), parts.sentences(12))
    trainer.train()
    loaded = peft.PeftModel.from_pretrained(parts.bert(), "run/checkpoint-4").eval()
    assert loaded(input_ids=IDS).logits.equal(trainer.model.eval()(input_ids=IDS).logits)


def test_gradient_checkpointing_runs_layers_again_and_changes_no_weight():
    def trained(checkpointing):
        model, calls = parts.with_lora(parts.gpt2(0.3)), []
        model.get_base_model().transformer.h[0].mlp.register_forward_pre_hook(
            lambda *_: calls.append(1)
        )
        language_trainer(model, gradient_checkpointing=checkpointing).train()
        return model, len(calls)

    (plain, calls), (checkpointed, more_calls) = trained(False), trained(True)
    assert (calls, more_calls) == (4, 8)
    assert same_weights(plain, checkpointed)


def test_saving_again_keeps_the_users_model_card():
    trainer = language_trainer(parts.with_lora(parts.llama()))
    trainer.save_model("saved")
    Path("saved/README.md").write_text("mine")
    trainer.save_model("saved")
    assert Path("saved/README.md").read_text() == "mine"
    assert not list(Path("saved").glob(".*"))
