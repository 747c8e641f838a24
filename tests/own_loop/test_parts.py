"""Every kind of part comes back in place, and what cannot is refused by its path."""

import json
import pickle
import random
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from pathlib import Path
from tempfile import mkdtemp
from typing import NamedTuple

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from torch import nn
from torch.optim import lr_scheduler, swa_utils

import orchestra
from orchestra import LiveRun, Run
from orchestra.errors import ResumeError, UnstorableError
from tests.support.toys import Crash, CrashAt, make_trainer, on

Pair = namedtuple("Pair", "first second")


class Transition(NamedTuple):
    state: np.ndarray
    action: int
    reward: float
    following: np.ndarray
    is_last: bool


def save(parts, change=lambda: None, folder="run", **settings):
    with LiveRun(folder, parts, disable_tqdm=True, **settings) as run:
        for _ in run.steps(1):
            change()


def load(parts, folder="run", **settings):
    with LiveRun(folder, parts, disable_tqdm=True, **settings):
        pass


def exactly(value):
    """Return a form that compares by type and by bits."""
    if isinstance(value, torch.Tensor):
        return "tensor", value.dtype, value.shape, repr(value.tolist())
    if isinstance(value, np.ndarray | np.generic):
        return type(value), value.dtype, value.shape, value.tobytes()
    if isinstance(value, dict):
        return type(value), exactly(list(value.items()))
    if isinstance(value, list | tuple | deque):
        return type(value), list(map(exactly, value))
    return type(value), repr(value)


@pytest.mark.parametrize(
    "make",
    [
        lambda: np.zeros((2, 3)),
        lambda: np.zeros((4, 3), "int16")[::2].T,
        lambda: np.zeros(()),
        lambda: np.zeros(3, "complex64"),
        lambda: np.memmap(Path(mkdtemp(dir="."), "buffer"), "float32", "w+", shape=3),
        lambda: torch.zeros(3, dtype=torch.bfloat16),
        lambda: torch.zeros(4, 3)[::2].T,
        lambda: torch.from_numpy(np.zeros(3)[None]),
    ],
)
def test_an_array_is_filled_in_place(make):
    first, second = make(), make()
    save({"array": first}, lambda: first.__iadd__(3))
    load({"array": second})
    assert (second == 3).all()


@pytest.mark.parametrize("container", [list, lambda each: dict(enumerate(each))])
def test_every_array_of_a_long_container_is_filled_in_place(container):
    first, second = torch.zeros(300, 2), torch.zeros(300, 2)
    save({"rows": container(first)}, lambda: first.add_(1))
    load({"rows": container(second)})
    assert (second == 1).all()


@pytest.mark.parametrize(
    ("make", "draw"),
    [
        (random.Random, lambda each: each.gauss()),
        (np.random.default_rng, lambda each: each.integers(1000, dtype="int32")),
        (lambda: np.random.Generator(np.random.Philox()), lambda each: each.random()),
        (np.random.RandomState, lambda each: each.randn()),
        (torch.Generator, lambda each: torch.randn(1, generator=each).item()),
    ],
)
def test_a_generator_goes_on(make, draw):
    first, second = make(), make()
    save({"nested": [{"rng": first}]}, lambda: draw(first))
    load({"nested": [{"rng": second}]})
    assert [draw(second) for _ in range(3)] == [draw(first) for _ in range(3)]


def test_the_children_of_a_numpy_generator_go_on():
    first, second = np.random.default_rng(), np.random.default_rng()
    save({"rng": first}, lambda: first.spawn(2))
    load({"rng": second})
    assert second.spawn(1)[0].random() == first.spawn(1)[0].random()


def test_containers_keep_their_identity_and_their_kind():
    def build():
        shared = []
        inner = {"window": deque([9], 2), "counts": Counter(), "lists": defaultdict(list)}
        return {
            "stats": {**inner, "ordered": OrderedDict(), "shared": shared, "gone": 1},
            "b": shared,
        }

    def change():
        stats = first["stats"]
        stats["window"].extend([1, Pair(2, b"x")])
        stats["counts"][3, "a"] += 2
        stats["lists"]["$at"].append(Path("a"))
        stats["ordered"].update(z=None, a=float("nan"))
        stats["shared"].append(np.float32(1))
        stats["new"] = {"best": torch.ones(2)}
        del stats["gone"]

    first, second = build(), build()
    held = dict(second["stats"])
    save(first, change)
    load(second)

    assert exactly(second) == exactly(first)
    assert all(second["stats"][name] is held[name] for name in held.keys() - {"gone"})
    assert second["b"] is held["shared"]


