"""Tensors of the layouts and dtypes that safetensors lacks resume exactly, or are refused early."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import orchestra
import orchestra.hapi
from orchestra import Run
from orchestra.errors import UnstorableError
from tests.support.toys import Crash, CrashAt, linear_model, make_trainer, rows, scripted_metric

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")


def matrix(step):
    """It has other elements, and another number of them, at each step."""
    return torch.arange(1.0, 37).reshape(6, 6).mul(1 + step / 7).tril(step - 3)


def uncoalesced(step):
    indices = [[4, 0, 4, *range(step)], [1, 1, 1, *range(step)]]
    return torch.sparse_coo_tensor(indices, matrix(9)[0, :1].repeat(3 + step), (9, 9))


def viewed(dtype):
    return lambda step: matrix(step).to(torch.uint8).view(dtype)


KINDS = {
    "coo": lambda step: matrix(step).to_sparse(),
    "uncoalesced": uncoalesced,
    "vast": lambda step: torch.sparse_coo_tensor([[step], [1]], [1.0], (10**7, 10**7)),
    "csr": lambda step: matrix(step).to_sparse_csr(),
    "csc": lambda step: matrix(step).to_sparse_csc(),
    "bsr": lambda step: matrix(step).to_sparse_bsr((2, 2)),
    "bsc": lambda step: matrix(step).to_sparse_bsc((2, 2)),
    "sparse_complex": lambda step: (matrix(step).double() * 1j).to_sparse(),
    "complex128": lambda step: (matrix(step).double() * (1 + 1j / 3)).T,
    "complex32": lambda step: (matrix(step) * 1j).to(torch.complex32),
    "conjugate": lambda step: (matrix(step) * 1j).conj(),
    "qint8": lambda step: torch.quantize_per_tensor(matrix(step), 1 + step, step, torch.qint8),
    "qint32": lambda step: torch.quantize_per_tensor(matrix(step), 1e-7, 0, torch.qint32),
    "by_channel": lambda step: torch.quantize_per_channel(
        matrix(step), matrix(6 + step)[0].double(), torch.arange(6), 1, torch.quint8
    ),
    "bits16": viewed(torch.bits16),
    "float8": viewed(torch.float8_e4m3fn),
    **{
        name: viewed(getattr(torch, name))
        for name in ("float4_e2m1fn_x2", "float8_e8m0fnu")
        if hasattr(torch, name)
    },
}


def shown(tensor):
    """Return all that a tensor is, as plain data."""
    if tensor.is_sparse:
        held = tensor._indices().tolist(), tensor._values().tolist(), tensor.is_coalesced()
    elif tensor.is_quantized:
        held = tensor.int_repr().tolist(), tensor.dequantize().tolist()
    elif tensor.layout != torch.strided:
        held = tensor.values().tolist(), tensor.to_dense().tolist()
    else:
        held = tensor.resolve_conj().contiguous().view(torch.uint8).tolist()
    return tensor.layout, tensor.dtype, tensor.shape, held


def at_step(step):
    return {name: shown(make(step)) for name, make in KINDS.items()}


class Holder(torch.nn.Module):
    """Each training step gives it new buffers of each kind."""

    def __init__(self, kinds=KINDS, *, persistent=True):
        super().__init__()
        self.weight, self.kinds = torch.nn.Parameter(torch.ones(2)), kinds
        self.register_buffer("steps", torch.tensor(0))
        for name, make in kinds.items():
            self.register_buffer(name, make(0), persistent=persistent)

    def forward(self, x, labels):
        if self.training:
            self.steps += 1
            for name, make in self.kinds.items():
                setattr(self, name, make(int(self.steps)))
        return {"loss": (x.float() @ self.weight - labels).square().mean(), "logits": x}

    def held(self):
        return {name: shown(getattr(self, name)) for name in self.kinds}


def trainer_of(model, folder="run", *callbacks, optimizer=None, **arguments):
    parts = {"model": model, "optimizers": (optimizer, None)}
    arguments = {"max_steps": 4, "save_steps": 2, **arguments}
    return make_trainer(folder, callbacks=callbacks, trainer=parts, **arguments)


@pytest.mark.parametrize(("persistent", "save_async"), [(True, True), (False, False)])
def test_buffers_of_every_kind_come_back(persistent, save_async, warnings_logged):
    arguments = {"save_async": save_async, "eval_strategy": "steps", "eval_steps": 2}
    with pytest.raises(Crash):
        trainer_of(Holder(persistent=persistent), "run", CrashAt(4), **arguments).train()

    stop = CrashAt(2, "on_step_begin")
    with pytest.raises(Crash):
        trainer_of(model := Holder(persistent=persistent), "run", stop, **arguments).train("auto")
    assert model.held() == at_step(2)

    trainer_of(model := Holder(persistent=persistent), **arguments).train("auto")
    assert (model.held(), Run("run").verify(), warnings_logged()) == (at_step(4), [], [])
    assert json.loads(Path("run/checkpoint-2/manifest.json").read_text())["format"] == 2


def test_the_best_model_has_them_as_they_were():
    arguments = {"eval_strategy": "steps", "eval_steps": 2, "metric_for_best_model": "score"}
    trainer = trainer_of(model := Holder(), load_best_model_at_end=True, **arguments)

    scripted_metric(trainer, [0, 9, 0, 1]).train()

    assert model.held() == at_step(2)


def test_a_rejected_step_leaves_them_as_they_were():
    data = rows(3)
    data[2]["labels"] = np.nan
    pipeline = orchestra.dataset.GeneratorDataset(data, ["x", "labels"], shuffle=False)
    parts = {"model": (model := Holder()), "train_dataset": pipeline}

    make_trainer(callbacks=[orchestra.LossGuardCallback()], trainer=parts).train()

    assert model.held() == at_step(1)


def test_a_callback_may_export_them():
    class Keeper(orchestra.TrainerCallback, orchestra.ExportableState):
        def __init__(self):
            self.kept = {name: make(0) for name, make in KINDS.items()}

        def on_step_end(self, args, state, control, **kwargs):
            self.kept = {name: make(state.global_step) for name, make in KINDS.items()}

        def state(self):
            return {"attributes": {"kept": self.kept}}

    for keeper in (Keeper(), Keeper()):
        make_trainer(callbacks=[keeper], max_steps=2).train("auto")
        assert {name: shown(each) for name, each in keeper.kept.items()} == at_step(2)


def test_as_parts_they_come_back_in_place(warnings_logged):
    def attempt(last):
        fixed = {name: make(0) for name, make in KINDS.items()}
        parts = {"module": Holder(), "fixed": dict(fixed), "new": {}, "many": []}
        with orchestra.LiveRun("run", parts, save_steps=2, disable_tqdm=True) as run:
            for step in run.steps(last):
                parts["module"](torch.ones(2), 0)
                parts["new"] |= {name: make(step) for name, make in KINDS.items()}
                parts["many"] += [KINDS["csr"](step), KINDS["complex128"](step)] * 20
                fixed["coo"].add_(KINDS["coo"](step))
                fixed["csr"].add_(KINDS["csr"](step))
                fixed["qint8"].copy_(KINDS["qint8"](step))
        listed = [*fixed.values(), *parts["new"].values(), *parts["many"]]
        return parts["module"].held(), list(map(shown, listed))

    assert attempt(2) == attempt(2)
    assert warnings_logged() == []


class Embedded(torch.nn.Module):
    """Its momentum is sparse and complex128, and its frozen layer is quantized."""

    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(10, 2, sparse=True)
        self.phase = torch.nn.Parameter(torch.randn(3, dtype=torch.complex128))
        self.frozen = torch.ao.quantization.quantize_dynamic(
            torch.nn.Sequential(torch.nn.Linear(2, 2))
        )

    def forward(self, x, labels):
        rows = self.table((x[:, 0] * 10).long()) * self.frozen(x.float())
        return {"loss": (rows.sum(1) * self.phase.abs().sum() - labels).square().mean()}


def test_an_optimisers_state_and_a_quantized_layer_resume_to_the_same_bits(warnings_logged):
    def train(folder, seed, *callbacks):
        torch.manual_seed(seed)
        optimizer = torch.optim.SGD((model := Embedded()).parameters(), 0.01, momentum=0.9)
        trainer_of(model, folder, *callbacks, optimizer=optimizer).train("auto")
        state = (optimizer.state[each]["momentum_buffer"] for each in model.parameters())
        return [shown(each.detach()) for each in (*model.parameters(), *state)]

    with pytest.raises(Crash):
        train("run", 0, CrashAt(3))

    assert train("run", 1) == train("whole", 0)
    assert warnings_logged() == []


def test_exports_keep_them(warnings_logged):
    (trainer := trainer_of(Holder())).train()
    trainer.save_model("model")
    orchestra.hapi.Model(trainer.model).save("hapi")
    orchestra.hapi.Model(loaded := Holder()).load("hapi")

    assert loaded.held() == at_step(4)
    for name in ("model.safetensors", "model_extra.json", "model_extra.safetensors"):
        assert Path("model", name).read_bytes() == Path("run/checkpoint-4", name).read_bytes()
    [warning] = warnings_logged()
    assert "cannot hold coo, uncoalesced" in warning


def test_a_numpy_model_may_have_long_doubles():
    def trainer(*callbacks):
        model = linear_model()
        model.params["w"] = np.zeros(2, np.longdouble)
        return trainer_of(model, "whole" * (not callbacks) + "run", *callbacks)

    with pytest.raises(Crash):
        trainer(CrashAt(3)).train()
    (resumed := trainer(CrashAt(9))).train("auto")
    (whole := trainer()).train()

    np.testing.assert_array_equal(resumed.model.params["w"], whole.model.params["w"], strict=True)


class Wrapper(torch.Tensor):
    """As the tensors of quantization libraries are, it is only a shell."""

    @classmethod
    def __torch_dispatch__(cls, function, types, arguments, keywords=None):
        return cls._make_wrapper_subclass(cls, (3,))


REFUSED = {
    "nested tensor": lambda _: torch.nested.nested_tensor([torch.ones(2), torch.ones(3)]),
    "a nested": lambda _: torch.nested.nested_tensor([torch.ones(2)], layout=torch.jagged),
    "meta device": lambda _: torch.ones(3, device="meta"),
    "mkldnn layout": lambda _: torch.ones(3).to_mkldnn(),
    "quint4x2": lambda _: torch.quantize_per_tensor(torch.ones(4), 1, 0, torch.quint4x2),
    "Wrapper": lambda _: Wrapper._make_wrapper_subclass(Wrapper, (3,)),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_what_cannot_be_stored_is_refused_by_name_before_the_first_step(reason):
    trainer = trainer_of(Holder({}))
    trainer.model.register_buffer("odd", REFUSED[reason](0))
    with pytest.raises(UnstorableError, match=f"Cannot store .*'odd'.*{reason}"):
        trainer.train()
    assert trainer.state.global_step == 0

    with pytest.raises(UnstorableError, match=f"Cannot store .*'odd'.*{reason}"):
        trainer.save_model("model")
    with (
        pytest.raises(UnstorableError, match=f"Cannot store .*'odd'.*{reason}"),
        orchestra.LiveRun("own", {"odd": REFUSED[reason](0)}),
    ):
        pass
