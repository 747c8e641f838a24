"""Tiny Transformers models from a config, a tokenizer made on the spot, and rows for them."""

import numpy as np
import peft
import tokenizers
import torch
import transformers

import orchestra

WORDS = ["[PAD]", "[UNK]", "[MASK]", *(f"w{number}" for number in range(29))]
_SIZES = {
    "vocab_size": len(WORDS),
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "pad_token_id": 0,
}


def tokenizer():
    vocabulary = {word: number for number, word in enumerate(WORDS)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "[UNK]"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="[PAD]", unk_token="[UNK]", mask_token="[MASK]"
    )


def bert(head=transformers.BertForSequenceClassification, dropout=0.0):
    torch.manual_seed(0)
    dropouts = {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
    return head(transformers.BertConfig(intermediate_size=16, **_SIZES, **dropouts))


def gpt2(dropout=0.0):
    torch.manual_seed(0)
    dropouts = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
    config = transformers.GPT2Config(bos_token_id=1, eos_token_id=1, **_SIZES, **dropouts)
    return transformers.GPT2LMHeadModel(config)


def llama():
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(intermediate_size=16, **_SIZES))


def t5():
    torch.manual_seed(0)
    config = transformers.T5Config(
        d_kv=8, d_ff=16, dropout_rate=0.0, decoder_start_token_id=0, **_SIZES
    )
    return transformers.T5ForConditionalGeneration(config)


def with_lora(model, **settings):
    torch.manual_seed(1)
    is_gpt2 = isinstance(model, transformers.GPT2LMHeadModel)
    task = "CAUSAL_LM" if model.can_generate() else "SEQ_CLS"
    config = peft.LoraConfig(r=2, task_type=task, fan_in_fan_out=is_gpt2, **settings)
    return peft.get_peft_model(model, config)


def sentences(count):
    """Rows of several lengths, with a column of text and a label, as a tokenised dataset has."""
    rng = np.random.default_rng(0)
    texts = [" ".join(rng.choice(WORDS[3:], rng.integers(3, 9))) for _ in range(count)]
    encode = tokenizer()
    return [{"text": text, "label": int("w1" in text), **encode(text)} for text in texts]


def completions(count):
    """Rows in which a prompt of any length carries no loss."""
    rows = []
    for number, row in enumerate(sentences(count)):
        ids, prompt = row["input_ids"], number % 3
        rows.append({"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]})
    return rows


def pad_labels_too():
    return transformers.DataCollatorForSeq2Seq(tokenizer())


def trainer_for(model, rows, folder="run", *, trainer=None, cls=orchestra.Trainer, **arguments):
    defaults = {"per_device_train_batch_size": 4, "learning_rate": 1e-2, "disable_tqdm": True}
    args = orchestra.TrainingArguments(folder, **{**defaults, "max_steps": 4, **arguments})
    parts = {"train_dataset": rows, "eval_dataset": rows, "processing_class": tokenizer()}
    return cls(model, args, **{**parts, **(trainer or {})})


def same_weights(one, other):
    first, second = one.state_dict(), other.state_dict()
    return first.keys() == second.keys() and all(first[n].equal(second[n]) for n in first)
