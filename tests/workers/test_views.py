"""A tensor crosses between processes with its own elements, and gives the same results there."""

import json

import numpy as np
import pytest
import torch

import orchestra.dataset as ds
from tests.support.toys import make_trainer

WHOLE = torch.randn(600, 64, 8, generator=torch.Generator().manual_seed(0))


class Tagged(torch.Tensor):
    pass


def tagged():
    tensor = WHOLE[3].as_subclass(Tagged)
    tensor.neighbour = WHOLE[4]
    return tensor


VIEWS = {
    "row": lambda: WHOLE[3],
    "scalar": lambda: WHOLE[3, 2, 1],
    "empty": lambda: WHOLE[3:3],
    "transposed": lambda: WHOLE[3].T,
    "shifted": lambda: WHOLE[3, :, 1:],
    "column": lambda: WHOLE[:, 5, 2],
    "patch": lambda: WHOLE[:, 5:9].permute(2, 0, 1),
    "expanded": lambda: WHOLE[3, 0].expand(5, 8),
    "expanded column": lambda: WHOLE[:, 0, 0].expand(3, 600),
    "windows": lambda: WHOLE[:, 0, 0].unfold(0, 4, 1),
    "bf16": lambda: WHOLE.bfloat16()[3],
    "bool": lambda: (WHOLE > 0)[:, 3, 1],
    "conjugate": lambda: torch.conj(torch.complex(WHOLE, WHOLE)[3]),
    "gradient": lambda: WHOLE.clone().requires_grad_()[3],
    "parameter": lambda: torch.nn.Parameter(WHOLE[3]),
    "subclass": tagged,
}


def traits(tensor):
    kind = (type(tensor), tensor.dtype, tensor.shape, tensor.requires_grad, tensor.is_contiguous())
    sums = [tensor.sum(axis).tolist() for axis in (None, *range(tensor.ndim))]
    return kind, tensor.tolist(), sums


class Views:
    def __len__(self):
        return 1

    def __getitem__(self, _):
        return {name: [make()] for name, make in VIEWS.items()}


def batch_of(dataset, collate, workers):
    parts = {"train_dataset": dataset, "data_collator": collate}
    trainer = make_trainer(dataloader_num_workers=workers, trainer=parts)
    trainer._model_backend.prepare = lambda batch: batch
    return next(iter(trainer.get_train_dataloader()))


def test_views_pass_both_ways_without_the_rest_of_their_storage():
    def collate(rows):
        row = {name: view for name, [view] in rows[0].items()}
        sizes = {name: view.untyped_storage().nbytes() for name, view in row.items()}
        return {"row": row, "sizes": sizes, "cut": WHOLE[:2]}

    batch = batch_of(Views(), collate, 1)

    for name, make in VIEWS.items():
        view, most = batch["row"][name], 2 * make().nbytes
        assert traits(view) == traits(make()), name
        assert batch["sizes"][name] == view.untyped_storage().nbytes() <= most, name
    for view, same in [(batch["cut"], WHOLE[:2]), (batch["row"]["subclass"].neighbour, WHOLE[4])]:
        assert (view.equal(same), view.untyped_storage().nbytes()) == (True, same.nbytes)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_sparse_and_quantized_tensors_still_cross():
    quantized = torch.quantize_per_tensor(WHOLE, 0.1, 0, torch.qint8)[3]
    batch = batch_of([0], lambda _: {"sparse": WHOLE[3].to_sparse(), "quantized": quantized}, 1)
    assert batch["sparse"].to_dense().equal(WHOLE[3])
    assert batch["quantized"].equal(quantized)
    assert batch["quantized"].untyped_storage().nbytes() == quantized.nbytes


def test_a_state_holds_only_the_elements_of_its_views():
    class Stream:
        def __iter__(self):
            return (WHOLE[index, 0] for index in range(9))

        def state_dict(self):
            return {"view": WHOLE[1, 0]}

        def load_state_dict(self, state):
            pass

    rows = iter(ds.GeneratorDataset(Stream(), "x").shuffle(4))
    assert np.shape(next(rows)) == (1, 8)
    assert len(json.dumps(rows.state_dict())) < WHOLE.nbytes / 100
