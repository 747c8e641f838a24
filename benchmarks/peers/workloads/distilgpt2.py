"""Fine-tuning all of distilgpt2 on Python's documentation, in batches of 2 x 64 tokens, with fused
AdamW and clipping, on one thread. Orchestra takes the digests for its self-check, as always.

A machine's speed drifts by more than a trainer costs. So each of the trainer's steps is followed,
in a callback, by a bare step of the same model and optimiser, and set against the mean of the bare
steps before and after it. The figure is the mean of those differences in CPU time, which has the
work that is done only now and then. The margin is that of its 95% confidence interval.

Nearly all of that margin comes from torch's own work. So the same difference is also given for the
time outside the forward pass, the backward pass, the clipping and the optimiser's step.
"""

import time
from functools import partial, wraps
from pydoc_data.topics import topics

import numpy as np
import torch

from benchmarks.peers import trainers
from benchmarks.peers.definitions import Workload, scaled

MODEL = "distilbert/distilgpt2"
UNTIMED_STEPS, BATCH, LENGTH = 2, 2, 64
STEPS = UNTIMED_STEPS + max(2, scaled(50))
ARGUMENTS = {"max_steps": STEPS, "per_device_train_batch_size": BATCH, "max_grad_norm": 1.0}


def with_orchestra(model, optimizer, rows, take_bare_step, folder):
    import orchestra

    class Bare(orchestra.TrainerCallback):
        def on_step_end(self, args, state, control):  # **kwargs would keep the logits alive
            take_bare_step()

    orchestra.Trainer(
        model,
        orchestra.TrainingArguments(**trainers.plain_arguments(folder, **ARGUMENTS)),
        train_dataset=rows,
        callbacks=[Bare],
        optimizers=(optimizer, None),
    ).train()
    trainers.require_journal(folder, STEPS)


def with_transformers(model, optimizer, rows, take_bare_step, folder):
    import transformers

    class Bare(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            take_bare_step()

    transformers.Trainer(
        model,
        trainers.transformers_arguments(folder, **ARGUMENTS),
        train_dataset=rows,
        callbacks=[Bare],
        optimizers=(optimizer, None),
    ).train()


class Clock:
    """Notes the CPU time so far, and how much of it was outside the calls that it watches."""

    def __init__(self):
        self.readings, self._inside = [], 0.0

    def read(self):
        self.readings.append((now := time.thread_time(), now - self._inside))

    def enter(self, *_):
        self._inside -= time.thread_time()

    def leave(self, *_):
        self._inside += time.thread_time()

    def watch(self, model, optimizer):
        model.register_forward_pre_hook(self.enter)
        model.register_forward_hook(self.leave)
        optimizer.register_step_pre_hook(self.enter)
        optimizer.register_step_post_hook(self.leave)
        torch.autograd.backward = self._watched(torch.autograd.backward)
        torch.nn.utils.clip_grad_norm_ = self._watched(torch.nn.utils.clip_grad_norm_)

    def _watched(self, function):
        @wraps(function)
        def call(*arguments, **keywords):
            self.enter()
            result = function(*arguments, **keywords)
            self.leave()
            return result

        return call


def mean_added(spans):
    """Return the mean and its margin, for the times of bare and other steps in turns."""
    bare, own = spans[::2], spans[1::2]
    added = own - (bare[:-1] + bare[1:]) / 2
    # Neighbours share a bare step, so they are not independent.
    centred = added - added.mean()
    variance = centred @ centred + 2 * max(0, centred[:-1] @ centred[1:])
    return added.mean(), 2 * variance**0.5 / len(added)


def percent_added(train, folder):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    torch.set_num_threads(1)
    ids = AutoTokenizer.from_pretrained(MODEL).encode(" ".join(topics.values()), verbose=False)
    tokens = torch.tensor(ids[: STEPS * BATCH * LENGTH]).view(-1, LENGTH)
    model = AutoModelForCausalLM.from_pretrained(MODEL, use_cache=False)
    optimizer = torch.optim.AdamW(model.parameters(), 5e-5, weight_decay=0, fused=True)
    batches, clock, counts = iter(tokens.split(BATCH)), Clock(), []
    clock.watch(model, optimizer)

    def take_bare_step():
        clock.read()
        batch = next(batches)
        model(input_ids=batch, labels=batch).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), ARGUMENTS["max_grad_norm"])
        optimizer.step()
        optimizer.zero_grad()
        clock.read()

    model.register_forward_pre_hook(
        lambda _, __, kwargs: counts.append(kwargs["input_ids"].numel()), with_kwargs=True
    )
    rows = [{"input_ids": row, "labels": row} for row in tokens]
    train(model.train(), optimizer, rows, take_bare_step, folder / "run")

    spans = np.diff(clock.readings[2 * (UNTIMED_STEPS - 1) :], axis=0)
    bare_seconds = spans[::2, 0].mean()
    (added, margin), outside = map(mean_added, 100 * spans.T / bare_seconds)
    details = {
        "Margin": margin,
        "Outside torch's work": outside[0],
        "Its margin": outside[1],
        "Bare step, s": bare_seconds,
    }
    return added, {"steps": len(spans) // 2, "tokens": sum(counts)}, details


WORKLOAD = Workload(
    description=__doc__,
    unit="% added to a bare step",
    work={"steps": STEPS - UNTIMED_STEPS, "tokens": 2 * STEPS * BATCH * LENGTH},
    orchestra={"Orchestra": partial(percent_added, with_orchestra)},
    peers={"Transformers": partial(percent_added, with_transformers)},
    targets=[],
)
