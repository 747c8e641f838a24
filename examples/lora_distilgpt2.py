"""Fine-tunes distilgpt2 with LoRA on Python's own documentation.

Kill it whenever you like, and run it again. It needs `pip install transformers peft`, and takes a
few minutes on two cores.
"""

import argparse
from pydoc_data.topics import topics

import numpy as np
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import orchestra
import orchestra.dataset as ds


def packed(texts, tokenizer, length):
    """Return the texts' tokens, joined end to end and cut into rows of *length*."""

    def tokenize(text):
        return np.array([*tokenizer.encode(text.item(), verbose=False), tokenizer.eos_token_id])

    rows = texts.map(tokenize, output_columns="input_ids").pack(length)
    return rows.map(lambda ids: (ids, ids), output_columns=["input_ids", "labels"])


def main(model_name, folder, steps, length):
    orchestra.set_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(model_name)
    lora = LoraConfig(task_type="CAUSAL_LM", r=8, lora_dropout=0.05, fan_in_fan_out=True)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(model_name), lora)

    # Some topics repeat others, and a repeat must not land on both sides of the split.
    paragraphs = sorted({part for text in topics.values() for part in text.split("\n\n")})
    train, held_out = ds.GeneratorDataset(paragraphs, "text").split([0.97, 0.03])
    trainer = orchestra.Trainer(
        model,
        orchestra.TrainingArguments(
            folder,
            max_steps=steps,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            learning_rate=2e-3,
            lr_scheduler_type="cosine",
            warmup_ratio=0.1,
            logging_steps=0.1,
            eval_strategy="steps",
            eval_steps=0.5,
            eval_on_start=True,
            save_steps=0.2,
            save_total_limit=2,
            disable_tqdm=True,
        ),
        train_dataset=packed(train, tokenizer, length).shuffle(64),
        eval_dataset=packed(held_out, tokenizer, length),
        processing_class=tokenizer,
    )
    trainer.train(resume_from_checkpoint="auto")
    trainer.save_model(f"{folder}/final")

    tuned = AutoPeftModelForCausalLM.from_pretrained(f"{folder}/final")
    prompt = tokenizer("The with statement", return_tensors="pt")
    [tokens] = tuned.generate(**prompt, max_new_tokens=24, pad_token_id=tokenizer.eos_token_id)
    print(repr(tokenizer.decode(tokens)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", dest="model_name", default="distilbert/distilgpt2")
    parser.add_argument("--folder", default="runs/lora")
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--length", type=int, default=64)
    main(**vars(parser.parse_args()))
