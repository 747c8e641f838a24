import copy
import json
import threading

import numpy as np
import pytest

import orchestra
import orchestra.dataset as ds
from orchestra import Run, events
from orchestra.errors import ResumeError, UnstorableError
from tests.support.toys import Crash, CrashAt, make_trainer, on
from tests.workers.helpers import PATIENCE


def zeros(count):
    return ds.NumpySlicesDataset(np.zeros(count, int), "x", shuffle=False)


def add(x, *, level):
    return x + level


def following(iterator, count):
    return [next(iterator)[0].tolist() for _ in range(count)]


@pytest.mark.parametrize("lag", [0, 1, 3])
def test_workers_run_ahead_by_the_lag_and_no_further(lag):
    made = threading.Semaphore(0)
    calls = []

    def note(x, *, level):
        calls.append(x)
        made.release()
        return x

    knob = ds.Knob("level", 0, lag)
    data = zeros(400).map(note, None, None, 2, knobs=knob, python_multiprocessing=False)
    with data.batch(2).prefetch(9).create_tuple_iterator() as iterator:
        following(iterator, 5)
        assert all(made.acquire(timeout=PATIENCE) for _ in range(2 * (5 + min(lag, 2))))
        assert len(calls) <= 2 * (5 + lag)


def test_with_no_lag_workers_still_share_a_batch():
    both_are_in = threading.Barrier(2, timeout=PATIENCE)

    def meet(x, *, level):
        both_are_in.wait()
        return x

    data = zeros(8).map(
        meet, None, None, 2, knobs=ds.Knob("level", 0), python_multiprocessing=False
    )
    assert len(list(data.batch(2))) == 4


def test_a_knob_sets_the_batch_size():
    knob = ds.Knob("size", 2, lag=1)
    iterator = zeros(12).batch(knob).create_tuple_iterator()
    assert following(iterator, 1) == [[0, 0]]
    knob.set(3)
    assert [len(batch) for [batch] in iterator] == [2, 3, 3, 2]


@pytest.mark.parametrize("as_list", [False, True])
def test_knobs_set_the_weights_of_a_mix(as_list):
    both, first, second = ds.Knob("both", [1, 0]), ds.Knob("first", 1), ds.Knob("second", 0)
    ones = zeros(50).map(lambda x: x + 1)
    mixed = ds.mix([zeros(50), ones], [first, second] if as_list else both)
    iterator = mixed.batch(20).create_tuple_iterator()
    assert following(iterator, 1) == [[0] * 20]
    both.set((0, 2.5))
    first.set(0)
    second.set(1)
    assert following(iterator, 1) == [[1] * 20]
    assert sum(len(batch) for [batch] in iterator) == 60


def test_rows_in_a_shuffle_buffer_come_back_as_they_were_made_without_being_stored():
    def build():
        knob = ds.Knob("level", 0)
        return zeros(40).map(add, knobs=knob).shuffle(8).create_tuple_iterator(), knob

    first, knob = build()
    for level in range(1, 11):
        next(first)
        knob.set(level)
    saved = json.loads(json.dumps(first.state_dict()))
    second, other_knob = build()
    second.load_state_dict(saved)

    rest = following(first, 30)
    assert following(second, 30) == rest
    assert len(set(rest)) > 3
    assert other_knob.value == 10
    assert saved["stages"]["rows"] == []


def test_a_state_forgets_the_values_that_no_held_row_needs():
    knob = ds.Knob("level", 0)
    stream = ds.GeneratorDataset(lambda: iter(range(5000)), "x")
    iterator = stream.map(add, knobs=knob).shuffle(4).create_tuple_iterator()
    for level in range(3000):
        next(iterator)
        knob.set(level)
    assert len(iterator.state_dict()["stages"]["knobs"]) < 200


@pytest.mark.parametrize("value", [np.float32(0.1), (1, 2.0), np.arange(3), {"a": None}, 1.0])
def test_a_pending_value_keeps_its_type_through_a_resume(value):
    def build(seen):
        knob = ds.Knob("level", 1, lag=1)
        data = zeros(9).map(lambda x, level: seen.append(repr(level)) or x, knobs=knob)
        return data.create_tuple_iterator(), knob

    first, knob = build([])
    next(first)
    knob.set(value)
    second, _ = build(seen := [])
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    following(second, 2)
    assert seen == ["1", repr(value)]


def test_each_operation_gets_the_knobs_that_it_names():
    operations = [add, lambda x: 2 * x, lambda x, **knobs: x + 100 * len(knobs)]
    data = zeros(1).map(operations, knobs=[ds.Knob("level", 3), ds.Knob("other", 0)])
    assert following(iter(data), 1) == [206]


def test_each_iterator_counts_its_own_batches_and_a_new_one_starts_with_the_latest_value():
    knob = ds.Knob("level", 0, lag=1)
    data = zeros(9).map(add, knobs=knob)
    ahead, behind = iter(data), iter(data)
    following(ahead, 3)
    following(behind, 1)
    knob.set(5)
    assert following(ahead, 2) == following(behind, 2) == [0, 5]
    assert following(iter(data), 1) == [5]


