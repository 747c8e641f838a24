"""What it costs that a run searches for changed state, and takes digests for a later resume."""

import logging
import statistics
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from pydoc_data.topics import topics
from unittest import mock

import torch

import orchestra
from benchmarks.peers.workloads import loop
from orchestra.backends._torch.pretrained import SavedWeights
from orchestra.lifecycle._check import SelfCheck
from orchestra.lifecycle._found_state import Found
from orchestra.state import FoundState, Search, digests

MODEL = "distilbert/distilgpt2"
STEPS, SAVE_STEPS, BATCH, LENGTH = 60, 20, 2, 64
ROUNDS = 101
AT_EACH_STEP = [(SelfCheck, "_after_step"), (digests, "chained")]
ALL = [
    *AT_EACH_STEP,
    *((cls, "__init__") for cls in (Search, FoundState)),
    *((Found, name) for name in ("after_begin_hooks", "_contents")),
    *((Search, name) for name in ("changes", "pause")),
    (SavedWeights, "find_changes"),
]


def nothing(*_):
    return 0


def share_of_the_loop(folder, *, ready):
    """The loop of the peers' benchmark takes turns with and without the checks."""
    shares, costs = [], []
    for number in range(ROUNDS):
        loop.bare(bare := loop.Net(), folder)
        loop.with_orchestra(checked := loop.Net(), folder / f"checked-{number}", ready=ready)
        with ExitStack() as stack:
            for owner, name in AT_EACH_STEP:
                stack.enter_context(mock.patch.object(owner, name, nothing))
            loop.with_orchestra(
                unchecked := loop.Net(), folder / f"unchecked-{number}", ready=ready
            )
        floor, more, less = map(loop.microseconds_a_step, (bare, checked, unchecked))
        shares.append((more - less) / (less - floor))
        costs.append(less - floor)
    low, median, high = statistics.quantiles(shares)
    print(
        f"{'Ready tensors' if ready else 'Batches of the dataset engine'}: the digests add "
        f"{median:.1%} (quartiles {low:.1%} to {high:.1%}) to the loop's own "
        f"{statistics.median(costs):.0f} µs a step."
    )


def share_of_a_fine_tune(folder, *, with_lora):
    """A step's noise is far larger than the checks, so their own time is added up."""
    import peft
    from transformers import AutoModelForCausalLM, AutoTokenizer

    ids = AutoTokenizer.from_pretrained(MODEL).encode(topics["specialnames"], verbose=False)
    tokens = torch.tensor(ids[: STEPS * BATCH * LENGTH]).view(-1, LENGTH)
    model = AutoModelForCausalLM.from_pretrained(MODEL, use_cache=False)
    if with_lora:
        model = peft.get_peft_model(
            model, peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True)
        )
    arguments = orchestra.TrainingArguments(
        folder,
        max_steps=STEPS,
        save_steps=SAVE_STEPS,
        save_total_limit=1,
        per_device_train_batch_size=BATCH,
        logging_strategy="no",
        disable_tqdm=True,
    )
    rows = [{"input_ids": row, "labels": row} for row in tokens]
    trainer = orchestra.Trainer(model, arguments, train_dataset=rows)
    trainer.remove_callback(orchestra.PrinterCallback)
    spent = []

    def timed(function):
        def call(*arguments, **keywords):
            began = time.perf_counter()
            result = function(*arguments, **keywords)
            spent.append(time.perf_counter() - began)
            return result

        return call

    with ExitStack() as stack:
        for owner, name in ALL:
            stack.enter_context(mock.patch.object(owner, name, timed(getattr(owner, name))))
        began = time.perf_counter()
        trainer.train()
        whole = time.perf_counter() - began
    print(
        f"distilgpt2{' with LoRA' * with_lora}: the search and the digests add "
        f"{sum(spent) / (whole - sum(spent)):.2%} to {whole:.0f} s."
    )


if __name__ == "__main__":
    logging.disable(logging.INFO)
    with tempfile.TemporaryDirectory() as name:
        share_of_a_fine_tune(Path(name, "whole"), with_lora=False)
        share_of_a_fine_tune(Path(name, "lora"), with_lora=True)
        torch.set_num_threads(1)
        share_of_the_loop(Path(name, "batched"), ready=False)
        share_of_the_loop(Path(name, "ready"), ready=True)
