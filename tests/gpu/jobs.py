"""One attempt at a job on a GPU, in a process of its own: `python -m tests.gpu.jobs ORDER`."""

import hashlib
import json
import os
import signal
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

import orchestra
from orchestra.support import launcher

WORDS, WIDTH, STEPS = 64, 64, 14


class Tagger(nn.Module):
    """Attention, a convolution, batch statistics and dropout: each has kernels of its own."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(WORDS, WIDTH)
        self.attention = nn.TransformerEncoderLayer(WIDTH, 2, 2 * WIDTH, 0.1, batch_first=True)
        self.local = nn.Sequential(nn.Conv1d(WIDTH, WIDTH, 3, padding=1), nn.BatchNorm1d(WIDTH))
        self.head = nn.Linear(WIDTH, WORDS)

    def forward(self, x, labels):
        logits = self.head(self.local(self.attention(self.embedding(x)).mT).mT)
        # This is large enough for fp16's scaler to have to back off.
        return {"loss": 3000 * nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())}


class Scattering(Tagger):
    """A GPU adds these in whichever order its threads arrive, unless it is told not to."""

    def forward(self, x, labels):
        terms = torch.randn(1 << 20, device=x.device)
        sums = terms.new_zeros(WIDTH).index_add(0, (terms.abs() * 1e4).long() % WIDTH, terms)
        return {"loss": super().forward(x, labels)["loss"] + self.head.bias @ sums}


def rows(count=48):
    """Batches have several lengths."""
    rng = np.random.default_rng(0)
    return [rng.integers(WORDS, size=rng.integers(20, 40)) for _ in range(count)]


def collate(texts):
    length = min(map(len, texts))
    x = torch.tensor(np.stack([each[:length] for each in texts]))
    return {"x": x, "labels": x.flip(1)}


class Killer(orchestra.TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        if str(state.global_step + 1) == os.environ.get("KILL_AT"):
            os.kill(os.getpid(), signal.SIGKILL)


def trainer(folder, scatters=False, shards=False, **arguments):
    model = Scattering() if scatters else Tagger()
    if shards:
        from torch.distributed.fsdp import fully_shard

        fully_shard(model.attention)
        fully_shard(model)
    usual = {
        "per_device_train_batch_size": 4,
        "gradient_accumulation_steps": 2,
        "learning_rate": 1e-3,
        "eval_strategy": "steps",
        "eval_steps": 4,
    }
    args = orchestra.TrainingArguments(folder, **usual | arguments)
    data = {"train_dataset": rows(), "eval_dataset": rows(16), "data_collator": collate}
    return orchestra.Trainer(model, args, callbacks=[Killer()], **data)


def adopted(folder, setup, on_divergence, save_async=False, **arguments):
    from tests.adopt.setups import SETUPS

    has_gpu = torch.cuda.is_available()
    built = SETUPS[setup](folder, use_cpu=not has_gpu, dataloader_pin_memory=has_gpu, **arguments)
    built.add_callback(Killer())
    return orchestra.adopt(built, on_divergence=on_divergence, save_async=save_async)


def own_loop(folder, **arguments):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = runner = Tagger().to(device)
    average = torch.optim.swa_utils.AveragedModel(model)
    if dist.is_initialized():
        runner = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, fused=True)
    scaler = torch.amp.GradScaler(device, growth_interval=3)
    noise = torch.Generator(device).manual_seed(1)
    pins = device == "cuda"
    loader = DataLoader(rows(), 8, True, collate_fn=collate, num_workers=2, pin_memory=pins)
    parts = {"model": runner, "average": average, "optimizer": optimizer}
    parts |= {"scaler": scaler, "noise": noise}
    with orchestra.LiveRun(folder, parts, callbacks=[Killer()], **arguments) as run:
        for _ in run.epochs(3):
            for batch in run.batches(loader):
                x, labels = (each.to(device, non_blocking=True) for each in batch.values())
                kept = torch.rand(x.shape, generator=noise, device=device) > 0.1
                with torch.autocast(device, torch.float16):
                    loss = runner(x * kept, labels)["loss"]
                scaler.scale(loss).backward()
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
                average.update_parameters(model)
                run.log(loss=loss)
    return nn.ModuleList([model, average])


def digest(model):
    whole = (getattr(each, "full_tensor", each.clone)() for each in model.state_dict().values())
    return hashlib.sha256(repr([each.tolist() for each in whole]).encode()).hexdigest()


def attempt(folder, job="trainer", revisit=None, joins=False, **arguments):
    usual = {"max_steps": STEPS, "save_steps": 4, "logging_steps": 3, "disable_tqdm": True}
    arguments = usual | {"full_determinism": True, "on_divergence": "raise"} | arguments
    if launcher.world_size() > torch.cuda.device_count():
        # NCCL lets ranks share a GPU only if it takes them for several hosts.
        os.environ["NCCL_HOSTID"] = f"rank-{launcher.local_rank()}"
    found = {}
    with ExitStack() as stack:
        if joins:
            dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
            stack.callback(dist.destroy_process_group)
        orchestra.set_seed(0)
        if job == "own loop":
            model = own_loop(folder, **arguments)
        else:
            built = {"trainer": trainer, "adopted": adopted}[job](folder, **arguments)
            model = built.model
            if revisit:
                seen = built.revisit(revisit)
                found = {"loss": seen.loss, "rows": len(seen.rows)}
                found["losses"] = [] if "grpo" in arguments.get("setup", "") else seen.row_losses()
                found["norm"] = float(torch.nn.utils.get_total_norm(seen.gradients.values()))
            else:
                built.train(resume_from_checkpoint="auto")
        found |= {"weights": digest(model), "device": next(model.parameters()).device.type}
        found["backend"] = dist.get_backend() if dist.is_initialized() else None
    Path(f"{folder}-{launcher.local_rank()}.json").write_text(json.dumps(found))


if __name__ == "__main__":
    attempt(**json.loads(sys.argv[1]))
