"""A whole job: an MLP with dropout on scikit-learn's digits, with noise added to each row, batches
of 32 and fused AdamW. Each of 20 epochs ends with an evaluation and a save of model and optimiser.
The time runs from building the trainer to its return, after a one-epoch job has loaded all code.
The peers collate with `np.array`.

Orchestra waits for each save to reach the disk. No peer does by itself, so here they
and the bare loop sync each save's files and folders. That takes 2 fsyncs for a save of one
file, and 12 for one of Orchestra's, which has 9 files and the journal.
"""

import os
import time
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader

from benchmarks.peers import reading, trainers
from benchmarks.peers.definitions import Target, Workload

EPOCHS, BATCH, TRAINING_ROWS, HELD_OUT = 20, 32, 1497, 300
STEPS_AN_EPOCH = -(-TRAINING_ROWS // BATCH)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Dropout(0.2), nn.Linear(256, 10))
        self.seen = Counter()

    def forward(self, x, labels):
        self.seen["steps"] += self.training
        self.seen["rows trained on" if self.training else "rows evaluated"] += len(x)
        logits = self.mlp(x)
        return {"loss": nn.functional.cross_entropy(logits, labels), "logits": logits}


def write_digits(shared):
    from sklearn.datasets import load_digits

    x, labels = load_digits(return_X_y=True)
    np.savez(shared / "digits.npz", x=(x / 16).astype("float32"), labels=labels)


def add_noise(x, *, rng):
    return x + 0.1 * rng.standard_normal(x.shape, dtype="float32")


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=5e-3, fused=True)


def accuracy(logits, labels):
    return float((logits.argmax(1) == labels).sum() / len(labels))


def collate(rows):
    x, labels = map(torch.from_numpy, reading.stacked(rows))
    return {"x": x, "labels": labels}


def indexables(train, held_out):
    rng, x, labels = np.random.default_rng(0), train["x"], train["labels"]
    noisy = reading.Rows(len(x), lambda index: (add_noise(x[index], rng=rng), labels[index]))
    return noisy, list(zip(held_out["x"], held_out["labels"], strict=True))


def loaders(train, held_out):
    noisy, plain = indexables(train, held_out)
    loader = partial(DataLoader, collate_fn=collate)
    return loader(noisy, BATCH, shuffle=True), loader(plain, HELD_OUT)


def arguments_for(epochs):
    return {
        "num_train_epochs": epochs,
        "per_device_train_batch_size": BATCH,
        "per_device_eval_batch_size": HELD_OUT,
        "eval_strategy": "epoch",
        "save_strategy": "epoch",
    }


def metrics(prediction):
    return {"accuracy": accuracy(prediction.predictions, prediction.label_ids)}


def last_accuracy(trainer):
    return [log["eval_accuracy"] for log in trainer.state.log_history if "eval_accuracy" in log][-1]


def sync(save):
    for path in [*save.glob("*"), save, save.parent]:
        descriptor = os.open(path, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)


def bare(model, train, held_out, epochs, folder):
    optimizer, rng = adamw(model), np.random.default_rng(0)
    held_out = {name: torch.from_numpy(column) for name, column in held_out.items()}
    for epoch in range(epochs):
        model.train()
        for rows in np.split(rng.permutation(TRAINING_ROWS), range(BATCH, TRAINING_ROWS, BATCH)):
            x = np.array([add_noise(row, rng=rng) for row in train["x"].take(rows, 0)])
            model(torch.from_numpy(x), torch.from_numpy(train["labels"][rows]))["loss"].backward()
            optimizer.step()
            optimizer.zero_grad()
        with torch.no_grad():
            score = accuracy(model.eval()(**held_out)["logits"], held_out["labels"])
        torch.save([model.state_dict(), optimizer.state_dict()], folder / f"checkpoint-{epoch}")
        sync(folder / f"checkpoint-{epoch}")
    return score


def with_orchestra(model, train, held_out, epochs, folder, **arguments):
    import orchestra
    import orchestra.dataset as ds

    trainer = orchestra.Trainer(
        model,
        orchestra.TrainingArguments(
            **trainers.plain_arguments(folder, **arguments_for(epochs), **arguments)
        ),
        train_dataset=ds.NumpySlicesDataset(train).map(add_noise),
        eval_dataset=ds.NumpySlicesDataset(held_out, shuffle=False),
        compute_metrics=metrics,
        optimizers=(adamw(model), None),
    )
    trainer.train()
    return last_accuracy(trainer)


