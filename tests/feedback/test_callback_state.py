"""What dataset callbacks remember is saved with their iterator, and a resume repeats no step."""

import copy
import json
import threading
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import orchestra.dataset as ds
from orchestra import ExportableState, hapi
from tests.feedback.helpers import (
    Recorder,
    Waiter,
    numbers,
    read,
    same,
    stream,
    trainer_of,
    whole_log,
)
from tests.support.toys import Crash, CrashAt


@pytest.fixture(autouse=True)
def _impatient(monkeypatch):
    """With one thread, a signal that is not there when a wait begins will never come."""
    monkeypatch.setattr(ds.config, "get_callback_timeout", lambda: 0)


class Drift(Recorder, ExportableState):
    """Every hook moves the offset, so a hook too many or too few shows in the rows."""

    offset = 0

    def note(self, hook, context):
        super().note(hook, context)
        self.offset += 10

    def shift(self, x):
        return x + self.offset

    def state(self):
        return {"attributes": {"offset": self.offset}}


def saved(iterator):
    return json.loads(json.dumps(iterator.state_dict()))


def drifting(rows=4, source=numbers, later=same):
    drift = Drift()
    return drift, later(source(rows).map(drift.shift, callbacks=drift)).create_tuple_iterator()


def advance(iterator, requests):
    """Return the answers to so many requests: a row's values, or None at the end of an epoch."""
    answers = (next(iterator, None) for _ in range(requests))
    return [row and [value.tolist() for value in row] for row in answers]


def test_a_resume_repeats_the_begin_hooks_and_undoes_their_effect():
    before, iterator = drifting()
    advance(iterator, 7)
    after, resumed = drifting()
    resumed.load_state_dict(saved(iterator))
    assert after.log == [("ds_begin", 0, 0, 0), ("ds_epoch_begin", 2, 0, 4)]
    assert after.offset == before.offset
    assert read(resumed) == read(iterator)
    resumed.stop()
    assert after.log[2:] == whole_log(4, 2)[-6:]


def test_a_resume_between_epochs_begins_the_next_only_when_asked():
    _, iterator = drifting()
    read(iterator)
    after, resumed = drifting()
    resumed.load_state_dict(saved(iterator))
    assert after.log == [("ds_begin", 0, 0, 0)]
    assert read(resumed) == read(iterator)


def test_saving_fires_no_hook_and_the_state_is_a_snapshot():
    class Collect(Recorder, ExportableState):
        def state(self):
            return {"attributes": {"log": self.log}}

    collect = Collect()
    iterator = numbers(4).map(same, callbacks=collect).shuffle(2).create_tuple_iterator()
    next(iterator)
    log, state = list(collect.log), iterator.state_dict()
    assert collect.log == log
    snapshot = copy.deepcopy(state)
    read(iterator)
    assert state == snapshot


@pytest.mark.parametrize("requests", range(7))
def test_an_iterator_can_go_back_to_its_own_earlier_state(requests):
    _, iterator = drifting()
    advance(iterator, requests)
    state = saved(iterator)
    expected = advance(iterator, 8)
    iterator.load_state_dict(state)
    assert advance(iterator, 8) == expected


def test_two_callbacks_of_one_class_each_get_their_own_state_back():
    def build():
        first, second = Drift(), Drift(step_size=3)
        data = numbers(6).map(first.shift, callbacks=first).map(second.shift, callbacks=second)
        return first, second, data.create_tuple_iterator()

    *before, iterator = build()
    advance(iterator, 3)
    *after, resumed = build()
    resumed.load_state_dict(saved(iterator))
    assert [each.offset for each in after] == [each.offset for each in before] == [80, 40]


def test_a_callback_that_exports_nothing_keeps_its_counters_and_its_step_size():
    def build():
        recorder = Recorder(step_size=3)
        return recorder, iter(numbers(8).map(same, callbacks=recorder))

    _, iterator = build()
    advance(iterator, 2)
    after, resumed = build()
    resumed.load_state_dict(saved(iterator))
    read(resumed)
    assert after.places("ds_step_begin") == [(1, 4, 4), (1, 7, 7)]


