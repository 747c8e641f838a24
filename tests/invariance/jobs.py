"""Jobs with all that can make a run depend on its ranks."""

import hashlib
import os
import random
from dataclasses import dataclass
from functools import partial

import numpy as np
import safetensors.torch
import torch
from torch import nn

import orchestra
import orchestra.dataset as ds
from orchestra import events
from tests.ranks.parts import Net, jitter, noise, pipeline, row, rows
from tests.support.toys import on

WORDS, LENGTH = 37, 7
TIMINGS = ("runtime", "per_second")


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.dropout = nn.LayerNorm(width), nn.Dropout(0.1)
        self.attention = nn.MultiheadAttention(width, 2, dropout=0.1, batch_first=True)
        self.feed = nn.Sequential(nn.Linear(width, 21), nn.GELU(), nn.Linear(21, width))

    def forward(self, x, places):
        """It reads *places* twice, as each block does, so FSDP would group their gradients."""
        seen, mask = self.norm(x + places), torch.ones(LENGTH, LENGTH).triu(1).bool()
        x = x + self.attention(seen, seen, seen, attn_mask=mask.to(x.device))[0]
        return x + self.dropout(self.feed(x * places.cos()))


class Gpt(nn.Module):
    """Its head is tied, one bias is used by few batches, and another by none."""

    def __init__(self, width=10):
        super().__init__()
        self.words, self.places = nn.Embedding(WORDS, width), nn.Embedding(LENGTH, width)
        self.blocks = nn.ModuleList([Block(width), Block(width)])
        self.head = nn.Linear(width, WORDS, bias=False)
        self.head.weight = self.words.weight
        self.rare, self.unused = nn.Parameter(torch.ones(WORDS)), nn.Parameter(torch.ones(2))

    def forward(self, x, labels, num_items_in_batch=None):
        hidden, places = self.words(x), self.places.weight * 0.5
        for block in self.blocks:
            hidden = block(hidden, places)
        logits = self.head(hidden) * 0.1
        if x[0, 0] % 9 == 0:
            logits = logits + self.rare
        total = nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")
        return {"loss": total / num_items_in_batch, "logits": logits}


class Noisy(Net):
    """It draws from all three global generators, also in an evaluation."""

    def forward(self, x, labels):
        return super().forward(x + 0.1 * (np.random.rand() + random.random()) * x.normal_(), labels)


class Convolving(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv1d(1, 5, 2), nn.BatchNorm1d(5), nn.ReLU())
        self.twice, self.frozen = nn.BatchNorm1d(5, momentum=0.3), nn.BatchNorm1d(5)
        self.memory = nn.LSTM(2, 3, batch_first=True)

    def forward(self, x, labels):
        hidden = self.twice(self.twice(self.layers(x[:, None])).tanh())
        logits = self.memory(self.frozen.eval()(hidden))[0].sum((1, 2))
        return {"loss": nn.functional.mse_loss(logits, labels), "logits": logits}


class Penalized(nn.Linear):
    def forward(self, x, notes, penalties):
        penalties.append((hidden := super().forward(x)).square().mean())
        notes.scale = notes.scale * 0.5
        return hidden.tanh() * notes.scale


@dataclass
class Notes:
    scale: torch.Tensor


class Noting(nn.Module):
    """Its blocks write into what they are given."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.full([3], 4.0))
        self.blocks = nn.ModuleList(Penalized(3, 3) for _ in range(3))

    def forward(self, x, labels):
        notes, penalties = Notes(self.scale.sqrt()), []
        for block in self.blocks:
            x = block(x, notes, penalties)
        return {"loss": nn.functional.mse_loss(x.sum(1), labels) + sum(penalties)}


class Aliased(nn.Module):
    """Autograd gives `late` a gradient whose memory it has yet to read for `early`."""

    def __init__(self):
        super().__init__()
        self.early, self.late = (nn.Parameter(torch.zeros(size)) for size in (1, 3 << 20))

    def forward(self, x, labels):
        hidden = (self.early + 1).expand(len(self.late)).square() + self.late.view(-1)
        return {"loss": (hidden.mean() * x.sum(1) - labels).square().mean()}


class Unaligned(Net):
    """Its weights lie as those do that `from_pretrained` maps from a file."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(3, 68), nn.Linear(68, 68), nn.Linear(68, 1))
        for each in self.parameters():
            each.data = torch.empty(each.numel() + 1)[1:].view_as(each).copy_(each.data)


