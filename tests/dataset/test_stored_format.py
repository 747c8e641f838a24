"""Values that must never change.

Journals and iterator states store a seed and positions, not rows. With other values here, an old
run would resume on other rows, and its journal would name the wrong ones.
"""

import random

import numpy as np
import pytest

import orchestra.dataset as ds
from orchestra.rng.rng_keys import derive, derive_int
from tests.dataset.helpers import firsts, numbers, stream
from tests.support.dataset_internals import splitmix64


@pytest.fixture(autouse=True)
def _seeded():
    ds.config.set_seed(1)


def test_keys_are_fixed():
    key = "3843c07fe25ceb74575562b63c0d0c63334283cc4306a0712b075336a088da3d"
    assert derive(1, "order", 0).hex() == key
    assert derive_int(1, "order", 0) == 8424929655802315576
    assert derive_int(1, "order", 0, bits=32) == 2143306552


def test_splitmix64_is_fixed_and_can_start_anywhere():
    outputs = [6457827717110365317, 3203168211198807973, 9817491932198370423]
    assert splitmix64(1234567, 0, 3).tolist() == outputs
    assert splitmix64(1234567, 2, 3).tolist() == outputs[2:]


@pytest.mark.parametrize(
    ("size", "start"),
    [
        (10, [0, 4, 3, 8, 9, 2]),
        (4096, [778, 3514, 199, 3468, 260, 4084]),
        (4097, [834, 3171, 1763, 3053, 236, 1087]),
        (65_537, [42905, 52532, 5501, 62816, 10115, 10065]),
        (10**9, [134416460, 312148470, 71935862, 232890043]),
        (10**12, [815943255796, 20138738637, 544198579056]),
    ],
)
def test_a_sources_permutation_is_fixed(size, start):
    assert firsts(ds.GeneratorDataset(range(size)), len(start)) == start


def test_the_order_of_a_later_pass_is_fixed():
    assert firsts(numbers(5, shuffle=True).repeat(2)) == [0, 4, 3, 2, 1, 3, 4, 0, 1, 2]


def test_the_buffered_shuffle_is_fixed():
    passes = [[3, 0, 2, 6, 4, 7, 1, 5], [0, 4, 2, 3, 1, 6, 7, 5]]
    assert firsts(stream(8).shuffle(4).batch(8).repeat(2)) == passes


@pytest.mark.parametrize(
    ("draw", "expected"),
    [
        (
            lambda a, *, rng: rng.bit_generator.random_raw() % 10**6,
            [154177, 135791, 984417, 777200],
        ),
        (lambda a: int(random.random() * 1e6), [641178, 241635, 573747, 641363]),
        (lambda a: int(np.random.random() * 1e6), [770433, 840886, 686816, 538303]),
    ],
    ids=["rng", "random", "numpy"],
)
def test_a_maps_draws_are_fixed_on_both_sides_of_a_seeding_block(draw, expected):
    drawn = firsts(numbers(65).map(draw))
    assert [drawn[row] for row in (0, 1, 63, 64)] == expected
