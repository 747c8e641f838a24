"""What goes to which device. The meta device stands in for a GPU; `tests/test_gpu.py` has one."""

import dataclasses
import os
import random
from collections import OrderedDict, UserDict, defaultdict, namedtuple
from collections.abc import Mapping, MutableMapping
from contextlib import suppress
from types import MappingProxyType, SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_sequence

import orchestra
from orchestra.backends._torch.device import Mover
from orchestra.codec import packing
from orchestra.distributed import ProcessGroup, torch_group
from orchestra.state import offloaded_state
from tests.ranks.parts import Net, trainer
from tests.support.toys import Crash, CrashAt

Pair = namedtuple("Pair", "name x")


@dataclasses.dataclass(frozen=True, slots=True)
class Record:
    x: object


class ReadOnly(Mapping):
    def __init__(self, items):
        self.stored = items

    def __getitem__(self, key):
        return self.stored[key]

    def __iter__(self):
        return iter(self.stored)

    def __len__(self):
        return len(self.stored)


class Writable(ReadOnly, MutableMapping):
    def __setitem__(self, key, value):
        self.stored[key] = value

    def __delitem__(self, key):
        del self.stored[key]


class Items(list):
    pass


class Graph:
    """It moves in place, as those of graph libraries do."""

    def __init__(self, x):
        self.parts = {"x": x}

    def to(self, device):
        self.parts["x"] = torch.as_tensor(self.parts["x"]).to(device)
        return self


def by_key(kind):
    return lambda x: kind({"x": x}), lambda holder: holder["x"]


HOLDERS = {
    "named tuple": (lambda x: Pair("a", x), lambda holder: holder.x),
    "dataclass": (Record, lambda holder: holder.x),
    "namespace": (lambda x: SimpleNamespace(x=x), lambda holder: holder.x),
    "list subclass": (lambda x: Items([1, x]), lambda holder: holder[1]),
    "to": (Graph, lambda holder: holder.parts["x"]),
    "nested": (lambda x: ([Record(Pair("a", {"x": x}))],), lambda holder: holder[0][0].x.x["x"]),
    "defaultdict": by_key(lambda items: defaultdict(list, items)),
    **{
        kind.__name__: by_key(kind)
        for kind in (OrderedDict, UserDict, MappingProxyType, ReadOnly, Writable)
    },
}


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("array", [np.ones(2), torch.ones(2)], ids=["numpy", "torch"])
@pytest.mark.parametrize("kind", HOLDERS)
def test_an_array_in_any_holder_becomes_a_tensor_on_the_device_in_a_copy(kind, array, device):
    hold, find = HOLDERS[kind]

    moved = Mover(torch.device(device), pins=False).move(holder := hold(array))

    assert type(moved) is type(holder)
    assert (type(find(moved)), find(moved).device.type) == (torch.Tensor, device)
    assert find(holder) is array


def test_a_packed_sequence_moves_but_for_its_sizes_and_other_values_stay_as_they_are():
    packed = pack_sequence([torch.ones(1, 2), torch.ones(3, 2)], enforce_sorted=False)
    others = [torch.Size([2]), Record, Graph, Pair("a", "b"), np.array(["text"]), object()]

    moved, *same = Mover(torch.device("meta"), pins=False).move([packed, *others])

    assert [each.device.type for each in moved] == ["meta", "cpu", "meta", "meta"]
    assert list(map(id, same)) == list(map(id, others))


@pytest.fixture
def current_gpu(monkeypatch):
    """Rank 2 on a machine with four. The list ends with the current one."""
    chosen = [0]
    for name, value in {"WORLD_SIZE": "4", "RANK": "2", "LOCAL_RANK": "2"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: chosen[-1])
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: chosen.append(device.index))
    return chosen


@pytest.mark.parametrize(
    ("before", "use_cpu", "after"), [(0, False, 2), (0, True, 0), (3, False, 3)]
)
def test_the_arguments_give_a_rank_its_gpu_unless_the_script_has(
    before, use_cpu, after, current_gpu
):
    current_gpu.append(before)

    orchestra.TrainingArguments(use_cpu=use_cpu)

    assert current_gpu[-1] == after


def test_a_loop_of_your_own_is_left_on_the_gpu_that_it_has(current_gpu, monkeypatch):
    monkeypatch.setattr(torch_group, "join", lambda args: ProcessGroup())

    orchestra.LiveRun("run", {})

    assert current_gpu == [0]


