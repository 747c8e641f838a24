"""A false alarm is a fault: jobs on real architectures resume exactly, and without a word."""

import peft
import pytest
import torch
import transformers

from orchestra import EarlyStoppingCallback
from tests.drift.jobs import assert_resumes_exactly, trainer_of
from tests.pretrained import parts
from tests.support.toys import on

EVALUATED = {"eval_strategy": "steps", "eval_steps": 5}
SIZES = {"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
SIZES |= {"intermediate_size": 16, "pad_token_id": 0}


def text_job(folder, model, rows, collator=None, callbacks=(), **arguments):
    return trainer_of(
        folder,
        model,
        train_dataset=rows,
        eval_dataset=rows[:8],
        data_collator=collator,
        processing_class=parts.tokenizer(),
        callbacks=list(callbacks),
        arguments={"learning_rate": 0.01, **arguments},
    )


def causal(folder, model, **arguments):
    return text_job(folder, model, parts.completions(20), parts.pad_labels_too(), **arguments)


def decoder(kind, **settings):
    config = transformers.AutoConfig.for_model(kind, **SIZES, num_key_value_heads=2, **settings)
    return transformers.AutoModelForCausalLM.from_config(config)


def masked(folder, **settings):
    collator = transformers.DataCollatorForLanguageModeling(
        parts.tokenizer(), mlm_probability=0.5, **settings
    )
    rows = [{"input_ids": row["input_ids"]} for row in parts.sentences(20)]
    model = parts.bert(transformers.BertForMaskedLM, 0.1)
    return text_job(folder, model, rows, collator, **EVALUATED)


def images(folder, model):
    rows = [{"pixel_values": torch.randn(3, 8, 8), "labels": n % 2} for n in range(20)]
    return trainer_of(folder, model, train_dataset=rows)


def resnet():
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1])
    return transformers.ResNetForImageClassification(config)


def vit():
    config = transformers.ViTConfig(image_size=8, patch_size=4, **SIZES)
    return transformers.ViTForImageClassification(config)


JOBS = {
    "BERT with early stopping": lambda folder: text_job(
        folder,
        parts.bert(dropout=0.1),
        parts.sentences(20),
        callbacks=[EarlyStoppingCallback(5)],
        load_best_model_at_end=True,
        eval_strategy="steps",
        eval_steps=1,
    ),
    "BERT with LoRA": lambda folder: text_job(
        folder, parts.with_lora(parts.bert(dropout=0.1)), parts.sentences(20), **EVALUATED
    ),
    "masked BERT": masked,
    "masked BERT with a seeded collator": lambda folder: masked(folder, seed=3),
    "GPT-2 with trackers": lambda folder: causal(
        folder, parts.gpt2(0.1), report_to=["tensorboard", "csv"]
    ),
    "GPT-2 with accumulation": lambda folder: causal(
        folder, parts.gpt2(0.1), gradient_accumulation_steps=2, save_async=True
    ),
    "Llama with checkpointing": lambda folder: causal(
        folder, parts.llama(), gradient_checkpointing=True, **EVALUATED
    ),
    "Llama in bfloat16": lambda folder: causal(folder, parts.llama().bfloat16()),
    "Qwen2 under autocast": lambda folder: causal(folder, decoder("qwen2"), bf16=True),
    "Mixtral": lambda folder: causal(folder, decoder("mixtral", output_router_logits=True)),
    "T5": lambda folder: causal(folder, parts.t5(), **EVALUATED),
    "ResNet": lambda folder: images(folder, resnet()),
    "ViT": lambda folder: images(folder, vit()),
}


@pytest.mark.parametrize("job", JOBS)
def test_a_job_on_a_real_architecture(warnings_logged, job):
    assert_resumes_exactly(JOBS[job], warnings_logged, crashes=(8,))


ATTENTION = {"target_modules": ["q_proj", "v_proj"]}
METHODS = {
    "DoRA": lambda: peft.LoraConfig(r=2, use_dora=True, lora_dropout=0.1),
    "PiSSA": lambda: peft.LoraConfig(r=2, init_lora_weights="pissa"),
    "IA3": peft.IA3Config,
    "LoHa": lambda: peft.LoHaConfig(r=2, module_dropout=0.2, **ATTENTION),
    "LoKr": lambda: peft.LoKrConfig(r=2, **ATTENTION),
    "VeRA": lambda: peft.VeraConfig(r=2, **ATTENTION),
    "OFT": lambda: peft.OFTConfig(oft_block_size=4, **ATTENTION),
    "prefixes": lambda: peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
    "prompts": lambda: peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
}


@pytest.mark.parametrize("method", METHODS)
def test_a_method_of_peft(warnings_logged, method):
    def build(folder):
        return causal(folder, peft.get_peft_model(parts.llama(), METHODS[method]()))

    assert_resumes_exactly(build, warnings_logged, crashes=(8,))


def test_adalora_whose_allocator_keeps_scores_outside_the_model(warnings_logged):
    def allocate(state, control, model, **_):
        model.base_model.update_and_allocate(state.global_step)

    def build(folder):
        config = peft.AdaLoraConfig(
            task_type="CAUSAL_LM", init_r=4, target_r=2, tinit=2, tfinal=2, total_step=12
        )
        model = peft.get_peft_model(parts.llama(), config)
        return causal(folder, model, callbacks=[on("on_optimizer_step", allocate)])

    assert_resumes_exactly(build, warnings_logged)


def test_an_adapter_that_is_merged_into_the_frozen_base(warnings_logged, tmp_path):
    def merge(state, control, model, **_):
        for layer in model.modules() if state.global_step == 4 else ():
            if isinstance(layer, peft.tuners.lora.Linear):
                layer.base_layer.weight.data += layer.get_delta_weight("default")
                layer.lora_B["default"].weight.data.zero_()

    def build(folder):
        model = parts.with_lora(parts.llama())
        return causal(folder, model, callbacks=[on("on_step_end", merge)], save_steps=3)

    assert_resumes_exactly(build, warnings_logged, crashes=(8,))

    before, after = (tmp_path / f"run/checkpoint-{step}/model.safetensors" for step in (3, 6))
    assert b"q_proj.base_layer" not in before.read_bytes()
    assert b"q_proj.base_layer" in after.read_bytes()
    assert b"k_proj" not in after.read_bytes()
