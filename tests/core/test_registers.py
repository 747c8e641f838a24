"""Generators' states are read and written in memory. That must equal the public methods."""

import pickle
import random
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

import orchestra.dataset as ds
from orchestra.rng import Pcg, Twister, _registers, public_state, rng_keys
from tests.dataset.helpers import firsts, numbers
from tests.dataset.reference import keyed_bits


def raw_draw(rng):
    return rng.bit_generator.random_raw()


@pytest.fixture(params=["in memory", "by public methods"])
def _either_way(request, monkeypatch):
    if request.param == "by public methods":
        monkeypatch.setattr(_registers, "_TWISTER_PLACE", None)
        monkeypatch.setattr(_registers, "_PCG_PLACES", (None, None))


def test_the_places_are_found_here():
    assert None not in (_registers._TWISTER_PLACE, *_registers._PCG_PLACES)


@pytest.mark.usefixtures("_either_way")
class TestEitherWay:
    def test_a_twister_goes_back_with_its_cached_gaussian(self):
        generator = random.Random(5)
        generator.gauss()
        twister = Twister(generator)
        state = twister.get()
        assert public_state(state) == generator.getstate()

        drawn = [generator.gauss() for _ in range(1000)]
        twister.set(state)
        assert [generator.gauss() for _ in range(1000)] == drawn

    @pytest.mark.parametrize("place", range(4))
    def test_a_key_replaces_all_that_a_pcg_remembers(self, place):
        pcg, expected = pickle.loads(pickle.dumps(Pcg())), keyed_bits(place)
        np.random.Generator(pcg.bits).random(dtype="float32")  # keeps half of a draw
        pcg.set(rng_keys.derive(place))
        assert pcg.bits.state == expected.state

        pcg.bits.random_raw(3)
        (other := Pcg()).set(pcg.get())
        assert other.bits.random_raw() == expected.random_raw(4)[-1]

    @pytest.mark.parametrize(
        "keep",
        [
            lambda rng: rng.bit_generator.random_raw,
            lambda rng: partial(raw_draw, rng),
        ],
        ids=["its bit generator", "itself"],
    )
    def test_a_generator_that_is_kept_is_not_given_out_again(self, keep):
        recycled = _registers.Recycled()
        kept = [keep(recycled.keyed(rng_keys.derive(place))) for place in range(3)]
        assert [draw() for draw in kept] == [keyed_bits(place).random_raw() for place in range(3)]


def test_a_generator_that_is_dropped_is_given_out_again():
    recycled = _registers.Recycled()
    pcg = recycled._pcg
    for place in range(3):
        recycled.keyed(rng_keys.derive(place)).random()
    assert recycled._pcg is pcg


def test_a_map_that_reads_another_pipeline_keeps_its_own_draws():
    def draw(a, *, rng):
        return rng.random() + random.random() + np.random.random()

    def read_then_draw(a, *, rng):
        assert len(firsts(numbers(3).map(draw))) == 3
        return draw(a, rng=rng)

    ds.config.set_seed(0)
    assert firsts(numbers(5).map(read_then_draw)) == firsts(numbers(5).map(draw))


def test_threads_do_not_share_a_generator():
    with ThreadPoolExecutor(1) as thread:
        theirs = thread.submit(lambda: rng_keys._THREAD.generators).result()
    assert theirs is not rng_keys._THREAD.generators


@pytest.mark.parametrize(
    "derive", [lambda rng: rng.spawn(1), lambda rng: np.random.Philox(rng.bit_generator.seed_seq)]
)
def test_a_seed_that_would_be_the_same_on_every_row_is_refused(derive):
    with pytest.raises(TypeError, match=r"default_rng\(rng.integers"):
        derive(rng_keys.generator(0))


def test_a_row_that_draws_and_puts_the_state_back_gets_the_same_on_workers():
    def peek(a):
        state, value = random.getstate(), random.random()
        if a:
            random.setstate(state)
        return value

    ds.config.set_seed(0)
    assert firsts(numbers(9).map(peek, num_parallel_workers=2)) == firsts(numbers(9).map(peek))
