import random

import numpy as np
import pytest
import torch

import orchestra
from tests.journal.helpers import printed_by


def draws():
    order = [int(row[0]) for row in orchestra.dataset.NumpySlicesDataset(np.arange(30))]
    return random.random(), np.random.random(), torch.rand(()).item(), order


def test_set_seed_decides_python_numpy_torch_and_the_shuffles():
    found = []
    for seed in 1, 1, 2:
        orchestra.set_seed(seed)
        found.append(draws())
    assert found[0] == found[1]
    assert all(one != other for one, other in zip(found[0], found[2], strict=True))


@pytest.mark.parametrize(
    ("seed", "error"), [(-1, ValueError), (2**32, ValueError), ("1", TypeError)]
)
def test_a_rejected_seed_changes_no_generator(seed, error):
    orchestra.set_seed(1)
    expected = draws()
    orchestra.set_seed(1)
    with pytest.raises(error, match="seed"):
        orchestra.set_seed(seed)
    assert draws() == expected


def test_a_torch_that_is_imported_later_gets_the_last_seed():
    code = """
import importlib.util
import sys
import orchestra

orchestra.set_seed(1)
orchestra.set_seed(2)
importlib.util.find_spec("torch")  # as libraries do, to see whether it is installed
assert "torch" not in sys.modules
import torch
print(torch.rand(()).item())
"""
    expected = torch.rand((), generator=torch.Generator().manual_seed(2)).item()
    assert float(printed_by(code)) == expected
