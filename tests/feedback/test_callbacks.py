"""`DSCallback`: which hooks fire, when, with what counters, and what becomes of their errors."""

import os
import subprocess
import sys
import threading

import pytest

import orchestra.dataset as ds
from tests.feedback.helpers import (
    HOOKS,
    PATIENCE,
    Recorder,
    StepWaiter,
    model_train,
    numbers,
    on,
    raising,
    read,
    run,
    same,
    stream,
    trainer_of,
    whole_log,
)

NO_HOOKS = "Provided Callback class did not override any of the 6 callback methods."


@pytest.mark.parametrize(
    ("step_size", "error"),
    [(1.0, TypeError), ("1", TypeError), (None, TypeError), (0, ValueError), (-1, ValueError)],
)
@pytest.mark.parametrize("base", [ds.DSCallback, ds.WaitedDSCallback])
def test_step_size_is_a_positive_int(base, step_size, error):
    with pytest.raises(error, match="step_size"):
        base(step_size=step_size)


@pytest.mark.parametrize(
    ("callbacks", "text"),
    [
        (0, "Argument callbacks with value 0 is not of type DSCallback"),
        ([Recorder(), 0], "Argument callbacks[1] with value 0 is not of type DSCallback"),
        (Recorder, "Give an instance"),
    ],
)
def test_map_refuses_what_is_no_callback(callbacks, text):
    with pytest.raises(TypeError) as raised:
        numbers(2).map(same, callbacks=callbacks)
    assert text in str(raised.value)


@pytest.mark.parametrize(
    "callback",
    [
        ds.DSCallback(),
        type("Misspelt", (ds.DSCallback,), {"step_begin": same})(),
        type("NotWaited", (ds.DSCallback,), {"sync_step_begin": same})(),
    ],
)
def test_a_callback_without_hooks_is_refused_before_reading(callback):
    with pytest.raises(AttributeError, match=NO_HOOKS):
        numbers(2).map(same, callbacks=[Recorder(), callback]).create_dict_iterator()


@pytest.mark.parametrize("hook", HOOKS)
def test_any_one_hook_is_enough(hook):
    seen = []
    run(numbers(1).map(same, callbacks=on(hook, seen.append)))
    assert len(seen) == 1


def test_hooks_are_inherited_from_any_base():
    seen = []

    class Plain:
        def ds_begin(self, ds_run_context):
            seen.append("plain")

    class Parent(ds.DSCallback):
        def ds_epoch_begin(self, ds_run_context):
            seen.append("parent")

    class Other(ds.DSCallback):
        def ds_end(self, ds_run_context):
            seen.append("other")

    class Child(Plain, Parent, Other):
        def __init__(self):
            pass

    run(numbers(1).map(same, callbacks=Child()))
    assert seen == ["plain", "parent", "other"]


def test_the_hooks_and_their_counters():
    recorder = Recorder()
    assert run(numbers(2).map(same, callbacks=recorder), 2) == [[0, 1], [0, 1]]
    assert recorder.log == [
        ("ds_begin", 0, 0, 0),
        ("ds_epoch_begin", 1, 0, 0),
        ("ds_step_begin", 1, 1, 1),
        ("ds_step_end", 1, 1, 1),
        ("ds_step_begin", 1, 2, 2),
        ("ds_step_end", 1, 2, 2),
        ("ds_epoch_end", 1, 2, 2),
        ("ds_epoch_begin", 2, 0, 2),
        ("ds_step_begin", 2, 1, 3),
        ("ds_step_end", 2, 1, 3),
        ("ds_step_begin", 2, 2, 4),
        ("ds_step_end", 2, 2, 4),
        ("ds_epoch_end", 2, 2, 4),
        ("ds_end", 2, 2, 4),
    ]
    assert recorder.log == whole_log(2, 2)


def test_a_context_that_a_hook_keeps_does_not_change():
    kept = []
    run(numbers(3).map(same, callbacks=on("ds_step_begin", kept.append)))
    assert [context.cur_step_num for context in kept] == [1, 2, 3]


