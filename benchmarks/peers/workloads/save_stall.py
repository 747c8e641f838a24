"""How long a save of 1.2 GB of weights and AdamW state holds training up. A first save, which
allocates any buffers, is not timed, and each save is on the disk before the next begins. Only
Orchestra's have checksums. The files go to the temporary folder, so `TMPDIR` chooses the disk.
Orchestra clips gradients, as by default. Without that, the save has to measure their norm.
"""

import os
import statistics
import time
from functools import partial

import torch

from benchmarks.peers import trainers
from benchmarks.peers.definitions import Target, Workload

MEGABYTES, TENSORS, SAVES = 1200, 20, 3


class Wide(torch.nn.Module):
    def __init__(self):
        super().__init__()
        count = MEGABYTES * 10**6 // (3 * 4 * TENSORS)  # AdamW keeps two more of each
        self.weights = torch.nn.ParameterList(torch.rand(count) for _ in range(TENSORS))

    def forward(self, x):
        return {"loss": sum(weight.mean() for weight in self.weights) * x.mean()}


def trained_tensors():
    model = Wide()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    model(torch.ones(1))["loss"].backward()
    optimizer.step()
    moments = [value for state in optimizer.state.values() for value in state.values()]
    return {str(n): tensor for n, tensor in enumerate([*model.state_dict().values(), *moments])}


def outcome(stalls, sizes):
    work = {"MB in each save": [round(size / 10**6) for size in sizes]}
    return statistics.median(stalls[1:]) * 1e3, work


def sizes_of(saves):
    return [sum(file.stat().st_size for file in save.rglob("*")) for save in saves]


def with_copy(folder):
    tensors, stalls = trained_tensors(), []
    buffers = {name: torch.empty_like(tensor) for name, tensor in tensors.items()}
    for _ in range(SAVES):
        began = time.perf_counter()
        for name, tensor in tensors.items():
            buffers[name].copy_(tensor)
        stalls.append(time.perf_counter() - began)
    return outcome(stalls, [sum(buffer.nbytes for buffer in buffers.values())] * SAVES)


def with_orchestra(folder, *, save_async, max_grad_norm=1.0):
    import orchestra

    began, stalls, committed = [], [], []

    class Timer(orchestra.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            if len(stalls) == SAVES:
                control.should_training_stop = True
            elif len(committed) == len(began):
                control.should_save = True
                began.append(time.perf_counter())

        def on_step_begin(self, args, state, control, **kwargs):
            if len(stalls) < len(began):
                stalls.append(time.perf_counter() - began[-1])

    arguments = trainers.plain_arguments(
        folder / "run",
        max_steps=10_000,
        optim="adamw_torch_fused",
        save_async=save_async,
        max_grad_norm=max_grad_norm,
    )
    trainer = orchestra.Trainer(
        Wide(),
        orchestra.TrainingArguments(**arguments),
        train_dataset=[{"x": 1.0}] * 80_000,
        callbacks=[Timer()],
    )
    trainer.bus.subscribe(orchestra.events.CheckpointCommitted, committed.append)
    trainers.require_journal(folder / "run", trainer.train().global_step)
    return outcome(stalls, sizes_of(folder.glob("run/checkpoint-*")))


def with_async_save(folder):
    from torch.distributed.checkpoint import async_save
    from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

    options = StagingOptions(
        use_pinned_memory=False,
        use_shared_memory=False,
        use_async_staging=False,
        use_non_blocking_copy=False,
    )
    tensors, stager, stalls = trained_tensors(), DefaultStager(options), []
    for number in range(SAVES):
        path, began = folder / f"save-{number}", time.perf_counter()
        written = async_save(tensors, checkpoint_id=path, async_stager=stager, no_dist=True)
        stalls.append(time.perf_counter() - began)
        written.result()
    return outcome(stalls, sizes_of(folder.glob("save-*")))


def with_safetensors(folder):
    from safetensors.torch import save_file

    tensors, stalls = trained_tensors(), []
    for number in range(SAVES):
        path, began = folder / f"save-{number}", time.perf_counter()
        save_file(tensors, path)
        with path.open() as file:
            os.fsync(file.fileno())
        stalls.append(time.perf_counter() - began)
    return outcome(stalls, [path.stat().st_size for path in folder.glob("save-*")])


WORKLOAD = Workload(
    description=__doc__,
    unit="ms",
    work={"MB in each save": [MEGABYTES] * SAVES},
    limit={"A copy into used buffers": with_copy},
    orchestra={
        "Orchestra, background": partial(with_orchestra, save_async=True),
        "Orchestra, background, no clipping": partial(
            with_orchestra, save_async=True, max_grad_norm=0
        ),
        "Orchestra, foreground": partial(with_orchestra, save_async=False),
    },
    peers={"async_save, reused stager": with_async_save, "safetensors and fsync": with_safetensors},
    targets=[
        Target("Orchestra, background", ["async_save, reused stager"], at_most=1.2),
        Target("Orchestra, background, no clipping", ["async_save, reused stager"], at_most=1.2),
        Target("Orchestra, foreground", ["safetensors and fsync"], at_most=1.25),
    ],
)
