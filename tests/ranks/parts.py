"""Small torch jobs that any number of ranks can run."""

import random

import numpy as np
import torch
from torch import nn

import orchestra
import orchestra.dataset as ds
from orchestra import ExportableState, TrainerCallback

MODES = {"ddp": {}, "fsdp": {"fsdp": True}}
GLOBAL_BATCHES = 12
"""In a step, of one row each unless a job says otherwise: 1, 2, 3 and 4 ranks all divide it."""


class Net(nn.Module):
    """Its sizes fit no number of ranks, and one of its parameters is never used."""

    def __init__(self, dropout=0.0, normalizes=False):
        super().__init__()
        first = nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5) if normalizes else nn.Tanh())
        self.layers = nn.Sequential(first, nn.Dropout(dropout), nn.Linear(5, 1))
        self.unused = nn.Parameter(torch.ones(2))

    def forward(self, x, labels):
        logits = self.layers(x).sum(1)
        return {"loss": nn.functional.mse_loss(logits, labels), "logits": logits}


class Tagger(nn.Module):
    """Its loss is a mean over tokens, of which rows have different numbers, or none."""

    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(7, 4), nn.Linear(4, 7, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, x, labels, num_items_in_batch=None):
        logits = self.head(self.embedding(x))
        total = nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")
        return {"loss": total / num_items_in_batch, "logits": logits}


def row(index):
    return {"x": np.float32([np.sin(index), np.cos(3 * index), 1]), "labels": np.float32(index % 3)}


def rows(count):
    return list(map(row, range(count)))


def token_rows(count):
    tokens = np.arange(count * 4).reshape(count, 4) ** 2 % 7
    labels = np.where(np.arange(4) < np.arange(count)[:, None] % 5, tokens[:, ::-1], -100)
    return [{"x": x, "labels": y} for x, y in zip(tokens, labels, strict=True)]


def jitter(x, *, rng):
    return x + rng.normal(0, 0.1, 3).astype(np.float32)


def noise(x):
    return x + np.float32(0.1 * (np.random.rand() + random.random() + torch.rand(()).item()))


def pipeline(count, **options):
    return ds.GeneratorDataset(rows(count), ["x", "labels"]).map(jitter, **options)


class Diary(TrainerCallback, ExportableState):
    """Its state differs from rank to rank."""

    def __init__(self):
        self.draws, self.sums = [], np.zeros(1000)

    def on_step_end(self, args, state, control, **kwargs):
        self.draws.append([args.process_index, random.random()])
        self.sums += torch.rand(1000).numpy()

    def state(self):
        return {"attributes": {"draws": self.draws, "sums": self.sums}}


def trainer(
    folder, model=Net, data=None, *, callbacks=(), kind=orchestra.Trainer, parts=None, **arguments
):
    orchestra.set_seed(0)
    ranks = orchestra.TrainingArguments().world_size
    defaults = {
        "per_device_train_batch_size": 1,
        "gradient_accumulation_steps": GLOBAL_BATCHES // ranks,
        "per_device_eval_batch_size": 2,
        "num_train_epochs": 2,
        "learning_rate": 0.02,
        "logging_steps": 1,
        "disable_tqdm": True,
    }
    args = orchestra.TrainingArguments(folder, **{**defaults, **arguments})
    given = {
        "train_dataset": rows(25) if data is None else data,
        "eval_dataset": rows(5),
        **(parts or {}),
    }
    return kind(model(), args, callbacks=list(callbacks), **given)


def whole_weights(trainer):
    state = trainer.model.state_dict()
    return {name: getattr(v, "full_tensor", v.clone)().tolist() for name, v in state.items()}


def fragile(folder, callbacks=(), **arguments):
    """A job with all that an inexact resume gets wrong. Return it and its diary."""
    data = pipeline(50).map(noise, num_parallel_workers=arguments.pop("workers", 1))
    built = trainer(
        folder,
        lambda: Net(dropout=0.3, normalizes=True),
        data,
        callbacks=[diary := Diary(), *callbacks],
        per_device_train_batch_size=2,
        eval_strategy="steps",
        eval_steps=2,
        save_steps=2,
        save_total_limit=2,
        load_best_model_at_end=True,
        **arguments,
    )
    return built, diary


def outcome(built, diary):
    return {"weights": whole_weights(built), "draws": diary.draws, "sums": diary.sums.sum()}
