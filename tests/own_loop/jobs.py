"""Loops as users write them. Each gets a function that opens its run, and returns its weights."""

import json
import multiprocessing
import os
import random
import signal
from collections import deque, namedtuple
from contextlib import nullcontext
from datetime import timedelta
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

import orchestra

Transition = namedtuple("Transition", "state action reward following")


class Augmented:
    def __init__(self, count):
        self.rows, self.rng = torch.randn(count, 4), np.random.default_rng(1)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        noise = random.random() + np.random.random() + self.rng.random()
        return self.rows[index] + torch.randn(4) / 10 + noise / 10


def net(outputs=1):
    return nn.Sequential(
        nn.Linear(4, 16), nn.BatchNorm1d(16), nn.Dropout(0.2), nn.Tanh(), nn.Linear(16, outputs)
    )


def gan(live, **workers):
    """3 epochs of 4 steps."""
    maker, judge = net(4), net()
    for_maker, for_judge = (torch.optim.Adam(each.parameters(), 0.01) for each in (maker, judge))
    ema = torch.optim.swa_utils.AveragedModel(
        maker, multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn(0.9)
    )
    scheduler = torch.optim.lr_scheduler.ExponentialLR(for_maker, 0.5)
    loader = DataLoader(Augmented(16), 4, shuffle=True, **workers)
    parts = {"nets": [maker, judge, ema], "optimizers": [for_maker, for_judge], "lr": scheduler}
    with live(parts) as run:
        for _ in run.epochs(3):
            for real in run.batches(loader):
                fake = maker(torch.randn(4, 4))
                judge_loss = (judge(fake.detach()) - judge(real)).sigmoid().mean()
                for_judge.zero_grad()
                judge_loss.backward()
                for_judge.step()
                loss = -judge(fake).sigmoid().mean()
                for_maker.zero_grad()
                loss.backward()
                for_maker.step()
                ema.update_parameters(maker)
                run.log(loss=loss, judge_loss=judge_loss)
            scheduler.step()
            run.log_evaluation(loss=ema(torch.randn(4, 4)).square().mean())
    return nn.ModuleList([maker, judge, ema])


def dqn(live):
    online, target = nn.Linear(4, 2), nn.Linear(4, 2)
    optimizer, rng = torch.optim.RMSprop(online.parameters()), np.random.default_rng(0)
    buffer, world = deque(maxlen=40), {"state": np.zeros(4, "float32")}
    parts = {"nets": (online, target), "optimizer": optimizer, "buffer": buffer, "world": world}
    with live({**parts, "rng": rng}, save_steps=20) as run:
        for step in run.steps(60):
            state = world["state"]
            best = int(online(torch.from_numpy(state)).argmax())
            action = random.randrange(2) if random.random() < 0.3 else best
            world["state"] = np.tanh(state + action - rng.random(4, "float32"))
            buffer.append(Transition(state, action, float(state.sum()), world["state"]))
            if len(buffer) < 8:
                continue
            drawn = random.sample(buffer, 8)
            states, following = (
                torch.tensor(np.stack([getattr(each, name) for each in drawn]))
                for name in ("state", "following")
            )
            goal = torch.tensor([each.reward for each in drawn]) + target(following).amax(1) / 2
            values = online(states)[range(8), [each.action for each in drawn]]
            loss = (values - goal.detach()).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            run.log(loss=loss)
            if step % 7 == 0:
                target.load_state_dict(online.state_dict())
    return nn.ModuleList([online, target])


def grouped(live):
    """3 epochs of 4 steps, the last of which has 2 batches."""
    model, loader = net(), DataLoader(Augmented(28), 2, shuffle=True)
    optimizer = torch.optim.AdamW(model.parameters())
    with live({"model": model, "optimizer": optimizer}) as run:
        for _ in run.epochs(3):
            for batches in run.batches(loader, group=4):
                for batch in batches:
                    (loss := model(batch).square().mean() / len(batches)).backward()
                    run.log(loss=loss)
                optimizer.step()
                optimizer.zero_grad()
    return model


