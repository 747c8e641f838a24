"""What only a GPU can show. `python -m pytest -m gpu` runs these, and the few in other files."""

import json
import os
import subprocess
import sys
from collections import namedtuple
from contextlib import suppress
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence

import orchestra
from tests.ranks.launching import LOOPBACK, PATIENCE, ROOT, free_port, torchrun
from tests.ranks.parts import Net, rows, trainer, whole_weights
from tests.support.toys import Crash, CrashAt

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]

Nested = namedtuple("Nested", "values packed")


def test_named_tuples_and_packed_sequences_in_a_batch_reach_the_gpu():
    class Reader(Net):
        def forward(self, x, labels):
            assert [x.values.is_cuda, x.packed.data.is_cuda] == [True, True]
            assert x.packed.batch_sizes.is_cpu
            return super().forward(x.values, labels)

    def collate(items):
        batch = torch.utils.data.default_collate(items)
        return {**batch, "x": Nested(batch["x"], pack_sequence(list(batch["x"])))}

    assert trainer("run", Reader, parts={"data_collator": collate}).train().global_step == 6


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.rnn = kind(1, 8, num_layers=2, dropout=0.5, batch_first=True)

    def forward(self, x, labels):
        return {"loss": (self.rnn(x[..., None])[0].sum((1, 2)) - labels).square().mean()}


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_evaluations_timed_saves_and_a_resume_leave_cudnns_dropout_as_it_is(kind):
    model = partial(Recurrent, kind)
    (plain := trainer("plain", model, save_strategy="no")).train()
    disturbances = {"eval_strategy": "steps", "eval_steps": 2, "save_every_seconds": 1e-9}

    with pytest.raises(Crash):
        trainer("run", model, callbacks=[CrashAt(4)], **disturbances).train()
    (resumed := trainer("run", model, **disturbances)).train("auto")

    assert whole_weights(resumed) == whole_weights(plain)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_loop_of_your_own_resumes_cudnns_dropout(kind):
    def train(folder, last_step):
        orchestra.set_seed(0)
        model = Recurrent(kind).cuda()
        parts = {"model": model, "optimizer": torch.optim.SGD(model.parameters(), 0.01)}
        with suppress(Crash), orchestra.LiveRun(folder, parts, save_steps=2) as run:
            for step in run.steps(6):
                model.zero_grad()
                model(torch.ones(2, 3).cuda(), 1)["loss"].backward()
                parts["optimizer"].step()
                if step == last_step:
                    raise Crash
        return [each.tolist() for each in model.parameters()]

    train("run", 3)

    assert train("run", None) == train("plain", None)


class Offloading(torch.optim.SGD):
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            if parameter.grad is not None:
                total = self.state[parameter].setdefault("total", torch.zeros(parameter.shape))
                parameter.data -= 0.01 * total.add_(parameter.grad.cpu()).cuda()


def test_state_that_an_optimiser_keeps_on_the_cpu_resumes_there(warnings_logged):
    for steps in (2, 3):
        model = Net().cuda()
        optimizer = Offloading(model.parameters())
        parts = {"optimizers": (optimizer, None)}
        trainer("run", lambda model=model: model, parts=parts, max_steps=steps).train("auto")

    assert {state["total"].device.type for state in optimizer.state.values()} == {"cpu"}
    assert warnings_logged() == []


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_a_resume_takes_no_memory_on_a_gpu_that_the_model_is_not_on():
    trainer("run", lambda: Net().to("cuda:1"), max_steps=2).train()
    torch.cuda.reset_peak_memory_stats(0)

    trainer("run", lambda: Net().to("cuda:1"), max_steps=3).train("auto")

    assert torch.cuda.max_memory_allocated(0) == torch.cuda.memory_allocated(0)


def test_two_ranks_take_their_own_gpus_and_agree_under_sync_batch_norm():
    """With one GPU they share it, over gloo, which has no FSDP there."""
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(ROOT), os.environ["PYTHONPATH"]]),
        "GLOO_SOCKET_IFNAME": LOOPBACK,
        "NCCL_SOCKET_IFNAME": LOOPBACK,
    }
    launcher = [sys.executable, *torchrun(free_port(), "--nproc-per-node=2")]

    subprocess.run(
        [*launcher, "-m", "tests.test_gpu"], env=environment, check=True, timeout=PATIENCE
    )

    first, second = (json.loads(Path(f"rank-{rank}.json").read_text()) for rank in (0, 1))
    assert [first.pop("gpu"), second.pop("gpu")] == [0, 1 % torch.cuda.device_count()]
    assert first == second
    assert first["ddp"]["steps"] == 4


class ForbidWaits(orchestra.TrainerCallback):
    def on_step_end(self, args, state, control):
        torch.cuda.set_sync_debug_mode("error" if 2 <= state.global_step < 5 else "default")


def be_a_rank():
    rank = orchestra.TrainingArguments().process_index
    found = {"gpu": torch.ones(1).cuda().device.index}
    has_two = torch.cuda.device_count() > 1
    common = {"gradient_accumulation_steps": 1, "ddp_timeout": 120, "logging_strategy": "no"}
    built = trainer(
        "ddp",
        lambda: nn.SyncBatchNorm.convert_sync_batchnorm(Net(normalizes=True)),
        rows(9),
        per_device_train_batch_size=3,
        ddp_backend=None if has_two else "gloo",
        **common,
    )
    found["ddp"] = {"steps": built.train().global_step, "weights": whole_weights(built)}
    if has_two:
        built = trainer("fsdp", data=rows(24), fsdp=True, bf16=True, max_steps=6, **common)
        built.add_callback(ForbidWaits())
        built.train()
        found["fsdp"] = whole_weights(built)
    Path(f"rank-{rank}.json").write_text(json.dumps(found))


if __name__ == "__main__":
    be_a_rank()