STEPS_IN_AN_EPOCH = {
    "batch before": (lambda hooked: hooked(numbers(5).batch(2)), 3),
    "batch after": (lambda hooked: hooked(numbers(5)).batch(2), 5),
    "dropped remainder": (lambda hooked: hooked(numbers(5)).batch(3, drop_remainder=True), 5),
    "nothing but a remainder": (lambda hooked: hooked(numbers(2)).batch(3, True), 2),
    "repeat before": (lambda hooked: hooked(numbers(2).repeat(3)), 6),
    "repeat after": (lambda hooked: hooked(numbers(2)).repeat(3), 6),
    "nested repeats": (lambda hooked: hooked(numbers(2).repeat(2)).repeat(2).repeat(3), 24),
    "a map between": (lambda hooked: hooked(numbers(2)).repeat(2).map(same).repeat(2), 8),
    "remainders repeated": (lambda hooked: hooked(numbers(5)).batch(2, True).repeat(2), 10),
    "filter before": (lambda hooked: hooked(numbers(5).filter(lambda x: x > 1)), 3),
    "filter after": (lambda hooked: hooked(numbers(5)).filter(lambda x: x < 2), 5),
    "skip after": (lambda hooked: hooked(numbers(5)).skip(2), 5),
    "shuffle after": (lambda hooked: hooked(numbers(5)).shuffle(3), 5),
    "stream": (lambda hooked: hooked(stream(5)), 5),
    "no rows": (lambda hooked: hooked(stream(0)), 0),
}


@pytest.mark.parametrize("step_size", [1, 2, 3, 100])
@pytest.mark.parametrize("case", STEPS_IN_AN_EPOCH)
def test_a_step_is_a_row_through_the_map(case, step_size):
    build, steps = STEPS_IN_AN_EPOCH[case]
    recorder = Recorder(step_size)
    run(build(lambda data: data.map(same, callbacks=recorder)), 3)
    assert recorder.log == whole_log(steps, 3, step_size)


TRAININGS = {
    "model": lambda data: model_train(data, []),
    "sink": lambda data: model_train(data, [], sink=True),
    "trainer": lambda data: trainer_of(data, []).train(),
}


@pytest.mark.parametrize("drops", [False, True])
@pytest.mark.parametrize("training", TRAININGS)
def test_training_fires_the_hooks_that_an_iterator_does(training, drops):
    recorder, expected = Recorder(), whole_log(5, 2)
    TRAININGS[training](numbers(5).map(same, callbacks=recorder).batch(2, drops))
    if drops and training == "trainer":  # it asks for nothing after its last step
        expected[-4:] = [("ds_epoch_end", 2, 4, 9), ("ds_end", 2, 4, 9)]
    assert recorder.log == expected


def test_each_callback_has_its_own_step_size():
    twos, threes = Recorder(2), Recorder(3)
    run(numbers(7).map(same, callbacks=[twos, threes]), 2)
    assert (twos.log, threes.log) == (whole_log(7, 2, 2), whole_log(7, 2, 3))


@pytest.mark.parametrize("workers", [None, 4, "auto"])
def test_the_operations_run_between_the_step_hooks_under_any_workers(workers):
    recorder = Recorder()

    def note(x):
        recorder.log.append(("operation", int(x)))
        return x

    run(numbers(20).map([note, note], num_parallel_workers=workers, callbacks=recorder).batch(8))
    assert [entry[0] for entry in recorder.log[2:-2]] == (
        ["ds_step_begin", "operation", "operation", "ds_step_end"] * 20
    )
    assert recorder.places("operation")[::2] == [(row,) for row in range(20)]


def test_callbacks_are_called_in_list_order():
    log = []
    run(numbers(2).map(same, callbacks=[Recorder(1, log, name) for name in "cab"]), 2)
    assert log == [(*entry, name) for entry in whole_log(2, 2) for name in "cab"]


def test_the_operations_see_what_a_hook_changes_from_that_row_on():
    class Raise(ds.DSCallback):
        def __init__(self):
            super().__init__(step_size=3)
            self.offset, self.callers = 0, set()

        def ds_step_begin(self, ds_run_context):
            self.offset += 100
            self.callers.add((os.getpid(), threading.get_ident()))

    own = Raise()
    data = numbers(5).map(lambda x: x + own.offset, num_parallel_workers=2, callbacks=own)
    assert run(data.batch(5)) == [[[100, 101, 102, 203, 204]]]
    assert own.callers == {(os.getpid(), threading.get_ident())}


def two_maps(log, between=same, rows=3):
    near = numbers(rows).map(same, callbacks=Recorder(1, log, "near"))
    return between(near).map(same, num_parallel_workers=2, callbacks=Recorder(1, log, "far"))


