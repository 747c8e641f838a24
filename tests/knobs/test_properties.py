"""Knobs give the same rows under any workers, tuning and resume as a plain serial run."""

import json
import random
from contextlib import nullcontext

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

import orchestra.dataset as ds
from tests.support.tuning import restless_autotune

LAGS = st.integers(0, 3)
STAGES = st.one_of(
    st.tuples(st.sampled_from(["stamp", "stamp", "noise", "filter", "prefetch", "mix"])),
    st.tuples(st.sampled_from(["shuffle", "take"]), st.integers(2, 9)),
    st.tuples(st.sampled_from(["repeat", "skip", "shard", "pack"]), st.just(2)),
)
BATCHES = st.tuples(st.sampled_from([1, 2, 3, 5, "knob"]), st.booleans())
AFTERWARDS = st.sampled_from([("stamp",), ("noise",), ("repeat", 2), ("shuffle", 2), ("prefetch",)])


@st.composite
def plans(draw):
    return {
        "rows": draw(st.integers(1, 25)),
        "stream": draw(st.booleans()),
        "lags": draw(st.fixed_dictionaries({"level": LAGS, "size": LAGS, "share": LAGS})),
        "stages": [
            *draw(st.lists(STAGES, max_size=2)),
            ("stamp",),
            *draw(st.lists(STAGES, max_size=2)),
            ("batch", *draw(BATCHES)),
            *draw(st.lists(AFTERWARDS, max_size=2)),
        ],
    }


def stamp(x, *, level):
    return x * 1.5 + level


def build(plan, workers):
    """*workers* has a count for each stage. Threads, where no global generator is drawn from."""
    knobs = {name: ds.Knob(name, 1, lag) for name, lag in plan["lags"].items()}
    rows = np.arange(plan["rows"] * 3.0).reshape(-1, 3)

    def source():
        if plan["stream"]:
            return ds.GeneratorDataset(lambda: iter(rows), "x")
        return ds.NumpySlicesDataset(rows, "x")

    data = source()
    for (op, *values), count in zip(plan["stages"], workers, strict=False):
        if op == "stamp":
            threads = {"python_multiprocessing": count == 3}
            data = data.map(stamp, None, None, count, knobs=knobs["level"], **threads)
        elif op == "noise":
            data = data.map(lambda x: x + random.randrange(5), num_parallel_workers=count)
        elif op == "filter":
            data = data.filter(lambda x: int(x.sum()) % 3 > 0, num_parallel_workers=count)
        elif op == "mix":
            data = data.mix(source(), [knobs["share"], 2])
        elif op == "batch":
            data = data.padded_batch(
                knobs["size"] if values[0] == "knob" else values[0], 0, values[1]
            )
        else:
            data = getattr(data, op)(*values, *[1] * (op == "shard"))
    return data.create_tuple_iterator(num_epochs=2), knobs


def read(iterator, knobs, changes, start, stop):
    """Each of *changes* follows one request, which gives a batch or the end of an epoch."""
    seen = []
    for number in range(start, stop):
        if iterator.state_dict()["epoch"] == 2:
            break
        seen.append([column.tolist() for column in next(iterator, [])])
        for name, value in changes[number % len(changes)].items():
            knobs[name].set(value)
    return seen


CHANGES = st.lists(
    st.dictionaries(st.sampled_from(["level", "size", "share"]), st.integers(1, 4)),
    min_size=2,
    max_size=7,
)
WORKERS = st.lists(st.sampled_from([0, 2, 2, 3, "auto"]), min_size=8, max_size=8)


@settings(max_examples=settings.default.max_examples * 3 // 2)
@given(plans(), CHANGES, WORKERS, WORKERS, st.lists(st.integers(0, 12), max_size=2), st.booleans())
def test_workers_tuning_and_resumes_change_no_row(plan, changes, before, after, gaps, tunes):
    ds.config.set_seed(0)
    expected = read(*build(plan, [0] * 8), changes, 0, 60)

    seen = []
    with restless_autotune(len(expected)) if tunes else nullcontext():
        iterator, knobs = build(plan, before)
        for gap in gaps:
            seen += read(iterator, knobs, changes, len(seen), len(seen) + gap)
            saved = json.loads(json.dumps(iterator.state_dict()))
            iterator.stop()
            iterator, knobs = build(plan, after)
            iterator.load_state_dict(saved)
        seen += read(iterator, knobs, changes, len(seen), 60)
        iterator.stop()

    assert seen == expected


@given(st.integers(1, 20), st.integers(1, 4), LAGS, st.sampled_from([0, 2]), st.data())
def test_a_value_applies_from_exactly_its_batch(rows, size, lag, workers, data):
    knob, values = ds.Knob("level", 0, lag), [0] * (1 + lag)
    mapped = ds.NumpySlicesDataset(np.zeros(rows)).map(
        stamp, knobs=knob, num_parallel_workers=workers, python_multiprocessing=False
    )
    with mapped.batch(size).create_tuple_iterator() as iterator:
        for _ in range(3):
            for [batch] in iterator:
                assert set(batch.tolist()) == {values.pop(0)}
                if data.draw(st.booleans()):
                    knob.set(knob.value + 1)
                values.append(knob.value)
