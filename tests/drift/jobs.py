"""Small torch jobs, and what it takes to crash one and to resume it with new objects."""

import pytest
import torch
from torch import nn

import orchestra
from orchestra import Run
from orchestra.events import ResumeChecked, StepEnded
from tests.support.toys import Crash, CrashAt

ARGUMENTS = {
    "max_steps": 12,
    "save_steps": 5,
    "logging_steps": 1,
    "per_device_train_batch_size": 4,
    "learning_rate": 0.05,
    "disable_tqdm": True,
}


class Net(nn.Module):
    """A classifier with dropout. *middle* is a further layer."""

    def __init__(self, middle=None):
        super().__init__()
        self.first, self.last = nn.Linear(4, 8), nn.Linear(8, 3)
        self.middle, self.dropout = middle or nn.Identity(), nn.Dropout(0.1)

    def forward(self, x, labels=None):
        logits = self.last(self.dropout(self.middle(self.first(x.to(self.first.weight.dtype)))))
        if labels is None:
            return {"logits": logits}
        return {"loss": nn.functional.cross_entropy(logits, labels), "logits": logits}


def table(count=24, seed=0):
    x = torch.randn(count, 4, generator=torch.Generator().manual_seed(seed))
    return [{"x": row, "labels": number % 3} for number, row in enumerate(x)]


def trainer_of(folder, model=None, *, cls=orchestra.Trainer, arguments=None, **parts):
    args = orchestra.TrainingArguments(folder, **{**ARGUMENTS, **(arguments or {})})
    return cls(model or Net(), args, **{"train_dataset": table(), **parts})


def attempt(build, folder="run", crash_at=None):
    """Build a job as a new process would, and train it. Return its Trainer."""
    orchestra.set_seed(0)
    trainer = build(folder)
    if crash_at is None:
        trainer.train("auto")
    else:
        trainer.add_callback(CrashAt(crash_at))
        with pytest.raises(Crash):
            trainer.train("auto")
    return trainer


def outcome(trainer):
    state = trainer.model.state_dict()
    weights = {name: (v.dtype, v.tolist()) for name, v in state.items() if torch.is_tensor(v)}
    steps = Run(trainer.args.output_dir).events(StepEnded)
    return weights, [(step.step, step.loss, step.learning_rate) for step in steps]


def verdicts(folder="run"):
    checks = Run(folder).events(ResumeChecked)
    return [(c.outcome, c.step or c.matched_steps, c.reason) for c in checks]


def assert_resumes_exactly(build, warnings_logged, crashes=(8, 12)):
    expected = outcome(attempt(build, "unbroken"))
    for step in crashes:
        attempt(build, crash_at=step)

    assert outcome(attempt(build)) == expected
    assert warnings_logged() == []
    assert [verdict[0] for verdict in verdicts()] == ["matched"] * len(crashes)