def sequences(data):
    return data.map(lambda x: np.full(1 + int(np.sum(x)) // 10 % 3, np.sum(x)))


def scalars(data):
    return data.map(lambda x: np.sum(x * (1 + np.arange(x.size).reshape(x.shape))))


LATER = {
    "shuffle": lambda data: data.shuffle(3),
    "bucket": lambda data: scalars(sequences(data).bucket_batch_by_length("x", [2], [2, 3])),
    "pack": lambda data: scalars(sequences(data).pack(2)),
    "batch": lambda data: scalars(data.batch(2)),
    "dropping batch": lambda data: scalars(data.batch(3, drop_remainder=True)),
    "map_batches": lambda data: data.map_batches(same, batch_size=3),
    "repeat": lambda data: data.repeat(2),
    "zip": lambda data: data.zip(numbers(5).rename("x", "y")).project("x"),
    "skip": lambda data: data.skip(1),
    "take": lambda data: data.take(5),
    "shard": lambda data: data.shard(2, 1),
    "filter": lambda data: data.filter(lambda x: x % 3 > 0),
    "threads": lambda data: data.map(same, num_parallel_workers=2, python_multiprocessing=False),
    "draws": lambda data: data.map(lambda x: x + np.random.randint(5)),
    "prefetch": lambda data: data.prefetch(3),
    "concat": lambda data: numbers(2) + data,
    "mix": lambda data: data.mix(numbers(3)),
}


def check_resume(source, names, requests):
    def later(data):
        for name in names:
            data = LATER[name](data)
        return data

    ds.config.set_seed(1)
    before, iterator = drifting(7, source, later)
    after, resumed = drifting(7, source, later)
    with iterator, resumed:
        advance(iterator, requests)
        resumed.load_state_dict(saved(iterator))
        assert {entry[0] for entry in after.log} <= {"ds_begin", "ds_epoch_begin"}
        # Saved once more before any row is read, as happens when a run is killed twice.
        resumed.load_state_dict(saved(resumed))
        before.log.clear(), after.log.clear()
        assert advance(resumed, 10) == advance(iterator, 10)
        assert after.log == before.log


@pytest.mark.parametrize("source", [numbers, stream])
@pytest.mark.parametrize("name", ["shuffle", "bucket", "pack", "map_batches"])
def test_held_rows_come_back_as_they_were_made_without_step_hooks(name, source):
    for requests in range(10):
        check_resume(source, [name], requests)


@settings(max_examples=settings().max_examples // 2)
@given(
    source=st.sampled_from([numbers, stream]),
    names=st.lists(st.sampled_from(list(LATER)), max_size=3),
    requests=st.integers(0, 12),
)
def test_a_resume_behind_any_stages_gives_the_same_rows_and_hooks(source, names, requests):
    check_resume(source, names, requests)


def waiting(source=numbers, rows=4):
    waiter = Waiter()
    return waiter, source(rows).map(same, callbacks=waiter).create_tuple_iterator()


def signal_each_row(waiter, iterator, rows):
    for (x,) in islice(iterator, rows):
        waiter.step_end({"after": int(x)})


@pytest.mark.parametrize("source", [numbers, stream])
def test_a_resume_does_not_wait_and_brings_back_the_raised_signal(source):
    before, iterator = waiting(source)
    signal_each_row(before, iterator, 5)
    before.epoch_end(None)
    signal_each_row(before, iterator, 2)
    after, resumed = waiting(source)
    resumed.load_state_dict(saved(iterator))
    assert after.log == []
    assert next(resumed) == [2]
    assert (after.log, after.contexts) == (["s2,7"], [{"after": 1}])


def test_both_signals_come_back_between_epochs():
    before, iterator = waiting()
    signal_each_row(before, iterator, 5)
    before.epoch_end("epoch")
    after, resumed = waiting()
    resumed.load_state_dict(saved(iterator))
    next(resumed)
    assert (after.log, after.contexts) == (["e2,4", "s2,5"], ["epoch", {"after": 3}])


def test_a_signal_that_was_not_raised_when_saved_is_not_raised_afterwards():
    waiter, iterator = waiting()
    next(iterator)
    state = saved(iterator)
    waiter.step_end(None), waiter.end(None)
    iterator.load_state_dict(state)
    with pytest.raises(RuntimeError, match="timed out"):
        next(iterator)


def context_after_a_resume(context):
    before, iterator = waiting()
    next(iterator)
    before.step_end(context)
    after, resumed = waiting()
    resumed.load_state_dict(saved(iterator))
    next(resumed)
    return after.contexts[0]


def test_a_run_context_comes_back_with_its_counters_and_loss():
    counters = {"cur_epoch_num": 2, "cur_step_num": 7, "net_outputs": np.float32(0.1)}
    context = context_after_a_resume(hapi.RunContext({**counters, "network": object()}))
    assert context.original_args() == counters
    assert context.original_args().net_outputs.dtype == np.float32


def test_a_sparse_context_comes_back_if_it_is_small():
    assert context_after_a_resume(torch.eye(2).to_sparse()).to_dense().tolist() == [[1, 0], [0, 1]]
    assert context_after_a_resume(torch.eye(1000).to_sparse()) is None


def test_a_context_that_cannot_be_stored_comes_back_as_none():
    assert context_after_a_resume(threading.Lock()) is None


class Steer(ds.WaitedDSCallback, ExportableState):
    """Lets each loss decide the next rows."""

    def __init__(self):
        super().__init__(step_size=2)
        self.seen = []

    def sync_step_begin(self, train_run_context, ds_run_context):
        run = train_run_context.original_args()
        self.seen.append([run.cur_step_num, ds_run_context.cur_step_num, float(run.net_outputs)])

    def sync_epoch_begin(self, train_run_context, ds_run_context):
        self.seen.append([train_run_context.original_args().cur_step_num, 0.5])

    def shift(self, x):
        return x + np.tanh(sum(entry[-1] for entry in self.seen) / 50)

    def state(self):
        return {"attributes": {"seen": self.seen}}


@pytest.mark.parametrize(
    ("saves", "crash_at"),
    [("steps", 2), ("steps", 4), ("steps", 5), ("epoch", 5)],
    ids=["in the first epoch", "at its last step", "in the second", "between them"],
)
def test_a_steered_run_that_crashes_ends_as_an_unbroken_one(saves, crash_at):
    def train(folder, *extra):
        steer, drift = Steer(), Drift()
        data = numbers(6).map([steer.shift, drift.shift], callbacks=[steer, drift]).batch(2)
        trainer = trainer_of(data, [steer, *extra], folder, save_strategy=saves, save_steps=1)
        trainer.train(resume_from_checkpoint="auto")
        return trainer.model.params["w"].tolist(), steer.seen, drift.offset, drift

    with pytest.raises(Crash):
        train("broken", CrashAt(crash_at))
    *resumed, drift = train("broken")
    assert resumed == list(train("unbroken")[:-1])
    assert drift.places("ds_step_begin")[0][-1] > 1