class OwnStep(orchestra.Trainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        loss = model(**inputs)["loss"] / self.args.gradient_accumulation_steps
        self.accelerator.backward(loss)
        return loss.detach()


class Meddler(orchestra.TrainerCallback):
    """It thaws a layer, adds noise to the rate, and counts the batches."""

    batches = 0

    def on_step_begin(self, args, state, control, model, **kwargs):
        model.layers[0].requires_grad_(state.global_step != 1)

    def on_substep_end(self, args, state, control, **kwargs):
        self.batches += 1 + random.random()

    def on_pre_optimizer_step(self, args, state, control, optimizer, **kwargs):
        optimizer.param_groups[0]["lr"] *= 1 + random.random() + self.batches / 100


def sentence(index):
    tokens = (np.arange(LENGTH) + index) ** 2 % WORDS
    return {"x": tokens, "labels": np.where(np.arange(LENGTH) < index % 6, tokens[::-1], -100)}


def mistype(x):
    return np.where(np.random.rand(LENGTH) < 0.1, random.randrange(WORDS), x)


def sentences(count):
    return ds.GeneratorDataset(list(map(sentence, range(count))), ["x", "labels"])


def accuracy(prediction):
    return {"accuracy": (prediction.predictions.argmax(-1) == prediction.label_ids).mean()}


def trainer(folder, model=Net, data=None, *, kind=orchestra.Trainer, given=None, **arguments):
    """A step has 5 batches, which no number of ranks here divides. An epoch's last has fewer."""
    orchestra.set_seed(0)
    defaults = {
        "rank_invariant": True,
        "per_device_train_batch_size": 2,
        "global_train_batch_size": 10,
        "per_device_eval_batch_size": 2,
        "num_train_epochs": 2,
        "learning_rate": 0.02,
        "weight_decay": 0.1,
        "max_grad_norm": 0.3,
        "logging_steps": 1,
        "eval_strategy": "epoch",
        "disable_tqdm": True,
        "on_divergence": "raise",
    }
    args = orchestra.TrainingArguments(folder, **{**defaults, **arguments})
    built = model()
    parts = {"train_dataset": rows(14) if data is None else data, "eval_dataset": rows(5)}
    made = kind(built, args, **{**parts, **(given(built) if given else {})})
    made.remove_callback(orchestra.PrinterCallback)
    return made


def gpt(folder, count=11, callbacks=(), model=Gpt, **arguments):
    given = {"eval_dataset": sentences(7), "compute_metrics": accuracy, "callbacks": callbacks}
    data = sentences(count).map(mistype, input_columns=["x"])
    return trainer(folder, model, data, given=lambda _: given, **arguments)


def with_generator():
    own = np.random.default_rng(3)
    return pipeline(14).map(lambda x: x + np.float32(own.random()), input_columns=["x"])


def stream():
    return ds.GeneratorDataset(lambda: map(row, range(14))).shuffle(4).map(noise)


def mixture():
    return ds.mix([pipeline(9).map(noise), pipeline(5).map(noise)], [2, 1], num_samples=17)


def from_a_file(folder, *, packs, **arguments):
    """Each process writes the same bytes, and puts them in place whole."""
    own, path = (folder.parent.parent / name for name in (f"{os.getpid()}.txt", "lines.txt"))
    own.write_text("\n".join("abcdefg"[index % 5 :] for index in range(23)))
    own.replace(path)

    def tokens(text):
        return np.array(list(text.item().encode())) % WORDS

    lines = ds.TextFileDataset(str(path), shuffle=True).map(tokens).rename("text", "x")
    whole = lines.pack(LENGTH) if packs else lines.map(lambda x: np.resize(x, LENGTH))
    data = whole.map(lambda x: (mistype(x), x), input_columns="x", output_columns=["x", "labels"])
    return trainer(folder, Gpt, data, max_steps=5, eval_strategy="no", **arguments)


def steered(folder, **arguments):
    def steer(state, control, **kwargs):
        level.set(state.global_step / 10)
        if state.global_step == 1 and state.is_world_process_zero:
            orchestra.Run(folder).steer("lr_scale", 0.5, step=4)
            orchestra.Run(folder).steer("skip", step=5)

    level = ds.Knob("level", 0.0, lag=1)
    data = pipeline(14).map(lambda x, *, level: noise(x) + np.float32(level), knobs=[level])
    given = {"callbacks": [on("on_step_end", steer)]}
    return trainer(folder, data=data, given=lambda _: given, num_train_epochs=3, **arguments)


def drawing_collator(items):
    return {
        "x": torch.tensor(np.stack([each["x"] for each in items])) + torch.rand(()),
        "labels": torch.tensor([float(each["labels"]) for each in items]),
    }


def pretrained(name, folder, *, has_adapters=False, **arguments):
    import transformers

    small = {"vocab_size": WORDS, "hidden_size": 12, "num_attention_heads": 2}
    small |= {"num_hidden_layers": 2, "intermediate_size": 19, "attention_dropout": 0.1}
    of_t5 = {"vocab_size": WORDS, "d_model": 12, "d_kv": 6, "d_ff": 19, "num_layers": 2}
    config = transformers.AutoConfig.for_model(
        name, **{**of_t5, "decoder_start_token_id": 0} if name == "t5" else small
    )
    kinds = {"t5": "AutoModelForSeq2SeqLM", "bert": "AutoModelForMaskedLM"}

    def model():
        built = getattr(transformers, kinds.get(name, "AutoModelForCausalLM")).from_config(config)
        if not has_adapters:
            return built
        import peft

        return peft.get_peft_model(built, peft.LoraConfig(r=3, lora_dropout=0.1))

    data = [{"input_ids": each["x"], "labels": each["x"]} for each in map(sentence, range(13))]
    return trainer(folder, model, data, given=lambda _: {"eval_dataset": data[:5]}, **arguments)


def tokenized(folder, *, is_masked=False, **arguments):
    import datasets
    import tokenizers
    import transformers

    words = {word: number for number, word in enumerate(["[PAD]", "[MASK]", *"abcdefg"])}
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "[PAD]"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, pad_token="[PAD]", mask_token="[MASK]"
    )
    columns = dict(tokenizer([" ".join("gfedcba"[: 2 + index % 6]) for index in range(13)]))
    config = transformers.BertConfig(
        vocab_size=9, hidden_size=12, num_hidden_layers=1, intermediate_size=19
    )
    if is_masked:
        model = transformers.BertForMaskedLM
        collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.4)
    else:
        model, columns["label"] = transformers.BertForSequenceClassification, [0, 1] * 6 + [0]
        collator = transformers.DataCollatorWithPadding(tokenizer)
    data = datasets.Dataset.from_dict(columns)
    given = {"eval_dataset": data.select(range(5)), "data_collator": collator}
    return trainer(folder, partial(model, config), data, given=lambda _: given, **arguments)