def with_transformers(model, train, held_out, epochs, folder):
    from transformers import Trainer, TrainerCallback

    class Durable(TrainerCallback):
        def on_save(self, args, state, control, **kwargs):
            sync(folder / f"checkpoint-{state.global_step}")

    trainer = Trainer(
        model,
        trainers.transformers_arguments(folder, **arguments_for(epochs)),
        collate,
        *indexables(train, held_out),
        callbacks=[Durable],
        compute_metrics=metrics,
        optimizers=(adamw(model), None),
    )
    trainer.train()
    return last_accuracy(trainer)


def with_lightning(model, train, held_out, epochs, folder):
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint
    from lightning.pytorch.plugins.io import TorchCheckpointIO

    class Durable(TorchCheckpointIO):
        def save_checkpoint(self, checkpoint, path, storage_options=None):
            super().save_checkpoint(checkpoint, path, storage_options)
            sync(Path(path))

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            return model(**batch)["loss"]

        def validation_step(self, batch):
            self.score = accuracy(model(**batch)["logits"], batch["labels"])

        def configure_optimizers(self):
            return adamw(model)

    saver = ModelCheckpoint(folder, "checkpoint-{epoch}", save_top_k=-1)
    trainer = trainers.lightning_trainer(
        folder, max_epochs=epochs, callbacks=[saver], plugins=[Durable()]
    )
    trainer.fit(module := Module(), *loaders(train, held_out))
    return module.score


def with_ignite(model, train, held_out, epochs, folder, *, is_durable=True):
    from ignite.engine import Engine, Events
    from ignite.handlers import Checkpoint

    optimizer, (noisy, plain) = adamw(model), loaders(train, held_out)

    def step(engine, batch):
        model(**batch)["loss"].backward()
        optimizer.step()
        optimizer.zero_grad()

    @torch.no_grad()
    def score(engine, batch):
        return accuracy(model(**batch)["logits"], batch["labels"])

    def evaluate():
        model.eval()
        evaluator.run(plain)
        model.train()

    trainer, evaluator = Engine(step), Engine(score)
    parts = {"model": model, "optimizer": optimizer, "trainer": trainer}
    trainer.add_event_handler(Events.EPOCH_COMPLETED, evaluate)
    trainer.add_event_handler(
        Events.EPOCH_COMPLETED, saver := Checkpoint(parts, folder, n_saved=None)
    )
    if is_durable:
        trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: sync(saver.last_checkpoint))
    trainer.run(noisy, epochs)
    return evaluator.state.output


def steps_a_second(job, folder, **options):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    columns = dict(np.load(folder.parent / "digits.npz"))
    train = {name: column[HELD_OUT:] for name, column in columns.items()}
    held_out = {name: column[:HELD_OUT] for name, column in columns.items()}
    for epochs in (1, EPOCHS):
        (run := folder / str(epochs)).mkdir()
        model, started = Net(), time.perf_counter()
        score = job(model, train, held_out, epochs, run, **options)
        seconds = time.perf_counter() - started
    if job is with_orchestra:
        trainers.require_journal(run, model.seen["steps"])
    work = {**model.seen, "saves": len(list(run.glob("checkpoint*"))), "90% right": score >= 0.9}
    return model.seen["steps"] / seconds, work


WORKLOAD = Workload(
    description=__doc__,
    unit="steps/s",
    work={
        "steps": EPOCHS * STEPS_AN_EPOCH,
        "rows trained on": EPOCHS * TRAINING_ROWS,
        "rows evaluated": EPOCHS * HELD_OUT,
        "saves": EPOCHS,
        "90% right": True,
    },
    prepare=write_digits,
    limit={"Bare loop": partial(steps_a_second, bare)},
    orchestra={
        "Orchestra": partial(steps_a_second, with_orchestra),
        "Orchestra with save_async": partial(steps_a_second, with_orchestra, save_async=True),
    },
    peers={
        "Ignite": partial(steps_a_second, with_ignite),
        "Ignite without fsync": partial(steps_a_second, with_ignite, is_durable=False),
        "Transformers": partial(steps_a_second, with_transformers),
        "Lightning": partial(steps_a_second, with_lightning),
    },
    targets=[
        Target("Orchestra", ["Transformers"], at_least=2),
        Target("Orchestra", ["Lightning"], at_least=2),
        Target("Orchestra", ["Ignite"], at_least=1),
        Target("Orchestra with save_async", ["Ignite"], at_least=1),
    ],
)
