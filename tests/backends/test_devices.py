"""What goes to which device. The meta device stands in for a GPU; `tests/test_gpu.py` has one."""

import dataclasses
import os
from collections import OrderedDict, UserDict, defaultdict, namedtuple
from collections.abc import Mapping, MutableMapping
from types import MappingProxyType, SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_sequence

import orchestra
from orchestra.backends._torch.device import Mover
from tests.ranks.parts import trainer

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
