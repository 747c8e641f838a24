"""How long a save holds training up: `python benchmarks/saves.py [MB]`."""

import os
import statistics
import sys
import tempfile
import time

import torch
from safetensors.torch import save_file

import orchestra

ROUNDS = 5


class Wide(torch.nn.Module):
    def __init__(self, megabytes):
        super().__init__()
        count = megabytes * 1_000_000 // (3 * 4 * 20)  # AdamW keeps two more of each
        self.weights = torch.nn.ParameterList(torch.randn(count) for _ in range(20))

    def forward(self, x):
        return {"loss": sum(weight.mean() for weight in self.weights) * x.mean()}


def stall_of(model, folder, **arguments):
    """Return the time of a run's second save, once the first is on the disk, and its tensors."""
    times, committed = {}, []

    class Timer(orchestra.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            control.should_save = not times or (bool(committed) and "second" not in times)
            if control.should_save:
                times["second" if times else "first"] = time.perf_counter()

        def on_step_begin(self, args, state, control, **kwargs):
            if "second" in times:
                times["stall"] = time.perf_counter() - times["second"]
                control.should_training_stop = True

    args = orchestra.TrainingArguments(
        folder, max_steps=10_000, save_steps=10_000, disable_tqdm=True, **arguments
    )
    trainer = orchestra.Trainer(model, args, train_dataset=[{"x": 1.0}] * 80, callbacks=[Timer()])
    trainer.remove_callback(orchestra.PrinterCallback)
    trainer.bus.subscribe(orchestra.events.CheckpointCommitted, committed.append)
    trainer.train()
    moments = [v for state in trainer.optimizer.state.values() for v in state.values()]
    return times["stall"], [*model.state_dict().values(), *moments]


def plain_save(tensors, folder):
    began = time.perf_counter()
    save_file(
        {str(index): tensor for index, tensor in enumerate(tensors)}, path := f"{folder}/plain"
    )
    with open(path) as file:
        os.fsync(file.fileno())
    return time.perf_counter() - began


def plain_copy(tensors):
    buffers = [tensor.clone() for tensor in tensors]
    began = time.perf_counter()
    for buffer, tensor in zip(buffers, tensors, strict=True):
        buffer.copy_(tensor)
    return time.perf_counter() - began


def main(megabytes=1200):
    model, rounds = Wide(int(megabytes)), []
    for _ in range(ROUNDS):
        with tempfile.TemporaryDirectory() as folder:
            foreground, tensors = stall_of(model, f"{folder}/foreground")
            plain = plain_save(tensors, folder)
            background = stall_of(model, f"{folder}/background", save_async=True)[0]
            rounds.append([(foreground, plain), (background, plain_copy(tensors))])
    names = ["foreground, over safetensors with fsync", "background, over a copy into used buffers"]
    for name, pairs in zip(names, zip(*rounds, strict=True), strict=True):
        own, base = (statistics.median(each) * 1e3 for each in zip(*pairs, strict=True))
        ratios = sorted(a / b for a, b in pairs)
        spread = f"{ratios[0]:.2f} to {ratios[-1]:.2f}"
        print(f"{name}: {own:.0f} / {base:.0f} ms, {statistics.median(ratios):.2f} ({spread})")


if __name__ == "__main__":
    main(*sys.argv[1:])