def check_two_maps(log, near, far):
    """*near* and *far* are what each map should have logged."""
    assert [entry[:-1] for entry in log if entry[-1] == "near"] == near
    assert [entry[:-1] for entry in log if entry[-1] == "far"] == far
    assert [entry[0] for entry in log[:2]] == ["ds_begin", "ds_begin"]
    for event in set(near) & set(far):
        assert log.index((*event, "near")) < log.index((*event, "far"))


@pytest.mark.parametrize(
    ("between", "near", "far"),
    [
        (same, 3, 3),
        (lambda data: data.batch(2), 3, 2),
        (lambda data: data.repeat(2), 6, 6),
        (lambda data: data.shuffle(2).prefetch(4), 3, 3),
    ],
)
def test_each_map_has_its_own_counters_and_the_nearer_goes_first(between, near, far):
    log = []
    run(two_maps(log, between), 2)
    check_two_maps(log, whole_log(near, 2), whole_log(far, 2))


def test_every_ds_begin_comes_first_also_for_a_part_that_is_read_later():
    log = []
    first, second = (numbers(2).map(same, callbacks=Recorder(1, log, name)) for name in "ab")
    run(first + second)
    assert log[:2] == [("ds_begin", 0, 0, 0, "a"), ("ds_begin", 0, 0, 0, "b")]


@pytest.fixture
def _busy_machine():
    # Each also ends by itself if this process dies.
    spin = f"import os\nprint(flush=True)\nwhile os.getppid() == {os.getpid()}: pass"
    command = [sys.executable, "-S", "-c", spin]
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(2)]
    try:
        for process in processes:
            process.stdout.readline()
        yield
        assert [process.poll() for process in processes] == [None, None]
    finally:
        for process in processes:
            process.kill()
            process.communicate()


def send_one_epoch(data):
    recorder = Recorder(100)
    sender = data.map(same, callbacks=recorder).to_device()
    sender.send(num_epochs=1)
    assert recorder.ended.wait(PATIENCE)
    sender.stop_send()


@pytest.mark.usefixtures("_busy_machine")
@pytest.mark.parametrize("drive", [run, send_one_epoch])
def test_the_order_of_two_maps_holds_in_a_thousand_runs_under_load(drive):
    log, expected = [], whole_log(2)
    data = two_maps(log, rows=2)
    for _ in range(1000):
        drive(data)
        check_two_maps(log, expected, expected)
        log.clear()


def test_no_hook_of_an_epoch_fires_before_its_first_row_is_asked_for():
    recorder = Recorder()
    iterator = numbers(2).map(same, callbacks=recorder).create_tuple_iterator(num_epochs=-1)
    assert recorder.log == []
    for epochs in (1, 2):
        read(iterator)
        iter(iterator)
        assert recorder.log == whole_log(2, epochs)[:-1]


def test_a_break_neither_ends_an_epoch_nor_begins_one():
    recorder = Recorder()
    iterator = numbers(3).map(same, callbacks=recorder).create_tuple_iterator(num_epochs=1)
    for _ in iterator:
        break
    assert read(iterator) == [1, 2]
    assert recorder.log == whole_log(3)


def test_each_iterator_counts_from_the_start():
    recorder = Recorder()
    data = numbers(2).map(same, callbacks=recorder)
    assert read(data) == read(data)
    assert recorder.log == whole_log(2) * 2


def test_stop_fires_ds_end_once_with_the_last_counters():
    recorder = Recorder(step_size=5)
    iterator = numbers(3).map(same, callbacks=recorder).create_tuple_iterator()
    read(iterator), next(iterator), next(iterator)
    iterator.stop()
    iterator.stop()
    assert recorder.log[-2:] == [("ds_step_end", 2, 1, 4), ("ds_end", 2, 2, 5)]


def test_nothing_fires_after_the_last_epoch():
    recorder = Recorder()
    with numbers(2).map(same, callbacks=recorder).create_tuple_iterator(num_epochs=1) as iterator:
        read(iterator)
        with pytest.raises(RuntimeError, match="beyond the specified number of epochs"):
            next(iterator)
    assert recorder.log == whole_log(2)


def test_an_iterator_that_was_never_read_fires_nothing():
    recorder = Recorder()
    numbers(2).map(same, callbacks=recorder).create_tuple_iterator().stop()
    assert recorder.log == []