@pytest.mark.parametrize(("saved_on", "goes_to"), [({}, None), ({"gpu": 3}, 3), ({"gpu": 4}, None)])
def test_a_tensor_returns_to_its_own_gpu_if_there_is_one(
    saved_on, goes_to, current_gpu, monkeypatch
):
    monkeypatch.setattr(torch.Tensor, "cuda", lambda tensor, gpu: gpu)
    entry = {"dtype": "torch.uint8", "shape": [1], "data": "AA==", "device": "cuda", **saved_on}

    assert packing.unpack({"$array": entry}, {}) == goes_to


@pytest.mark.parametrize(
    "place", [(packing, "_unpack_array"), (torch.optim.Optimizer, "load_state_dict")]
)
def test_running_out_of_memory_in_a_resume_does_not_blame_the_checkpoint(place):
    trainer("run", max_steps=1).train()
    full = torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")

    with (
        mock.patch.object(*place, side_effect=full),
        pytest.raises(orchestra.errors.ResumeError, match=r"^Ran out of memory while loading"),
    ):
        trainer("run", max_steps=2).train("auto")

    assert trainer("run", max_steps=2).train(True).global_step == 2


class Cudnn:
    """A GPU's generator, and the dropout state that torch seeds from it once it has been set."""

    def __init__(self, monkeypatch):
        self.seed(0)
        for name, stand_in in {
            "is_initialized": lambda: True,
            "device_count": lambda: 1,
            "get_device_name": lambda: "none",
            "manual_seed_all": self.seed,
            "get_rng_state_all": lambda: [torch.tensor([self.offset])],
            "set_rng_state": lambda state, device: self.seed(int(state)),
            "set_rng_state_all": lambda states: self.seed(int(states[0])),
        }.items():
            monkeypatch.setattr(torch.cuda, name, stand_in)
        monkeypatch.setattr(torch.backends.cudnn, "is_available", lambda: True)
        monkeypatch.setattr(torch.backends.cudnn, "version", lambda: 0)

    def seed(self, offset):
        self.offset, self.masks = offset, None

    def mask(self):
        if self.masks is None:
            self.offset, self.masks = self.offset + 1, random.Random(self.offset)
        return self.masks.random()


def train_by_trainer(folder, last_step, **arguments):
    class Recurrent(Net):
        def forward(self, x, labels):
            return super().forward(x * (Cudnn.current.mask() if self.training else 1), labels)

    with suppress(Crash):
        trainer(folder, Recurrent, callbacks=[CrashAt(last_step)], **arguments).train("auto")


def train_by_own_loop(folder, last_step, **arguments):
    with suppress(Crash), orchestra.LiveRun(folder, {}, **arguments) as run:
        for step in run.steps(6):
            run.log(loss=Cudnn.current.mask())
            if step == last_step:
                raise Crash


@pytest.mark.parametrize(
    ("train", "arguments"),
    [
        (train_by_trainer, {"eval_strategy": "steps", "eval_steps": 2, "save_steps": 3}),
        (train_by_own_loop, {"save_every_seconds": 1e-9}),
    ],
)
def test_evaluations_saves_and_resumes_leave_the_masks_of_cudnn_as_they_are(
    train, arguments, monkeypatch
):
    monkeypatch.setattr(Cudnn, "current", Cudnn(monkeypatch), raising=False)
    train("plain", 7, save_strategy="no")

    for last_step in (5, 7):
        train("disturbed", last_step, **arguments)

    plain, disturbed = (
        [step.loss for step in orchestra.Run(folder).events(orchestra.events.StepEnded)]
        for folder in ("plain", "disturbed")
    )
    assert disturbed == plain
    assert len(set(plain)) == 6


def test_full_determinism_reaches_flash_attention_cublas_and_cudnn(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", False)
    try:
        trainer("run", full_determinism=True)
    finally:
        torch.use_deterministic_algorithms(False)

    assert os.environ["FLASH_ATTENTION_DETERMINISTIC"] == "1"
    assert os.environ["CUBLAS_WORKSPACE_CONFIG"] == ":4096:8"
    assert torch.backends.cudnn.deterministic


def test_only_state_that_is_apart_from_its_parameter_counts_as_offloaded():
    on_cpu, on_device = torch.zeros(1), torch.zeros(1, device="meta")
    optimizer = torch.optim.SGD([on_cpu, on_device])
    optimizer.state[on_cpu] = {"moment": on_cpu}
    assert offloaded_state(optimizer) == {}
    optimizer.state[on_device] = {"step": on_cpu, "moment": on_device, "total": on_cpu}
    assert offloaded_state(optimizer) == {"offloaded": [[1, "total"]]}
