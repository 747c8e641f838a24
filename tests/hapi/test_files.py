"""`Model.save` and `Model.load`."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file
from torch import nn

import orchestra
from orchestra import hapi
from tests.hapi.parts import numpy_line, rows


def build(width=2, optimizer=torch.optim.Adam, layers=2):
    network = nn.Sequential(*[nn.Linear(1, width), nn.Linear(width, 1), nn.Linear(1, 1)][:layers])
    model = hapi.Model(network)
    model.prepare(optimizer and optimizer(network.parameters(), 0.1), nn.MSELoss())
    return model


def trained(model):
    model.fit(rows(4), batch_size=2, verbose=0)
    return model


def weights(model):
    network = model.network
    arrays = getattr(network, "params", None) or network.state_dict()
    return {name: (array.dtype, repr(array.tolist())) for name, array in arrays.items()}


def test_the_path_is_a_prefix_and_folders_are_made():
    build().save(Path("a/b/v1.5"))
    assert {path.name for path in Path("a/b").iterdir()} == {"v1.5.safetensors", "v1.5.optimizer"}

    build(optimizer=None).save("a/b/v1.5")
    assert [path.name for path in Path("a/b").iterdir()] == ["v1.5.safetensors"]
    build().load("a/b/v1.5")


@pytest.mark.parametrize("make", [build, numpy_line])
@pytest.mark.parametrize("reset", [False, True])
def test_training_goes_on_alike_after_a_load_unless_the_optimiser_is_reset(make, reset):
    original, loaded = trained(make()), make()
    original.save("model")
    loaded.load("model", reset_optimizer=reset)

    assert weights(loaded) == weights(original)
    assert (weights(trained(loaded)) == weights(trained(original))) is not reset


def test_buffers_tied_weights_and_bfloat16_come_back():
    def make():
        network = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Linear(2, 2))
        network[2].weight = network[0].weight
        network(torch.randn(3, 2))
        return hapi.Model(network.bfloat16())

    original, loaded = make(), make()
    original.save("model")
    loaded.load("model")
    assert weights(loaded) == weights(original)


@pytest.mark.parametrize(
    ("changes", "name", "kept"),
    [({"width": 3}, "0.weight", "1.bias"), ({"layers": 3}, "2.weight", "0.weight")],
    ids=["misshapen", "missing"],
)
def test_a_mismatch_is_an_error_or_else_a_warning(changes, name, kept, warnings_logged):
    original, other = trained(build()), build(**changes)
    original.save("model")
    before = weights(other)

    with pytest.raises(ValueError, match=name):
        other.load("model")
    assert weights(other) == before

    other.load("model", skip_mismatch=True)
    assert name in warnings_logged()[0]
    assert torch.equal(other.network.state_dict()[kept], original.network.state_dict()[kept])
    trained(other)


def test_a_missing_file_and_a_path_without_a_name_are_refused():
    with pytest.raises(FileNotFoundError, match=r"model\.safetensors"):
        build().load("model")
    for path in ("", "folder/"):
        with pytest.raises(ValueError, match="path"):
            build().save(path)


def test_a_place_that_cannot_be_written_is_named():
    Path("file").touch()
    with pytest.raises(OSError, match=r"Cannot write file/model"):
        build().save("file/model")


@pytest.mark.parametrize("name", ["model.safetensors", "model.optimizer"])
@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(path.read_bytes()[:-3]),
        lambda path: torch.save({"weight": torch.ones(1)}, path),
        lambda path: save_file({"other": np.ones(1)}, path),
        lambda path: save_file({"other": np.ones(1)}, path, {"orchestra": "[1]"}),
        lambda path: save_file({"other": np.ones(1)}, path, {"orchestra": "{"}),
    ],
    ids=["empty", "cut", "pickle", "foreign", "foreign notes", "broken notes"],
)
def test_a_damaged_or_foreign_file_is_named_and_nothing_is_loaded(name, damage):
    trained(build()).save("model")
    damage(Path(name))
    before = weights(model := build())

    with pytest.raises(ValueError, match=name):
        model.load("model")
    assert weights(model) == before


def test_weights_that_safetensors_itself_wrote_load():
    save_file({"w": np.float64([5])}, "plain.safetensors")
    (model := numpy_line()).load("plain.safetensors")
    assert model.network.params["w"] == 5


def test_the_state_of_another_kind_of_optimiser_is_refused():
    trained(build()).save("torch")
    trained(numpy_line()).save("numpy")
    adamw = numpy_line()
    adamw.prepare(orchestra.AdamW(adamw.network.params))

    for model, path in [(build(optimizer=torch.optim.SGD), "torch"), (adamw, "numpy")]:
        with pytest.raises(ValueError, match="reset_optimizer"):
            model.load(path)
        model.load(path, reset_optimizer=True)
        trained(model)


def test_an_optimiser_file_that_belongs_to_other_weights_is_refused():
    """A kill between the two files of a save leaves such a pair."""
    trained(model := build()).save("old")
    trained(model).save("new")
    shutil.copy("old.optimizer", "new.optimizer")

    with pytest.raises(ValueError, match="other weights"):
        build().load("new")