LATER_STAGES = {
    "prefetch": lambda data: data.prefetch(8),
    "threads": lambda data: data.map(same, num_parallel_workers=3, python_multiprocessing=False),
    "processes": lambda data: data.map(same, num_parallel_workers=2),
    "auto": lambda data: data.map(same, num_parallel_workers="auto").prefetch(8),
    "filter": lambda data: data.filter(lambda x: True, num_parallel_workers=2),
}


@pytest.mark.parametrize("later", LATER_STAGES)
def test_a_later_stage_does_not_make_the_map_read_ahead(later):
    recorder = Recorder()
    data = LATER_STAGES[later](numbers(30).map(same, callbacks=recorder)).batch(3).prefetch(4)
    with data.create_tuple_iterator() as iterator:
        made = [len(recorder.places("ds_step_begin")) for _ in iterator]
    assert made == list(range(3, 31, 3))


def test_the_workers_of_a_batch_do_not_make_the_map_read_ahead():
    recorder = Recorder()
    data = numbers(12).map(same, callbacks=recorder)
    data = data.batch(3, num_parallel_workers=2, per_batch_map=lambda x, info: x)
    assert [len(recorder.places("ds_step_begin")) for _ in data] == [3, 6, 9, 12]


@pytest.mark.parametrize("source", [numbers, stream])
def test_asking_for_the_size_fires_no_hook_and_waits_for_nothing(source):
    recorder, waiter = Recorder(), StepWaiter()
    data = source(5).map(same, callbacks=[recorder, waiter]).repeat(2)
    assert data.batch(3).get_dataset_size() == 4
    assert data.filter(lambda x: x > 2).get_dataset_size() == 4
    assert data.zip(numbers(3).rename("x", "y")).get_dataset_size() == 3
    assert (recorder.log, waiter.log) == ([], [])


def test_a_cache_after_callbacks_is_refused():
    with pytest.raises(ValueError, match="Put it before"):
        numbers(2).map(same, callbacks=Recorder()).batch(2).cache()


@pytest.mark.parametrize("error", [RuntimeError("Bad begin"), StopIteration("early"), OSError("x")])
@pytest.mark.parametrize("on_error", ["raise", "skip"])
@pytest.mark.parametrize("hook", HOOKS)
def test_a_hook_s_error_reaches_the_consumer_chained(hook, on_error, error):
    data = numbers(3).map(same, callbacks=on(hook, raising(error)), on_error=on_error)
    with pytest.raises(RuntimeError, match=f"{type(error).__name__}: {error}") as raised:
        run(data.shuffle(2).batch(2).map(same))
    assert raised.value.__cause__ is error
    assert hook in str(raised.value)


def test_a_later_stage_that_skips_bad_rows_does_not_swallow_a_hook_s_error():
    data = numbers(3).map(same, callbacks=on("ds_step_begin", raising(ValueError("mine"))))
    with pytest.raises(RuntimeError, match="ValueError: mine"):
        run(data.map(same, on_error="skip"))


def test_the_rows_before_a_hook_s_error_arrive_and_none_after_it():
    callback = on("ds_step_begin", lambda context: 1 / (3 - context.cur_step_num))
    iterator = numbers(5).map(same, callbacks=callback).create_tuple_iterator()
    assert [next(iterator), next(iterator)] == [[0], [1]]
    for text in ("ZeroDivisionError: division by zero", "failed"):
        with pytest.raises(RuntimeError, match=text):
            next(iterator)


def test_stop_raises_the_error_of_ds_end_once():
    iterator = iter(numbers(3).map(same, callbacks=on("ds_end", raising(ValueError("mine")))))
    next(iterator)
    with pytest.raises(RuntimeError, match="ValueError: mine"):
        iterator.stop()
    iterator.stop()


@pytest.mark.parametrize("hook", HOOKS)
def test_an_interrupt_in_a_hook_stays_an_interrupt(hook):
    with pytest.raises(KeyboardInterrupt):
        run(numbers(2).map(same, callbacks=on(hook, raising(KeyboardInterrupt()))))


def test_a_row_that_fails_the_pipeline_has_no_step_end():
    callbacks = on("ds_step_end", raising(KeyError("what the operation should have left")))
    with pytest.raises(RuntimeError, match="ValueError: the real cause"):
        run(numbers(2).map(raising(ValueError("the real cause")), callbacks=callbacks))


def test_a_skipped_row_is_a_whole_step():
    recorder = Recorder()
    data = numbers(3).map(lambda x: 1 // (int(x) - 1), callbacks=recorder, on_error="skip")
    assert run(data) == [[-1, 1]]
    assert recorder.log == whole_log(3)