def test_a_module_has_its_gradients_modes_and_lazy_weights_again():
    def build():
        layers = nn.Embedding(4, 3, sparse=True), nn.LazyLinear(2), nn.Dropout(0.5), nn.Linear(2, 1)
        return nn.Sequential(*layers)

    def change():
        first(torch.tensor([1, 1, 3])).sum().backward()
        first[2].p = 0.1
        first[3].eval().requires_grad_(False)

    first, second = build(), build()
    save({"model": first}, change)
    load({"model": second})

    assert exactly(second.state_dict()) == exactly(first.state_dict())
    for saved, loaded in zip(first.parameters(), second.parameters(), strict=True):
        assert torch.equal(saved.grad.to_dense(), loaded.grad.to_dense())
    assert (second[2].p, second[3].training, second[3].bias.requires_grad) == (0.1, False, False)


@pytest.mark.parametrize(
    "schedule",
    [
        lambda each: lr_scheduler.LambdaLR(each, lambda step: 0.9**step),
        lambda each: lr_scheduler.MultiStepLR(each, [1, 4]),
        lambda each: lr_scheduler.OneCycleLR(each, 0.1, total_steps=7),
        lambda each: lr_scheduler.CyclicLR(each, 0.01, 0.1, 2),
        lambda each: lr_scheduler.CosineAnnealingWarmRestarts(each, 2),
        lambda each: swa_utils.SWALR(each, 0.01),
        lambda each: lr_scheduler.SequentialLR(
            each, [lr_scheduler.LinearLR(each), lr_scheduler.StepLR(each, 1)], [2]
        ),
    ],
)
def test_an_optimiser_brings_its_own_parameters_and_a_schedule_goes_on(schedule):
    def train(folder, *callbacks):
        weight = torch.ones(2, requires_grad=True)
        optimizer = torch.optim.Adam([weight], 0.1)
        parts = {"scheduler": (scheduler := schedule(optimizer)), "optimizer": optimizer}
        with LiveRun(folder, parts, callbacks=callbacks, save_steps=3, disable_tqdm=True) as run:
            for _ in run.steps(6):
                weight.square().sum().backward()  # the gradients add up
                optimizer.step()
                scheduler.step()
        return weight.tolist()

    with pytest.raises(Crash):
        train("broken", CrashAt(5))
    assert train("broken") == train("whole")


def test_an_optimiser_that_each_epoch_builds_anew_goes_on(warnings_logged):
    def train(folder, *callbacks):
        weight = torch.ones(2, requires_grad=True)
        parts = {"weight": weight, "optimizer": torch.optim.Adam([weight])}
        with LiveRun(folder, parts, callbacks=callbacks, save_steps=1, disable_tqdm=True) as run:
            for epoch in run.epochs(2):
                optimizer = parts["optimizer"] = torch.optim.Adam([weight], 0.1 + epoch)
                for _ in run.steps(3):
                    weight.square().sum().backward()
                    optimizer.step()
        return weight.tolist()

    with pytest.raises(Crash):
        train("broken", CrashAt(5))
    assert train("broken") == train("whole")
    assert warnings_logged() == []


dtypes = st.sampled_from(["?", "u1", "i8", "u8", "f2", "f4", "f8", "c8", "U2", "m8[s]"])
small = arrays.arrays(dtypes, arrays.array_shapes(min_dims=0, max_dims=2, min_side=0, max_side=2))
leaves = st.one_of(
    *(st.none(), st.booleans(), st.integers(), st.floats(), st.text(max_size=3), st.binary()),
    st.sampled_from([2**63, -(2**63), 2**64, -0.0, "\udcff", "$table"]),
    small,
    dtypes.flatmap(lambda each: arrays.arrays(each, ())).map(lambda each: each[()]),
    small.filter(lambda each: each.dtype.kind in "bif").map(torch.tensor),
)
values = st.recursive(
    leaves,
    lambda inner: st.one_of(
        st.lists(inner, max_size=3),
        st.tuples(inner, inner),
        st.builds(Pair, inner, inner),
        st.dictionaries(st.integers() | st.text(max_size=2), inner, max_size=2),
        st.lists(inner, max_size=2).map(deque),
    ),
    max_leaves=6,
)


