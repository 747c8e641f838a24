"""Under `rank_invariant` a run has the bits of one process, which are those of plain torch."""

from functools import partial

import pytest
import torch

import orchestra
from tests.invariance import jobs
from tests.invariance.ranks import on_ranks
from tests.ranks.parts import Net, rows, whole_weights

MODES = ("ddp", "fsdp")


def check(folder, names, counts, modes=MODES, **options):
    [alone] = on_ranks(1, jobs.play, folder / "1", names, ["ddp"], **options)
    for count in counts:
        expected = {(name, mode): alone[name, "ddp"] for name in names for mode in modes}
        found = on_ranks(count, jobs.play, folder / str(count), names, modes, **options)
        assert found == [expected] * count
        for name, mode in expected:
            history = jobs.history_of(folder / str(count) / f"{name} {mode}")
            assert history == jobs.history_of(folder / "1" / f"{name} ddp"), (name, mode)


def test_three_ranks_have_the_weights_the_optimiser_and_the_history_of_one(tmp_path):
    check(tmp_path, list(jobs.QUICK), [3])


@pytest.mark.long
@pytest.mark.parametrize("name", [*jobs.QUICK, *jobs.MORE])
def test_so_have_two_and_four_in_every_kind_of_job(tmp_path, name):
    check(tmp_path, [name], [2, 4])


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "names", [list(jobs.QUICK), ["fp16", "several buckets", "guarded"], ["llama"]], ids=str
)
def test_so_have_ranks_on_gpus(tmp_path, names, mode):
    backend = "nccl" if torch.cuda.device_count() > 1 else "gloo"  # which lets ranks share a GPU
    on_gpus = {"CUDA_VISIBLE_DEVICES": None}
    check(tmp_path, names, [2], [mode], variables=on_gpus, ddp_backend=backend)


def trained(folder, **arguments):
    (built := jobs.trainer(folder, **arguments)).train()
    return whole_weights(built), built.state.log_history


def test_without_draws_or_clipping_the_weights_are_those_of_plain_accumulation(tmp_path):
    weights, logs = trained(tmp_path / "plain", rank_invariant=False, max_grad_norm=0)
    for own, own_logs in on_ranks(2, trained, tmp_path / "invariant", max_grad_norm=0):
        assert own == weights
        for name in ("loss", "grad_norm", "eval_loss"):
            values = [[each[name] for each in log if name in each] for log in (own_logs, logs)]
            assert values[0] == pytest.approx(values[1], rel=1e-6)


def in_plain_and_invariant_steps(folder, model):
    found = []
    for is_invariant in (False, True):
        arguments = {"optim": "sgd", "max_grad_norm": 0, "eval_strategy": "no", "max_steps": 2}
        arguments |= {"save_strategy": "no", "rank_invariant": is_invariant}
        (built := jobs.trainer(folder / str(is_invariant), model, **arguments)).train()
        found.append({name: v.numpy()[:9] for name, v in built.model.state_dict().items()})
    return found


@pytest.mark.parametrize("model", [jobs.Noting, jobs.Aliased])
def test_the_gradients_are_those_of_plain_torch(tmp_path, model):
    [(plain, invariant)] = on_ranks(1, in_plain_and_invariant_steps, tmp_path, model)

    torch.testing.assert_close(invariant, plain, rtol=1e-4, atol=1e-12)


def test_clipping_and_running_statistics_are_those_of_torch(tmp_path):
    plain, own = (
        on_ranks(1, trained, tmp_path / name, model=jobs.Convolving, optim="sgd", **arguments)[0][0]
        for name, arguments in {"plain": {"rank_invariant": False}, "invariant": {}}.items()
    )

    assert plain["twice.num_batches_tracked"] == 28
    for name, values in plain.items():
        torch.testing.assert_close(torch.tensor(own[name]), torch.tensor(values))


class Steep(torch.nn.Module):
    def __init__(self, gradient):
        super().__init__()
        self.gradient, self.w = gradient, torch.nn.Parameter(torch.zeros(gradient.shape))

    def forward(self, x, labels):
        return {"loss": (self.w * self.gradient).sum()}


def norms(folder, gradients):
    return [
        trained(folder / str(number), model=partial(Steep, each), data=rows(1), **ONE_STEP)[1][0]
        for number, each in enumerate(gradients)
    ]


ONE_STEP = {"max_steps": 1, "eval_strategy": "no", "save_strategy": "no"}


def test_the_gradients_norm_is_right_at_any_scale(tmp_path):
    drawn = torch.randn(300_000, generator=torch.Generator().manual_seed(0))
    ends = [torch.tensor([each]) for each in (1e4, torch.inf, torch.nan)]
    gradients = [drawn * scale for scale in (0, 1e-30, 1, 1e30)]
    gradients += [torch.cat([drawn, end]) for end in ends]

    found = [log["grad_norm"] for log in on_ranks(2, norms, tmp_path, gradients)[0]]

    expected = [each.double().norm().item() for each in gradients]
    assert found == pytest.approx(expected, rel=1e-5, abs=0, nan_ok=True)


def test_each_batch_and_each_step_has_draws_of_its_own(tmp_path):
    class Drawing(Net):
        def forward(self, x, labels):
            draws.append(torch.rand(()).item())
            return super().forward(x, labels)

    draws, threads = [], torch.get_num_threads()
    try:
        for seed in (1, 2):
            jobs.trainer(tmp_path / str(seed), Drawing, seed=seed).train()
    finally:
        torch.set_num_threads(threads)

    assert len(set(draws)) == len(draws) == 2 * 2 * (7 + 3)


@pytest.mark.parametrize("kind", [orchestra.Trainer, jobs.OwnStep])
def test_in_the_default_mode_too_a_global_batch_keeps_the_rows_of_each_step(tmp_path, kind):
    default = {"rank_invariant": False, "optim": "sgd", "kind": kind, "max_grad_norm": 0}
    alone, _ = trained(
        tmp_path / "1", global_train_batch_size=None, gradient_accumulation_steps=5, **default
    )
    weights, _ = on_ranks(3, trained, tmp_path / "3", **default)[0]

    one, three = (orchestra.Run(tmp_path / name) for name in "13")
    assert list(map(three.rows, range(1, 5))) == list(map(one.rows, range(1, 5)))
    for name, values in alone.items():
        torch.testing.assert_close(torch.tensor(weights[name]), torch.tensor(values))
