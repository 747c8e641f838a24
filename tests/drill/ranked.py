"""A user's script for torchrun. Its arguments name the faults to plant, and set arguments."""

import ast
import os
import sys
from pathlib import Path

import torch

import orchestra

FAULTS = {word for word in sys.argv[1:] if "=" not in word}
SETTINGS = dict(word.split("=") for word in sys.argv[1:] if "=" in word)
RANK, RANKS = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        layers = torch.nn.Linear(3, 7), torch.nn.Dropout(0.2), torch.nn.Linear(7, 1)
        self.layers = torch.nn.Sequential(*layers)

    def forward(self, x, labels):
        loss = (self.layers(x)[:, 0] - labels).square().mean()
        return {"loss": loss * RANKS if "by-ranks" in FAULTS else loss}


class Impatient(orchestra.TrainerCallback):
    def __init__(self):
        self.steps_seen = 0

    def on_step_end(self, args, state, control, **kwargs):
        self.steps_seen += RANK == 1
        control.should_training_stop |= self.steps_seen == 10


class Failing(orchestra.TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        assert RANK != 1, "rank 1 has a fault"


def collate(rows):
    batch = torch.utils.data.default_collate(rows)
    if "pid" in FAULTS and RANK == 1:
        batch["x"] += 1 / os.getpid()
    return batch


orchestra.set_seed(0)
rows = [{"x": x, "labels": x.sum()} for x in torch.randn(42, 3)]
settings = {
    "max_steps": 12,
    "per_device_train_batch_size": 2,
    "learning_rate": 0.05,
    "logging_steps": 2,
    "save_steps": 3,
    "disable_tqdm": True,
    **{name: ast.literal_eval(value) for name, value in SETTINGS.items()},
}
trainer = orchestra.Trainer(
    Network(),
    orchestra.TrainingArguments("runs/real", **settings),
    train_dataset=rows,
    eval_dataset=rows,
    data_collator=collate,
    callbacks=[Impatient()] * ("counter" in FAULTS) + [Failing()] * ("failure" in FAULTS),
)
if "pipe" in FAULTS and RANK == 0:
    pipe = Path("pipe")
    trainer.bus.subscribe(orchestra.events.StepEnded, lambda e: e.step > 1 or pipe.write_text("!"))
trainer.train("auto")
