"""The default mode averages gradients as torch's DDP does, and while the backward pass runs."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn
from torch.utils.checkpoint import checkpoint

import orchestra
from tests.invariance.ranks import on_ranks
from tests.ranks.fillers import saving_format_1
from tests.ranks.parts import rows, trainer
from tests.support.toys import Crash, CrashAt

PLAIN = {"optim": "sgd", "max_grad_norm": 0, "lr_scheduler_type": "constant", "save_steps": 1}
PLAIN |= {"gradient_accumulation_steps": 1, "num_train_epochs": 1}


class Wide(nn.Module):
    """It has two buckets, and an unused parameter in the one that leaves first."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(3, 600), nn.Linear(600, 600), nn.Linear(600, 7))
        self.unused = nn.Linear(2, 2)

    def forward(self, x, labels):
        return {"loss": (self.layers(x).sum() - labels).square().mean() / 100}


def beside_ddp(folder):
    with saving_format_1(), pytest.raises(Crash):
        trainer(folder, Wide, rows(12), callbacks=[CrashAt(2)], **PLAIN).train()
    (built := trainer(folder, Wide, rows(12), **PLAIN)).train("auto")
    orchestra.set_seed(0)
    model = Wide()
    model.loss = nn.Parameter(torch.zeros(1))  # format 1 had it travel as the first parameter
    wrapped = nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02)
    saved = load_file(folder / "checkpoint-1/model.safetensors")
    model.load_state_dict(saved, strict=False)
    for step in (2, 3, 4):
        row = rows(12)[orchestra.Run(folder).rows(step)[dist.get_rank()]]
        wrapped(*(torch.tensor(row[name])[None] for name in ("x", "labels")))["loss"].backward()
        optimizer.step()
        optimizer.zero_grad()
    own = built.model.state_dict()
    return [name for name, value in own.items() if not torch.equal(value, model.state_dict()[name])]


def test_a_run_of_format_1_keeps_the_roundings_of_ddp_on_three_ranks(tmp_path):
    assert on_ranks(3, beside_ddp, tmp_path) == [[]] * 3


class Recomputed(Wide):
    """Its last layer gets two gradients, which a search of the graph does not find."""

    def forward(self, x, labels):
        hidden = self.layers[:2](x)
        outputs = [checkpoint(self.layers[2], hidden * k, use_reentrant=True) for k in (1, 2)]
        return {"loss": (sum(outputs).sum() - labels).square().mean() / 100}


def order_and_weights(folder):
    order = []

    def all_reduce(*given, send=dist.all_reduce, **options):
        order.append("bucket")
        return send(*given, **options)

    built = trainer(folder / "wide", Wide, rows(4), **PLAIN)
    built.model.layers[0].bias.register_hook(lambda _: order.append("first layer"))
    with mock.patch.object(dist, "all_reduce", all_reduce):
        built.train()
    return order[-3:], recomputed(folder / "recomputed")


def recomputed(folder, **arguments):
    (built := trainer(folder, Recomputed, rows(6), **{**PLAIN, **arguments})).train()
    return built.model.layers[2].bias.tolist()


def test_a_bucket_leaves_during_the_backward_pass_unless_gradients_arrive_in_parts(tmp_path):
    alone = recomputed(tmp_path / "alone", gradient_accumulation_steps=2)

    for order, weights in on_ranks(2, order_and_weights, tmp_path):
        assert order == ["bucket", "first layer", "bucket"]
        assert weights == pytest.approx(alone, abs=1e-5)


class InParts(orchestra.Trainer):
    def compute_loss(self, model, inputs, **_):
        self.accelerator.backward(model(**inputs)["loss"] / self.args.gradient_accumulation_steps)
        return model(**inputs)["loss"] / 2


class Casting(orchestra.TrainerCallback):
    """That gives the layer's parameters new nodes in the graph."""

    def on_step_end(self, args, state, control, model, **kwargs):
        model.layers[1].double().float()


def with_late_gradients(folder, **arguments):
    found = []
    for name, case in {"parts": {"kind": InParts}, "cast": {"callbacks": [Casting()]}}.items():
        (built := trainer(folder / name, Wide, rows(6), **case, **{**PLAIN, **arguments})).train()
        found.append(built.model.layers[1].bias.detach().numpy())
    return found


def test_no_bucket_leaves_without_a_gradient_that_is_still_to_come(tmp_path):
    alone = with_late_gradients(tmp_path / "alone", gradient_accumulation_steps=2)

    for weights in on_ranks(2, with_late_gradients, tmp_path):
        torch.testing.assert_close(weights, alone)
