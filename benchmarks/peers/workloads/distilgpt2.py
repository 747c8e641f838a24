"""Fine-tuning all of distilgpt2 on Python's documentation, in batches of 2 x 64 tokens, with fused
AdamW and clipping. The median step counts, without the first, which allocates AdamW's state.
"""

import time
from functools import partial
from pydoc_data.topics import topics

import numpy as np
import torch

from benchmarks.peers import trainers
from benchmarks.peers.definitions import Target, Workload

MODEL = "distilbert/distilgpt2"
STEPS, BATCH, LENGTH, LEARNING_RATE = 14, 2, 64, 5e-5
ARGUMENTS = {
    "max_steps": STEPS,
    "per_device_train_batch_size": BATCH,
    "learning_rate": LEARNING_RATE,
    "optim": "adamw_torch_fused",
    "max_grad_norm": 1.0,
}


def as_rows(tokens):
    return [{"input_ids": row, "labels": row} for row in tokens]


def bare(model, tokens, folder):
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, weight_decay=0, fused=True)
    for batch in tokens.split(BATCH):
        model(input_ids=batch, labels=batch).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), ARGUMENTS["max_grad_norm"])
        optimizer.step()
        optimizer.zero_grad()


def with_orchestra(model, tokens, folder):
    import orchestra

    args = orchestra.TrainingArguments(**trainers.plain_arguments(folder, **ARGUMENTS))
    orchestra.Trainer(model, args, train_dataset=as_rows(tokens)).train()
    trainers.require_journal(folder, STEPS)


def with_transformers(model, tokens, folder):
    from transformers import Trainer

    args = trainers.transformers_arguments(folder, **ARGUMENTS)
    Trainer(model, args, train_dataset=as_rows(tokens)).train()


def tokens_a_second(train, folder):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    ids = AutoTokenizer.from_pretrained(MODEL).encode(topics["assignment"], verbose=False)
    tokens = torch.tensor(ids[: STEPS * BATCH * LENGTH]).view(-1, LENGTH)
    model = AutoModelForCausalLM.from_pretrained(MODEL, use_cache=False)
    times, counts = [], []

    @torch.no_grad()
    def loss():
        return model.eval()(input_ids=tokens[:1], labels=tokens[:1]).loss.item()

    def note_step(module, args, kwargs):
        if module.training:
            times.append(time.perf_counter())
            counts.append(kwargs["input_ids"].numel())

    model.register_forward_pre_hook(note_step, with_kwargs=True)
    before = loss()
    train(model.train(), tokens, folder / "run")
    work = {"steps": len(times), "tokens": sum(counts), "loss fell": loss() < before}
    return BATCH * LENGTH / float(np.median(np.diff(times[1:]))), work


WORKLOAD = Workload(
    description=__doc__,
    unit="tokens/s",
    work={"steps": STEPS, "tokens": STEPS * BATCH * LENGTH, "loss fell": True},
    limit={"Bare loop": partial(tokens_a_second, bare)},
    orchestra={"Orchestra": partial(tokens_a_second, with_orchestra)},
    peers={"Transformers": partial(tokens_a_second, with_transformers)},
    targets=[Target("Orchestra", ["Transformers"], at_least=1)],
)
