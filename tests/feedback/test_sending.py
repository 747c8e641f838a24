"""`to_device()`: a pipeline that runs in the background, with nobody taking its rows."""

import logging
import queue
import subprocess
import sys
import threading

import pytest

import orchestra.dataset as ds
from tests.feedback.helpers import (
    HOOKS,
    PATIENCE,
    Recorder,
    Waiter,
    numbers,
    on,
    raising,
    same,
    stream,
    whole_log,
)


@pytest.fixture
def send():
    """A function that starts a sender, which is stopped after the test at the latest."""
    senders = []

    def start(dataset, *arguments, **keywords):
        senders.append(dataset.to_device())
        senders[-1].send(*arguments, **keywords)
        return senders[-1]

    threads = set(threading.enumerate())
    yield start
    for sender in senders:
        sender.stop_send()
    assert set(threading.enumerate()) <= threads


@pytest.fixture
def errors_logged():
    """A queue of the texts of Orchestra's errors."""
    texts = queue.SimpleQueue()
    handler = logging.Handler(logging.ERROR)
    handler.emit = lambda record: texts.put(record.getMessage())
    logging.getLogger("orchestra").addHandler(handler)
    yield texts
    logging.getLogger("orchestra").removeHandler(handler)


class Announcer(Waiter):
    """Hands each entry of its log to the test's thread."""

    def __init__(self, step_size=1):
        super().__init__(step_size)
        self.entries = queue.SimpleQueue()

    def note(self, *arguments):
        super().note(*arguments)
        self.entries.put(self.log[-1])


def test_nothing_runs_before_send():
    recorder = Recorder()
    numbers(2).map(same, callbacks=recorder).to_device().stop_send()
    assert recorder.log == []


@pytest.mark.parametrize(
    ("epochs", "error"), [(0, ValueError), (-2, ValueError), (1.5, TypeError), ("2", TypeError)]
)
def test_num_epochs_is_positive_or_minus_one(epochs, error):
    with pytest.raises(error, match="num_epochs"):
        numbers(2).to_device().send(epochs)


def test_a_callback_without_hooks_is_refused_by_send_itself():
    with pytest.raises(AttributeError, match="did not override any of the 6"):
        numbers(2).map(same, callbacks=ds.DSCallback()).to_device().send()


def test_send_returns_while_the_first_hook_is_still_running(send):
    returned, waits, recorder = threading.Event(), [], Recorder()
    held = on("ds_begin", lambda _: waits.append(returned.wait(PATIENCE)))
    send(numbers(2).map(same, callbacks=[held, recorder]), 1)
    returned.set()
    assert recorder.ended.wait(PATIENCE)
    assert waits == [True]


@pytest.mark.parametrize(("source", "rows"), [(numbers, 300), (stream, 3), (stream, 0)])
def test_it_runs_to_its_last_epoch_and_no_further_with_nobody_reading(send, source, rows):
    recorder = Recorder()
    sender = send(source(rows).map(same, callbacks=recorder), num_epochs=3)
    assert recorder.ended.wait(PATIENCE)
    sender.stop_send()
    assert recorder.log == whole_log(rows, 3)


def test_it_goes_on_when_the_sender_is_dropped():
    dropped, recorder = threading.Event(), Recorder()
    held = on("ds_begin", lambda _: dropped.wait(PATIENCE))
    numbers(2).map(same, callbacks=[held, recorder]).to_device().send(2)
    dropped.set()
    assert recorder.ended.wait(PATIENCE)
    assert recorder.log == whole_log(2, 2)


@pytest.mark.parametrize(
    "later", [same, lambda data: data.repeat(), lambda data: data.repeat().filter(lambda x: False)]
)
def test_by_default_it_runs_until_stop_send(send, later):
    far, recorder = threading.Event(), Recorder()
    watch = on("ds_step_end", lambda context: context.cur_step_num > 50 and far.set())
    sender = send(later(numbers(2).map(same, callbacks=[recorder, watch])))
    assert far.wait(PATIENCE)
    sender.stop_send()
    assert recorder.log[-1][0] == "ds_end"
    assert len(recorder.places("ds_end")) == 1
    assert recorder.places("ds_step_begin") == recorder.places("ds_step_end")


def test_stop_send_ends_a_pipeline_without_callbacks(send):
    is_running = threading.Event()
    sender = send(numbers(2).map(lambda x: is_running.set() or x).repeat())
    assert is_running.wait(PATIENCE)
    sender.stop_send()


