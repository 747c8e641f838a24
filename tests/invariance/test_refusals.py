"""What would make a rank-invariant run depend on its ranks is refused, by name."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn

import orchestra
from orchestra import events
from tests.invariance import jobs
from tests.invariance.ranks import on_ranks
from tests.ranks.parts import Net, pipeline, rows, whole_weights
from tests.support.toys import linear_model


@pytest.fixture(autouse=True)
def _keep_threads(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


def net_with(wrap):
    model = Net()
    model.layers[0] = wrap(model.layers[0])
    return model


def after(layer):
    return partial(net_with, lambda first: nn.Sequential(first, layer()))


class Counting(nn.Module):
    def __init__(self, first_counted=0):
        super().__init__()
        self.calls, self.first_counted = 0, first_counted

    def forward(self, x):
        self.calls += not self.first_counted
        return x


class Seeded(nn.Module):
    def __init__(self):
        super().__init__()
        self.generator = torch.Generator()

    def forward(self, x):
        return x + torch.rand((), generator=self.generator)


class Renormed(Net):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(3, 2, max_norm=0.1)

    def forward(self, x, labels):
        return super().forward(x + self.table(labels.long()).sum(), labels)


class CountingCollator:
    calls = 0

    def __call__(self, items):
        self.calls += 1
        return jobs.drawing_collator(items)


class Mixup(orchestra.TrainerCallback):
    def on_step_begin(self, args, state, control, **kwargs):
        kwargs["batch"]["x"].mul_(0.5)


class Annealing(orchestra.TrainerCallback):
    def on_substep_end(self, args, state, control, model, **kwargs):
        model.layers[1].p += 0.01


class Logging(orchestra.Trainer):
    def compute_loss(self, model, inputs, **_):
        self.log({"own": (loss := model(**inputs)["loss"]).item()})
        return loss


def queueing(model):
    def loss(outputs, labels, **_):
        queue.copy_(labels[0])
        return outputs["logits"].mean()

    queue = torch.full([1], 9.0)
    forward = model.forward
    model.forward = lambda x: forward(x, x[:, 0])
    return {"parts": {"queue": queue}, "compute_loss_func": loss}


def given(**parts):
    return {"given": lambda _: parts}


spectral = nn.utils.parametrizations.spectral_norm
REFUSED = {
    r"model.layers.0.1 \(SyncBatchNorm\) mixes": {"model": after(lambda: nn.SyncBatchNorm(5))},
    "changed model.layers.0.1.*running_mean": {
        "model": after(lambda: nn.BatchNorm1d(5, momentum=None))
    },
    "changed model.*_u": {"model": after(lambda: spectral(nn.Linear(5, 5)))},
    "changed model.layers.0.1.calls.*mark_as_cache": {"model": after(Counting)},
    "changed model.layers.0.1.generator": {"model": after(Seeded)},
    "changed model.table.weight": {"model": Renormed},
    "changed data_collator.calls": given(data_collator=CountingCollator()),
    "changed .*queue": {"given": queueing, "eval_strategy": "no"},
    "on_step_begin hook has changed the batch": given(callbacks=[Mixup()]),
    r"changed model.layers.1.p \(in on_substep_end": given(callbacks=[Annealing()]),
    "changed the logs": {"kind": Logging},
    "has sparse gradients": {"model": after(lambda: nn.Embedding(3, 2, sparse=True))},
    "torch.compile chooses": {"torch_compile": True},
    "LBFGS evaluates a step several times": {"given": jobs.with_optimizer(torch.optim.LBFGS)},
    "is for a torch.nn.Module": {"model": linear_model},
    "no whole number of batches.* such as 12": {"global_train_batch_size": 11},
    "makes it 5. Give only one": {"gradient_accumulation_steps": 2},
    "own batches, of 3 rows": {"data": pipeline(9).batch(3)},
    "own batches, of 4 rows": {"data": torch.utils.data.DataLoader(rows(9), 4)},
}


@pytest.mark.parametrize("message", REFUSED)
def test_it_is_refused_before_the_first_update(tmp_path, message):
    ended = []

    def train():
        built = jobs.trainer(tmp_path, **REFUSED[message])
        built.bus.subscribe(events.GradientsReady, ended.append)
        built.train()

    with pytest.raises(ValueError, match=message):
        train()
    assert not ended


def test_a_cache_and_a_weight_that_each_pass_computes_are_let_through(tmp_path):
    class Cached(Counting):
        pass

    orchestra.mark_as_cache(Cached, "calls")
    with pytest.warns(FutureWarning, match="deprecated"):
        layers = nn.Sequential(Cached(), nn.utils.weight_norm(nn.Linear(5, 5)))

    assert jobs.trainer(tmp_path, after(lambda: layers)).train().global_step == 4


def test_state_that_only_later_batches_leave_is_named_in_a_warning(tmp_path, caplog):
    built = jobs.trainer(
        tmp_path, after(lambda: Counting(1)), rows(1), max_steps=500, eval_strategy="no"
    )
    counting = built.model.layers[0][1]
    built.bus.subscribe(events.StepEnded, lambda _: setattr(counting, "first_counted", 0))
    built.train()

    assert "up to step 500: a batch has changed model.layers.0.1.calls" in caplog.text


def test_a_hook_that_reads_one_ranks_outputs_is_named_in_a_warning(tmp_path, caplog):
    class Accuracy(orchestra.TrainerCallback):
        def on_step_end(self, args, state, control, outputs, **kwargs):
            pass

    jobs.trainer(tmp_path, **given(callbacks=[Accuracy()])).train()

    assert "Accuracy.on_step_end gets only this rank's outputs" in caplog.text


def test_the_setting_cannot_be_assigned_later(tmp_path):
    built = jobs.trainer(tmp_path, rank_invariant=False)
    built.args.rank_invariant = True

    with pytest.raises(ValueError, match="since the Trainer was made"):
        built.train()


class Averaging(nn.Module):
    def forward(self, x):
        dist.all_reduce(mean := x.detach().mean())
        return x - mean


class TwoPasses(orchestra.Trainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        for _ in range(2):
            (loss := model(**inputs)["loss"]).backward()
        return loss.detach()


class Routed(Net):
    """From the step *first* on, the two ranks choose different heads."""

    def __init__(self, first):
        super().__init__()
        self.heads, self.first, self.step = nn.ModuleList([nn.Linear(3, 3) for _ in "ab"]), first, 1

    def forward(self, x, labels):
        return super().forward(self.heads[dist.get_rank() * (self.step >= self.first)](x), labels)


class Stepping(orchestra.TrainerCallback):
    def on_step_end(self, args, state, control, model, **kwargs):
        model.step += 1


def refusals_of_ranks(folder):
    cases = [
        {"model": after(Averaging)},
        {"given": jobs.with_optimizer(torch.optim.Adafactor), "fsdp": True},
        *(
            {"model": partial(Routed, first), "fsdp": True, **given(callbacks=[Stepping()])}
            for first in (1, 2)
        ),
        {"kind": TwoPasses, "fsdp": True},
    ]
    found = []
    for number, case in enumerate(cases):
        with pytest.raises(ValueError, match=r"rank_invariant cannot|after its bucket") as refused:
            jobs.trainer(folder / str(number), **case).train()
        found.append(str(refused.value))
    return found


def test_what_only_several_ranks_show_is_refused_there(tmp_path):
    for collective, optimizer, *routes, passes in on_ranks(2, refusals_of_ranks, tmp_path):
        assert "calls a collective" in collective
        assert "Adafactor updates a shard otherwise" in optimizer
        assert ["run different parts" in each for each in routes] == [True, True]
        assert "call backward() once" in passes


def with_two_passes(folder):
    (built := jobs.trainer(folder, kind=TwoPasses)).train()
    return whole_weights(built)


def test_without_fsdp_a_step_may_have_several_backward_passes(tmp_path):
    assert on_ranks(2, with_two_passes, tmp_path / "2") == [with_two_passes(tmp_path / "1")] * 2