def with_optimizer(kind, **settings):
    return lambda model: {"optimizers": (kind(model.parameters(), **settings), None)}


QUICK = {
    "gpt": gpt,
    "bf16": partial(gpt, bf16=True, num_train_epochs=1),
    "batch norm": partial(trainer, model=Convolving),
    "draws": lambda folder, **arguments: trainer(
        folder,
        partial(Noisy, dropout=0.3),
        pipeline(14).map(noise),
        given=lambda _: {"callbacks": [Meddler()], "data_collator": drawing_collator},
        **arguments,
    ),
    "own step": partial(trainer, kind=OwnStep, optim="sgd", max_grad_norm=0),
}
MORE = {
    "fp16": partial(gpt, fp16=True, num_train_epochs=4),
    "one batch a step": partial(gpt, global_train_batch_size=2, num_train_epochs=1),
    "no labels": partial(gpt, per_device_train_batch_size=1, global_train_batch_size=3),
    "several buckets": partial(gpt, model=partial(Gpt, 1030), num_train_epochs=1),
    "early stop": lambda folder, **arguments: gpt(
        folder,
        callbacks=[orchestra.EarlyStoppingCallback(1, 0.05)],
        num_train_epochs=20,
        save_strategy="epoch",
        load_best_model_at_end=True,
        **arguments,
    ),
    "workers": lambda folder, **arguments: trainer(
        folder, data=pipeline(14).map(noise, num_parallel_workers=2), **arguments
    ),
    "own generator": lambda folder, **arguments: trainer(
        folder, data=with_generator(), **arguments
    ),
    "stream": lambda folder, **arguments: trainer(folder, data=stream(), max_steps=4, **arguments),
    "batched": lambda folder, **arguments: trainer(
        folder, data=pipeline(14).map(noise).batch(2).repeat(2), **arguments
    ),
    "filtered": lambda folder, **arguments: trainer(
        folder,
        data=pipeline(20).map(noise).filter(lambda x, labels: labels > 0).map(jitter),
        max_steps=4,
        **arguments,
    ),
    "loader": lambda folder, **arguments: trainer(
        folder, data=torch.utils.data.DataLoader(rows(14), 2, shuffle=True), **arguments
    ),
    "guarded": lambda folder, **arguments: trainer(
        folder,
        Convolving,
        [*rows(23), {**row(0), "labels": np.float32("nan")}],
        given=lambda _: {"callbacks": [orchestra.LossGuardCallback("skip")]},
        **arguments,
    ),
    "rolled back": lambda folder, **arguments: trainer(
        folder,
        Convolving,
        [*rows(63), {**row(0), "labels": np.float32("nan")}],
        given=lambda _: {"callbacks": [orchestra.LossGuardCallback("rollback")]},
        save_steps=2,
        **arguments,
    ),
    "mixture": lambda folder, **arguments: trainer(folder, data=mixture(), **arguments),
    "indexed file": partial(from_a_file, packs=False),
    "packed file": partial(from_a_file, packs=True),
    "steered": steered,
    "adagrad": partial(gpt, optim="adagrad"),
    "rmsprop": partial(gpt, optim="rmsprop"),
    "momentum": partial(trainer, given=with_optimizer(torch.optim.SGD, lr=0.1, momentum=0.9)),
    "noting": partial(trainer, model=Noting),
    "unaligned": partial(
        trainer, model=Unaligned, per_device_train_batch_size=1, global_train_batch_size=5
    ),
    "padded": tokenized,
    "masked": partial(tokenized, is_masked=True),
    "gpt2": partial(pretrained, "gpt2"),
    "llama": partial(pretrained, "llama", gradient_checkpointing=True, bf16=True),
    "lora": partial(pretrained, "llama", has_adapters=True),
    "bert": partial(pretrained, "bert"),
    "t5": partial(pretrained, "t5"),
}


def history_of(folder):
    """All of the journal's events that are not about how the run was carried out."""

    def timeless(values):
        return {name: value for name, value in values.items() if not name.endswith(TIMINGS)}

    return [
        repr((type(each), timeless(each.logs if type(each) is events.Logged else each.metrics)))
        if type(each) in (events.Logged, events.Evaluated)
        else repr(each)
        for each in orchestra.Run(folder).events()
    ]


def outcome_of(built):
    """Every rank calls it."""
    parameters = [each for group in built.optimizer.param_groups for each in group["params"]]
    moments = [digest(built.optimizer.state.get(each, {})) for each in parameters]
    return {"weights": digest(built.model.state_dict()), "optimizer": moments}


def digest(tensors):
    whole = {name: getattr(each, "full_tensor", each.clone)() for name, each in tensors.items()}
    return hashlib.sha256(safetensors.torch.save(whole)).hexdigest()


def play(folder, names, modes, **arguments):
    found = {}
    for name in names:
        for mode in modes:
            path = folder / f"{name} {mode}"
            (built := (QUICK | MORE)[name](path, fsdp=mode == "fsdp", **arguments)).train()
            found[name, mode] = outcome_of(built)
    return found