def test_a_value_set_while_a_batch_is_made_or_from_a_thread_is_published_by_the_consumer():
    knob, bus, seen = ds.Knob("level", 0), orchestra.EventBus(), []
    bus.subscribe(events.KnobSet, lambda e: seen.append((e.from_batch, threading.get_ident())))

    class Raise(ds.DSCallback):
        def ds_step_begin(self, context):
            if context.cur_step_num == 1:
                knob.set(1)

    data = zeros(9).map(add, callbacks=Raise(), knobs=knob).batch(2)
    iterator = data.create_tuple_iterator(bus=bus)
    assert following(iterator, 2) == [[0, 0], [1, 1]]
    thread = threading.Thread(target=knob.set, args=[2])
    thread.start()
    thread.join()
    assert following(iterator, 1) == [[2, 2]]
    assert seen == [(2, threading.get_ident()), (3, threading.get_ident())]


def test_a_trainer_journals_each_value_once_and_undoes_what_repeated_hooks_set():
    def train(folder, *more):
        knob = ds.Knob("level", 0, lag=1)
        rows = ds.NumpySlicesDataset({"x": np.ones((10, 2)), "labels": np.ones(10)})
        bump = on("on_epoch_begin", lambda state, control, **_: knob.set(knob.value + 1))
        parts = {"train_dataset": rows.map(add, knobs=knob)}
        trainer = make_trainer(folder, callbacks=[bump, *more], trainer=parts, save_steps=2)
        trainer.train("auto")
        return trainer.model.params["w"].tolist()

    with pytest.raises(Crash):
        train("broken", CrashAt(7))
    assert train("broken") == train("unbroken")
    changes = [(each.value, each.from_batch) for each in Run("broken").events(events.KnobSet)]
    assert changes == [(1, 2), (2, 7), (3, 12)]
    assert next(Run("broken").events(events.PipelineStarted)).knobs == {"level": 0}


def test_a_knob_that_only_the_evaluation_data_reads_is_checkpointed_too():
    def train(folder, *more):
        knob = ds.Knob("level", 0)
        rows = ds.NumpySlicesDataset({"x": np.ones((2, 2)), "labels": np.ones(2)})
        bump = on("on_step_end", lambda state, control, **_: knob.set(knob.value + 1))
        parts = {"eval_dataset": {"held": rows.map(add, knobs=knob)}}
        settings = {"eval_strategy": "steps", "eval_steps": 1, "save_steps": 2, "max_steps": 5}
        make_trainer(folder, callbacks=[bump, *more], trainer=parts, **settings).train("auto")
        return list(Run(folder).events())

    with pytest.raises(Crash):
        train("broken", CrashAt(3))
    assert train("broken") == train("unbroken")
    assert [each.value for each in Run("broken").events(events.KnobSet)] == [1, 2, 3, 4, 5]


def test_another_lag_is_refused_on_a_resume():
    saved = iter(zeros(3).map(add, knobs=ds.Knob("level", 0))).state_dict()
    with pytest.raises(ResumeError, match=r"lag 0.*lag 2"):
        iter(zeros(3).map(add, knobs=ds.Knob("level", 0, lag=2))).load_state_dict(saved)


def test_a_value_that_a_stage_cannot_use_is_refused_and_changes_nothing():
    size, weights = ds.Knob("size", 2), ds.Knob("weights", [1, 1])
    iterator = iter(zeros(4).mix(zeros(4), weights).batch(size))
    for knob, value in [(size, 0), (weights, [1]), (weights, [0, 0]), (weights, [1, -1])]:
        with pytest.raises(ValueError, match=f"knob '{knob.name}'"):
            knob.set(value)
    with pytest.raises(UnstorableError, match="knob 'size'"):
        size.set(object())
    assert (size.value, weights.value) == (2, [1, 1])
    assert len(list(iterator)) == 4


@pytest.mark.parametrize(
    ("build", "error", "text"),
    [
        (lambda: ds.Knob(3, 0), TypeError, "must be a string"),
        (lambda: ds.Knob("noise level", 0), ValueError, "identifier"),
        (lambda: ds.Knob("rng", 0), ValueError, "other than 'rng'"),
        (lambda: ds.Knob("a", 0, lag=-1), ValueError, "lag must be at least 0"),
        (lambda: zeros(1).map(add, knobs=[0.5]), TypeError, "must be a ds.Knob"),
        (lambda: zeros(1).map(add, knobs=ds.Knob("lvl", 0)), ValueError, "no operation"),
        (lambda: zeros(1).batch(ds.Knob("size", 0.5)), TypeError, "knob 'size' must be an int"),
        (lambda: zeros(1).batch(ds.Knob("size", 1)).cache(), ValueError, "freeze"),
        (
            lambda: iter(zeros(1).map(add, knobs=ds.Knob("level", 1)).batch(ds.Knob("level", 1))),
            ValueError,
            "two knobs named 'level'",
        ),
    ],
)
def test_mistakes_are_named(build, error, text):
    with pytest.raises(error, match=text):
        build()


def test_a_copy_of_a_knob_steers_nothing():
    knob = ds.Knob("level", 0)
    iterator = iter(zeros(2).map(add, knobs=knob))
    copy.deepcopy(knob).set(7)
    assert following(iterator, 2) == [0, 0]