def test_a_hook_may_call_stop_send():
    recorder = Recorder()
    stop = on("ds_step_end", lambda context: context.cur_step_num == 2 and sender.stop_send())
    sender = numbers(5).map(same, callbacks=[recorder, stop]).to_device()
    sender.send()
    assert recorder.ended.wait(PATIENCE)
    sender.stop_send()
    assert recorder.log[-2:] == [("ds_step_end", 1, 2, 2), ("ds_end", 1, 2, 2)]


def test_a_sender_sends_once_at_a_time_and_then_afresh(send):
    waiter, recorder = Waiter(), Recorder()
    sender = send(numbers(2).map(same, callbacks=[waiter, recorder]))
    with pytest.raises(RuntimeError, match="stop_send"):
        sender.send()
    sender.stop_send()
    recorder.log.clear(), recorder.ended.clear()
    waiter.end(None)
    sender.send(2)
    assert recorder.ended.wait(PATIENCE)
    assert recorder.log == whole_log(2, 2)


@pytest.mark.parametrize("error", [ValueError("mine"), StopIteration("mine")])
@pytest.mark.parametrize("hook", [*HOOKS, None])
def test_an_error_is_logged_at_once_and_raised_by_stop_send(send, errors_logged, hook, error):
    if hook:
        sender = send(numbers(2).map(same, callbacks=on(hook, raising(error))), 1)
    else:
        sender = send(numbers(2).map(raising(error)))
    text = f"{type(error).__name__}: mine"
    assert text in errors_logged.get(timeout=PATIENCE)
    with pytest.raises(RuntimeError, match=text) as raised:
        sender.stop_send()
    assert raised.value.__cause__ is error


def test_stop_send_raises_the_first_of_two_errors(send, errors_logged):
    callbacks = [on("ds_step_end", raising(OSError("first"))), on("ds_end", raising(OSError()))]
    sender = send(numbers(2).map(same, callbacks=callbacks))
    errors_logged.get(timeout=PATIENCE)
    with pytest.raises(RuntimeError, match="OSError: first"):
        sender.stop_send()


@pytest.mark.parametrize(
    ("step_size", "order"),
    [(1, "s1,2 s1,3 s1,4 e2,4 s2,5 s2,6 s2,7 s2,8"), (2, "s1,3 e2,4 s2,5 s2,7")],
)
def test_signals_given_by_hand_drive_the_sync_hooks(send, step_size, order):
    waiter, recorder = Announcer(step_size), Recorder()
    sender = send(numbers(4).map(same, callbacks=[waiter, recorder]).batch(step_size), 2)
    for entry in order.split():
        (waiter.step_end if entry[0] == "s" else waiter.epoch_end)(run_context=entry)
        assert waiter.entries.get(timeout=PATIENCE) == entry
    assert recorder.ended.wait(PATIENCE)
    sender.stop_send()
    assert waiter.log == waiter.contexts == order.split()


@pytest.mark.parametrize("last_hook", ["ds_step_end", "ds_epoch_end"])
def test_stop_send_ends_a_wait_without_its_hook_or_an_error(send, last_hook):
    ds.config.set_callback_timeout(2**31 - 1)
    waiter, is_next = Waiter(), threading.Event()
    rows = numbers(2 if last_hook == "ds_step_end" else 1)
    sender = send(rows.map(same, callbacks=[waiter, on(last_hook, lambda _: is_next.set())]))
    assert is_next.wait(PATIENCE)
    sender.stop_send()
    assert waiter.log == []


def test_the_end_of_training_releases_a_wait_under_way(send):
    waiter, recorder, is_next = Waiter(), Recorder(), threading.Event()
    callbacks = [waiter, recorder, on("ds_step_end", lambda _: is_next.set())]
    send(numbers(3).map(same, callbacks=callbacks), 2)
    assert is_next.wait(PATIENCE)
    waiter.end(None)
    assert recorder.ended.wait(PATIENCE)
    assert (waiter.log, recorder.log) == ([], whole_log(3, 2))


def test_a_sender_that_is_never_stopped_does_not_delay_the_exit():
    script = """
import orchestra.dataset as ds

class Waits(ds.WaitedDSCallback):
    def sync_step_begin(self, train_run_context, ds_run_context):
        pass

rows = ds.NumpySlicesDataset([1, 2, 3])
rows.to_device().send()
rows.map(lambda x: x, callbacks=Waits()).to_device().send()
"""
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, timeout=PATIENCE, check=False
    )
    assert (done.returncode, done.stderr) == (0, b"")