def validated(live, has_generator):
    generator, total = torch.Generator() if has_generator else None, torch.zeros(1)
    loader = DataLoader([1.0], num_workers=1, persistent_workers=True, generator=generator)
    with live({"total": total}) as run:
        for _ in run.steps(4):
            run.log_evaluation(loss=sum(loader).item() + total.add_(torch.rand(1)).item())
    return nn.ParameterList([total])


def accelerated(live, accumulation=1, is_part=True):
    """3 epochs of 4 steps."""
    accelerator, model = Accelerator(cpu=True, gradient_accumulation_steps=accumulation), net()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    model, optimizer, loader, scheduler = accelerator.prepare(
        model,
        optimizer,
        DataLoader(Augmented(16), 4, shuffle=True),
        torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9),
    )
    parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    with live(parts | ({"accelerator": accelerator} if is_part else {})) as run:
        for _ in run.epochs(3):
            for batch in run.batches(loader):
                with accelerator.accumulate(model) if accumulation > 1 else nullcontext():
                    accelerator.backward(loss := model(batch).square().mean())
                    optimizer.step()
                    scheduler.step()
                    optimizer.zero_grad()
                run.log(loss=loss, has_stepped=accelerator.sync_gradients)
    return model


def ddp(live, **wrapping):
    """3 epochs of 4 steps. Each rank has its own draws and sum, and only rank 0 logs."""
    rows, model = Augmented(16 * dist.get_world_size()), net()
    wrapped = nn.parallel.DistributedDataParallel(model, **wrapping)
    optimizer, total = torch.optim.Adam(model.parameters(), 0.01), torch.zeros(1)
    loader = DataLoader(rows, 4, sampler=DistributedSampler(rows))
    torch.manual_seed(dist.get_rank())
    with live({"model": wrapped, "optimizer": optimizer, "total": total}) as run:
        for epoch in run.epochs(3):
            loader.sampler.set_epoch(epoch)
            for batch in run.batches(loader):
                (loss := wrapped(batch).square().mean()).backward()
                optimizer.step()
                optimizer.zero_grad()
                total += loss.detach() + torch.rand(1)
                if dist.get_rank() == 0:
                    run.log(loss=loss)
            if dist.get_rank() == 0:
                run.log_evaluation(loss=total.item())
    model.register_buffer("total", total)
    return model


def sharded(live):
    from torch.distributed.fsdp import fully_shard

    with live({"model": fully_shard(nn.Linear(4, 4))}):
        pass


def main(rank, *, folder, job, ranks, options, arguments, stop):
    """*stop* is a signal's name and a step, at whose start it comes. SIGTERM comes to one rank."""

    def interrupt(event):
        if stop and event.step == stop[1] and (rank == ranks - 1 or stop[0] == "SIGKILL"):
            if "freezes workers" in stop:
                workers = [each.pid for each in multiprocessing.active_children()]
                Path("workers.json").write_text(json.dumps(workers))
                for worker in workers:
                    os.kill(worker, signal.SIGSTOP)
            signal.raise_signal(signal.Signals[stop[0]])

    def live(parts, **own):
        common = {"save_steps": 1, "logging_steps": 3, "save_total_limit": 2, "ddp_timeout": 120}
        run = orchestra.LiveRun("run", parts, disable_tqdm=True, **common | own | arguments)
        run.bus.subscribe(orchestra.events.StepBegan, interrupt)
        return run

    if ranks > 1:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks))
        meeting = Path(folder, "rendezvous").as_uri()  # so that nothing listens on a port for it
        dist.init_process_group("gloo", meeting, timedelta(minutes=2), ranks, rank)
    orchestra.set_seed(0)
    weights = globals()[job](live, **options).state_dict()
    Path(f"weights-{rank}.json").write_text(json.dumps({k: v.tolist() for k, v in weights.items()}))
    if ranks > 1:
        dist.barrier()
