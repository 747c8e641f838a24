"""`check_dataset` passes exact pipelines, and finds the row and stage of others' faults."""

import itertools
import os
import random
import time
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings

import orchestra
import orchestra.dataset as ds
from orchestra.errors import PipelineError
from orchestra.testing import check_dataset, strategies
from tests.dataset.helpers import numbers


def jitter(a, *, rng):
    return a + rng.random() + random.random() + np.random.rand()


class Drifting(ds.DSCallback):
    drift = 0

    def ds_step_begin(self, context):
        self.drift += 1


class ExportedDrifting(Drifting, orchestra.ExportableState):
    def state(self):
        return {"attributes": {"drift": self.drift}}


class Waiting(ds.WaitedDSCallback):
    def sync_step_begin(self, train_context, context):
        pass


def drifting(callback):
    return numbers(5).map(abs, callbacks=callback).map(lambda a: a + callback.drift)


def from_a_file():
    Path("rows.csv").write_text("a,word\n1,one\n2,two\n3,three\n")
    return ds.CSVDataset("rows.csv").map(jitter)


EXACT = {
    "endless": lambda: numbers(7, shuffle=True).map(jitter).repeat().shuffle(3).batch(2),
    "knob": lambda: numbers(5).map(lambda a, *, by: a * by, knobs=ds.Knob("by", 2, lag=1)),
    "callback": lambda: drifting(ExportedDrifting()),
    "waited": lambda: numbers(5).map(abs, callbacks=Waiting()),
    "file": from_a_file,
    "own generator": lambda: adding(np.random.default_rng(0).random),
    "not finite": lambda: ds.NumpySlicesDataset([np.nan, np.inf]),
}


@pytest.mark.parametrize("factory", EXACT.values(), ids=EXACT)
def test_an_exact_pipeline_passes(factory):
    check_dataset(factory, rows=20, examples=3)


@settings(max_examples=settings.default.max_examples // 8)
@given(strategies.pipelines(max_operations=3))
def test_drawn_pipelines_pass_from_inside_another_property_test(pipeline):
    never_empty = ds.NumpySlicesDataset({"x": [0], "id": [0]})
    check_dataset(lambda: pipeline.build() + never_empty, workers=[2], rows=12, examples=2)


def adding(source):
    """Return a pipeline whose second map adds what *source* returns."""

    def planted(a):
        return a + source()

    return numbers(6).map(jitter).map(planted).shuffle(2).batch(2)


def in_workers():
    return adding(lambda parent=os.getpid(): os.getpid() != parent)  # noqa: B008


class Reshuffling:
    """Its first pass is the same every time, and each later one depends on those before."""

    passes = 0

    def __iter__(self):
        self.passes += 1
        return iter(random.Random(self.passes).sample(range(9), 9))


RERUN, RESUME = "Two unbroken reads of the pipeline differ", "A resume changes the rows"
PLANTED = "stage 3 of 5, map(planted)"
FAULTY = {
    "clock": (lambda: adding(time.perf_counter), RERUN, PLANTED),
    "unseeded": (lambda: adding(np.random.default_rng().random), RERUN, PLANTED),
    "counter": (lambda: adding(itertools.count().__next__), RESUME, PLANTED),
    "process": (in_workers, "Workers change the rows", PLANTED),
    "callback": (lambda: drifting(Drifting()), RESUME, "stage 3 of 3, map(<lambda>)"),
    "stream": (lambda: ds.GeneratorDataset(Reshuffling()).batch(2), RESUME, "1 of 2, the source"),
}


@pytest.mark.parametrize(("factory", "kind", "stage"), FAULTY.values(), ids=FAULTY)
@pytest.mark.usefixtures("unshrunk")
def test_a_fault_is_told_by_its_kind_and_stage(factory, kind, stage):
    with pytest.raises(AssertionError) as raised:
        check_dataset(factory)
    headline = str(raised.value).splitlines()[0]
    assert headline.startswith(kind)
    assert headline.endswith(f"{stage}.")


def test_the_message_names_the_first_row_and_column_and_the_smallest_case():
    def factory():
        calls = itertools.count()
        table = ds.NumpySlicesDataset({"a": range(8), "b": range(8)}, shuffle=False)
        return table.map(lambda b: b + (next(calls) == 5), "b").batch(2)

    with pytest.raises(AssertionError) as raised:
        check_dataset(factory)
    assert str(raised.value).splitlines()[1:5] == [
        "  At row 2 of epoch 0, row['b'][1] is 6 in the unbroken read, but 5 in the resumed one.",
        "The smallest case found:",
        "  Read it under the seed 0, without workers, up to row 0 of epoch 0.",
        "  Load its state into a new one, and go on without workers.",
    ]


def test_an_epoch_of_another_length_is_a_difference():
    lengths = itertools.count(2)
    with pytest.raises(AssertionError, match="epoch's end in one read, but a row of"):
        check_dataset(lambda: numbers(next(lengths)))


def test_workers_can_be_left_out():
    check_dataset(in_workers, workers=[0], examples=3)


SINGLE = numbers(3)
BAD_INPUT = {
    "instance": ({"factory": SINGLE}, TypeError, "a single NumpySlicesDataset. Give a function"),
    "same": ({"factory": lambda: SINGLE}, ValueError, "the same NumpySlicesDataset twice"),
    "list": ({"factory": lambda: [1]}, TypeError, r"returned \[1\], which is not a pipeline"),
    "empty": ({"factory": lambda: numbers(0)}, ValueError, "nothing to check"),
    "failing": ({"factory": lambda: numbers(3).map(len)}, PipelineError, "in a plain read"),
    "workers": ({"workers": 2}, TypeError, "a list of counts"),
    "rows": ({"rows": 0}, ValueError, "rows must be at least 1"),
}


@pytest.mark.parametrize(("given", "error", "text"), BAD_INPUT.values(), ids=BAD_INPUT)
def test_bad_input_is_refused_with_the_remedy(given, error, text):
    with pytest.raises(error, match=text):
        check_dataset(**{"factory": lambda: numbers(3), **given})