@settings(max_examples=settings.default.max_examples // 2)
@given(st.lists(values, min_size=1, max_size=8), st.randoms(use_true_random=True))
def test_bulk_data_comes_back_with_its_types_and_bits(kinds, rng):
    bulk, folder = rng.choices(kinds, k=40), mkdtemp(dir=".")
    first, second = ({"list": [], "dict": {}} for _ in range(2))

    def change():
        first["list"].extend(bulk)
        first["dict"].update({(index, "key"): each for index, each in enumerate(bulk)})

    save(first, change, folder)
    load(second, folder)

    assert exactly(second) == exactly(first)


class Keeper(orchestra.TrainerCallback, orchestra.ExportableState):
    def __init__(self):
        self.buffer = deque(maxlen=20_000)

    def state(self):
        return {"args": {}, "attributes": {"buffer": self.buffer}}


@pytest.mark.parametrize("is_part", [True, False], ids=["part", "callback"])
def test_a_large_buffer_is_as_small_as_a_pickle_and_stays_out_of_the_journal(is_part):
    def holding(keeper):
        return (
            {"parts": {"all": keeper.buffer}} if is_part else {"parts": {}, "callbacks": [keeper]}
        )

    def size(pattern):
        return sum(path.stat().st_size for path in Path("run").glob(pattern))

    states = list(np.random.default_rng(0).random((20_001, 4), "float32"))
    added = [Transition(states[i], i % 3, i / 7, states[i + 1], i % 9 == 0) for i in range(20_000)]
    first, second = Keeper(), Keeper()
    save(change=lambda: first.buffer.extend(added), **holding(first))
    load(**holding(second))

    assert size("checkpoint-1/*") < 3 * len(pickle.dumps(first.buffer))
    assert size("checkpoint-1/*.json") + size("journal/*") < 50_000
    assert exactly(second.buffer) == exactly(first.buffer)


@pytest.mark.parametrize(
    ("parts", "words"),
    [
        ({"best": 0.5}, r"parts\['best'\] is a float, which cannot be restored in place. Give it"),
        ({"env": object()}, r"parts\['env'\] is a object.*state_dict"),
        ({"a": {"b": [1, slice(2)]}}, r"parts\['a'\]\['b'\]\[1\]: it is a slice.*state_dict"),
        ({"a": [0] * 300 + [print]}, r"parts\['a'\]: it is a builtin"),
        ({"a": np.array([None])}, r"parts\['a'\].*dtype object"),
        ({"a": np.ma.masked_array([1], [True])}, r"parts\['a'\].*MaskedArray"),
        ({"model": nn.Linear}, r"parts\['model'\] is a type"),
    ],
)
def test_a_part_that_cannot_be_saved_is_refused_on_entry(parts, words):
    with pytest.raises(UnstorableError, match=words), LiveRun("run", parts):
        pytest.fail("The block was entered.")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (
            lambda parts: parts["nets"].append(nn.ReLU()),
            r"\['nets'\]\[2\]: this ReLU was not there",
        ),
        (lambda parts: parts["nets"].reverse(), r"\['nets'\]\[0\]: this Linear was not there"),
        (lambda parts: parts.update(more=[]), r"were \['nets'\] when the run began"),
    ],
)
def test_a_save_that_no_resume_could_load_is_refused(change, words):
    parts = {"nets": [nn.Linear(1, 1), nn.Linear(1, 1)]}
    with pytest.raises(UnstorableError, match=words):
        save(parts, lambda: change(parts))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"more": []}, r"this run has \['model', 'array', 'optimizer', 'more'\]"),
        ({"model": nn.Linear(2, 3)}, r"parts\['model'\] cannot take its state"),
        ({"model": nn.Linear(2, 2, bias=False)}, r"parts\['model'\] cannot take its state"),
        ({"model": nn.ReLU()}, r"parts\['model'\] was a Linear, and is now a ReLU"),
        ({"array": np.zeros(3)}, r"parts\['array'\].*float64 of shape \(2,\)"),
        ({"optimizer": torch.optim.Adam([torch.zeros(1)])}, "was a SGD, and is now a Adam"),
    ],
)
def test_other_parts_than_were_saved_are_refused(change, words):
    parts = {"model": nn.Linear(2, 2), "array": np.zeros(2)}
    parts["optimizer"] = torch.optim.SGD([torch.zeros(1)])
    save(parts)
    with pytest.raises(ResumeError, match=words):
        load(parts | change)


def test_a_trainer_restores_its_further_parts_and_only_then_needs_format_2():
    def train(folder, *callbacks):
        def average(state, control, model, **keywords):
            parts["mean"] += (model.params["w"] + parts["rng"].random() - parts["mean"]) / 4

        parts = {"mean": np.zeros(2), "rng": np.random.default_rng(0)}
        callbacks = [on("on_step_end", average), *callbacks]
        trainer = make_trainer(folder, callbacks=callbacks, save_steps=4, trainer={"parts": parts})
        trainer.train(resume_from_checkpoint="auto")
        return parts["mean"].tolist(), list(Run(folder).events())

    with pytest.raises(Crash):
        train("broken", CrashAt(7))
    assert train("broken") == train("whole")

    make_trainer("plain", save_steps=4).train()
    manifests = [Path(name, "checkpoint-4/manifest.json") for name in ("plain", "whole")]
    assert [json.loads(each.read_text())["format"] for each in manifests] == [1, 2]
    with pytest.raises(ResumeError, match="it has the parts"):
        make_trainer("whole").train(resume_from_checkpoint="auto")
