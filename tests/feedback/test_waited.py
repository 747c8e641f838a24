"""`WaitedDSCallback`: a map that waits for training."""

import re
import threading

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import orchestra.dataset as ds
from orchestra import hapi
from tests.feedback.helpers import (
    Recorder,
    StepWaiter,
    TrainingRecorder,
    Waiter,
    model_train,
    numbers,
    raising,
    read,
    run,
    same,
    stream,
    trainer_of,
)
from tests.support.toys import Poke

ROW_BY_ROW = (
    "T1,1 s1,2 T1,2 s1,3 T1,3 s1,4 T1,4 E1,4 e2,4 s2,5 T2,5 s2,6 T2,6 s2,7 T2,7 s2,8 T2,8 E2,8"
)
IN_PAIRS = "T1,1 s1,3 T1,2 E1,2 e2,4 s2,5 T2,3 s2,7 T2,4 E2,4"
TRAININGS = {
    "model": model_train,
    "sink": lambda data, callbacks: model_train(data, callbacks, sink=True),
    "trainer": lambda data, callbacks: trainer_of(data, callbacks).train(),
}


@pytest.fixture
def _impatient(monkeypatch):
    """With one thread, a signal that is not there when a wait begins will never come."""
    monkeypatch.setattr(ds.config, "get_callback_timeout", lambda: 0)


impatient = pytest.mark.usefixtures("_impatient")


class EpochWaiter(ds.WaitedDSCallback):
    def __init__(self):
        self.contexts = []

    def sync_epoch_begin(self, train_run_context, ds_run_context):
        self.contexts.append(train_run_context)


def waiting(callback, rows=4):
    return numbers(rows).map(same, callbacks=callback).create_tuple_iterator()


def assert_waits(iterator, hook):
    with pytest.raises(RuntimeError, match=f"{hook} timed out"):
        next(iterator)


def test_it_is_a_callback_of_both_kinds():
    assert issubclass(ds.WaitedDSCallback, ds.DSCallback)
    assert issubclass(ds.WaitedDSCallback, hapi.RunCallback)


@pytest.mark.parametrize("hooks", [{}, {"ds_step_begin": same}, {"step_end": same}])
def test_it_needs_one_of_the_sync_hooks(hooks):
    with pytest.raises(AttributeError, match="did not override any of the 6 callback methods"):
        waiting(type("Neither", (ds.WaitedDSCallback,), hooks)())


@impatient
@pytest.mark.parametrize(("size", "order"), [(1, ROW_BY_ROW), (2, IN_PAIRS)], ids=["1", "2"])
@pytest.mark.parametrize("training", TRAININGS)
def test_the_map_and_training_take_turns(training, size, order, warnings_logged):
    log = []
    waiter = Waiter(size, log)
    data = numbers(4).map(same, callbacks=waiter)
    TRAININGS[training](data.batch(size) if size > 1 else data, [TrainingRecorder(log), waiter])
    assert " ".join(log) == order
    assert warnings_logged() == []


@impatient
@pytest.mark.parametrize("source", [numbers, stream])
@pytest.mark.parametrize("training", TRAININGS)
def test_a_short_last_batch_and_the_end_of_the_epoch_need_no_further_signal(training, source):
    log = []
    waiter = Waiter(2, log)
    data = source(3).map(same, callbacks=waiter).batch(2).prefetch(4)
    if (training, source) == ("trainer", stream):
        trainer_of(data, [TrainingRecorder(log), waiter], max_steps=4).train()
    else:
        TRAININGS[training](data, [TrainingRecorder(log), waiter])
    assert " ".join(log) == "T1,1 s1,3 T1,2 E1,2 e2,3 s2,4 T2,3 s2,6 T2,4 E2,4"


@impatient
@pytest.mark.parametrize(("batch_size", "accumulation"), [(1, 4), (2, 2), (4, 1)])
def test_under_accumulation_the_signal_comes_once_for_each_update(batch_size, accumulation):
    log = []
    waiter = Waiter(4, log)
    trainer_of(
        numbers(10).map(same, callbacks=waiter),
        [TrainingRecorder(log), waiter],
        per_device_train_batch_size=batch_size,
        gradient_accumulation_steps=accumulation,
    ).train()
    assert " ".join(log) == (
        "T1,1 s1,5 T1,2 s1,9 T1,3 E1,3 e2,10 s2,11 T2,4 s2,15 T2,5 s2,19 T2,6 E2,6"
    )


@impatient
def test_a_sync_hook_under_a_trainer_sees_the_loss_of_the_step_before():
    losses = []

    class Follow(ds.WaitedDSCallback):
        def sync_step_begin(self, train_run_context, ds_run_context):
            losses.append(float(train_run_context.original_args().net_outputs))

    follow = Follow()
    trainer = trainer_of(numbers(3).map(same, callbacks=follow), [follow], logging_steps=1)
    trainer.train()
    logged = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert losses == pytest.approx(logged[:-1], abs=1e-4)


def test_a_trainer_calls_a_plain_run_callback_and_obeys_its_request_to_stop():
    log = []

    def note(hook):
        def call(self, run_context):
            given = run_context.original_args()
            log.append(f"{hook} {given.cur_epoch_num},{given.cur_step_num}")
            if (hook, given.cur_step_num) == ("step_end", 3):
                run_context.request_stop()

        return call

    hooks = ["begin", "epoch_begin", "step_begin", "step_end", "epoch_end", "end"]
    plain = type("Plain", (hapi.RunCallback,), {hook: note(hook) for hook in hooks})()
    trainer_of(numbers(4), [plain], gradient_accumulation_steps=2, num_train_epochs=5).train()
    assert "; ".join(log) == (
        "begin 1,0; epoch_begin 1,0; step_begin 1,1; step_end 1,1; step_begin 1,2; step_end 1,2; "
        "epoch_end 1,2; epoch_begin 2,2; step_begin 2,3; step_end 2,3; epoch_end 2,3; end 2,3"
    )


@impatient
def test_only_an_overridden_hook_waits():
    by_epoch = EpochWaiter()
    iterator = waiting(by_epoch)
    assert read(iterator) == [0, 1, 2, 3]
    by_epoch.epoch_end("first")
    assert read(iterator) == [0, 1, 2, 3]
    assert by_epoch.contexts == ["first"]
    assert_waits(iterator, "ds_epoch_begin")

    by_step = StepWaiter()
    iterator = waiting(by_step, rows=1)
    read(iterator)
    by_step.step_end(None)
    assert read(iterator) == [0]


@impatient
@pytest.mark.parametrize("step_size", [1, 2, 3])
def test_the_first_step_size_rows_flow_freely(step_size):
    iterator = waiting(Waiter(step_size))
    assert [next(iterator)[0] for _ in range(step_size)] == list(range(step_size))
    assert_waits(iterator, "ds_step_begin")


@impatient
def test_the_free_rows_are_counted_over_all_epochs():
    waiter = StepWaiter(4)
    iterator = waiting(waiter, rows=2)
    assert read(iterator) == read(iterator) == [0, 1]
    assert_waits(iterator, "ds_step_begin")


@impatient
@pytest.mark.parametrize("context", [None, False, object(), {"loss": 1}])
def test_a_signal_carries_any_object_from_any_thread(context):
    waiter = Waiter()
    iterator = waiting(waiter, rows=1)
    read(iterator)
    for signal in (waiter.step_end, waiter.epoch_end):
        thread = threading.Thread(target=signal, kwargs={"run_context": context})
        thread.start()
        thread.join()
    next(iterator)
    assert [each is context for each in waiter.contexts] == [True, True]


@impatient
def test_a_signal_is_a_flag_that_keeps_its_latest_context():
    waiter = Waiter()
    iterator = waiting(waiter)
    waiter.step_end("older"), waiter.step_end("newer"), waiter.epoch_end("other")
    next(iterator), next(iterator)
    assert waiter.contexts == ["newer"]
    assert_waits(iterator, "ds_step_begin")


@impatient
def test_a_signal_stays_raised_across_the_end_of_an_epoch():
    waiter = Waiter()
    iterator = waiting(waiter, rows=1)
    waiter.step_end("step"), waiter.epoch_end("epoch")
    assert read(iterator) == read(iterator) == [0]
    assert waiter.contexts == ["epoch", "step"]


@impatient
def test_two_callbacks_have_separate_signals():
    first, second = Waiter(), Waiter()
    iterator = waiting([first, second])
    first.step_end(None)
    next(iterator)
    assert_waits(iterator, "ds_step_begin")
    assert (first.log, second.log) == (["s1,2"], [])


@impatient
def test_the_sync_hook_returns_before_the_row_is_processed():
    class Both(Recorder, ds.WaitedDSCallback):
        offset = 0

        def sync_step_begin(self, train_run_context, ds_run_context):
            self.offset = train_run_context

    both, rows = Both(), []
    for (x,) in numbers(3).map(lambda x: x + both.offset, callbacks=both):
        rows.append(x)
        both.step_end(100 * len(rows))
    assert rows == [0, 101, 202]
    assert len(both.places("ds_step_begin")) == 3


@impatient
def test_end_releases_every_wait_until_the_next_begin():
    waiter = Waiter()
    waiter.step_end("stale"), waiter.epoch_end("stale")
    waiter.end(None)
    assert run(numbers(2).map(same, callbacks=waiter), 3) == [[0, 1]] * 3
    waiter.begin(None)
    for rows, hook in [(2, "ds_step_begin"), (1, "ds_epoch_begin")]:
        iterator = waiting(waiter, rows)
        next(iterator) if rows == 2 else read(iterator)
        assert_waits(iterator, hook)
    assert waiter.log == []


class StopAfterTwo(hapi.RunCallback):
    def step_end(self, run_context):
        if run_context.original_args().cur_step_num == 2:
            run_context.request_stop()


@impatient
@pytest.mark.parametrize("training", TRAININGS)
def test_an_early_stop_does_not_hang_and_the_callback_serves_again(training):
    waiter = Waiter()
    data = numbers(4).map(same, callbacks=waiter)
    TRAININGS[training](data, [waiter, StopAfterTwo()])
    assert waiter.log == ["s1,2"]
    waiter.log.clear()
    TRAININGS[training](data, [TrainingRecorder(waiter.log), waiter])
    assert " ".join(waiter.log) == ROW_BY_ROW


@impatient
def test_an_epoch_that_a_trainer_callback_cuts_short_still_gives_its_signal():
    waiter = Waiter()
    cut = Poke("on_step_end", 2, "should_epoch_stop")
    trainer_of(numbers(3).map(same, callbacks=waiter), [waiter, cut]).train()
    assert " ".join(waiter.log) == "s1,2 e2,2 s2,3 s2,4 s2,5"


def test_a_step_wait_times_out_in_training():
    ds.config.set_callback_timeout(1)
    waiter = Waiter(2)
    with pytest.raises(RuntimeError) as raised:
        model_train(numbers(4).map(same, callbacks=waiter).batch(3), [waiter])
    assert "RuntimeError: ds_step_begin timed out after 1 second(s)" in str(raised.value)


def test_an_epoch_wait_times_out_in_an_iterator():
    ds.config.set_callback_timeout(1)
    with pytest.raises(RuntimeError) as raised:
        run(numbers(2).map(same, callbacks=EpochWaiter()), 2)
    assert "RuntimeError: ds_epoch_begin timed out after 1 second(s)" in str(raised.value)


@impatient
def test_a_timeout_is_no_bad_row_to_be_skipped():
    with pytest.raises(RuntimeError, match="timed out"):
        run(numbers(3).map(same, callbacks=Waiter(), on_error="skip"))


@pytest.mark.parametrize("error", [ValueError("mine"), StopIteration("mine"), TimeoutError("mine")])
@pytest.mark.parametrize("hook", ["sync_step_begin", "sync_epoch_begin"])
def test_a_sync_hook_s_error_reaches_the_training_call(hook, error):
    waiter = type("Bad", (ds.WaitedDSCallback,), {hook: raising(error)})()
    with pytest.raises(RuntimeError, match=f"{hook} raised {type(error).__name__}: mine") as raised:
        model_train(numbers(2).map(same, callbacks=waiter), [waiter])
    assert raised.value.__cause__ is error


@impatient
@pytest.mark.parametrize("training", TRAININGS)
def test_training_warns_of_a_step_size_that_is_too_small(training, warnings_logged):
    waiter = Waiter(2)
    with pytest.raises(RuntimeError, match="timed out"):
        TRAININGS[training](numbers(6).map(same, callbacks=waiter).batch(3), [waiter])
    [warning] = warnings_logged()
    assert re.search(r"Waiter has step_size=2, .* Use step_size=3\.", warning)


@impatient
@pytest.mark.parametrize("training", TRAININGS)
def test_training_warns_of_a_callback_that_it_was_not_given(training, warnings_logged):
    with pytest.raises(RuntimeError, match="timed out"):
        TRAININGS[training](numbers(4).map(same, callbacks=Waiter()), [Waiter()])
    [warning] = warnings_logged()
    assert "not among the training callbacks" in warning


@impatient
@pytest.mark.parametrize("collator", [None, lambda rows: {"x": [row["x"] for row in rows]}])
def test_the_warning_counts_the_trainer_s_batches_and_accumulation(collator, warnings_logged):
    waiter = Waiter(3)
    sizes = {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 2}
    trainer = trainer_of(numbers(12).map(same, callbacks=waiter), [waiter], **sizes)
    trainer.data_collator = collator
    with pytest.raises(RuntimeError, match="timed out"):
        trainer.train()
    assert "Use step_size=6." in warnings_logged()[0]


@impatient
def test_a_callback_that_waits_only_for_epochs_needs_no_step_size(warnings_logged):
    waiter = EpochWaiter()
    model_train(numbers(6).map(same, callbacks=waiter).batch(3), [waiter])
    assert (len(waiter.contexts), warnings_logged()) == (1, [])


@impatient
def test_a_map_that_the_first_step_does_not_need_is_no_reason_to_warn(warnings_logged):
    waiter = StepWaiter(2)
    model_train(numbers(3).batch(3) + numbers(3).map(same, callbacks=waiter).batch(3), [waiter], 1)
    assert (waiter.log, warnings_logged()) == (["s1,3"], [])


@impatient
@pytest.mark.parametrize(
    ("build", "advice"),
    [
        (lambda data: data.map_batches(same, batch_size=3).batch(4), "step_size=6."),
        (lambda data: (data + numbers(4)).batch(4), "step_size=4."),
        (lambda data: numbers(8).rename("x", "y").zip(data).batch(4), "step_size=4."),
        (lambda data: data.zip(numbers(8).rename("x", "y")).batch(4), "step_size=5."),
        (lambda data: data.batch(3, True).repeat().take(9), "step_size=4."),
        (lambda data: data.filter(lambda x: True).batch(4).take(2), "step_size=4, or more if"),
    ],
)
def test_the_advice_works_behind_other_stages(build, advice, warnings_logged):
    def train(step_size):
        waiter = Waiter(step_size)
        model_train(build(numbers(10).map(same, callbacks=waiter)), [waiter])

    with pytest.raises(RuntimeError, match="timed out"):
        train(1)
    train(int(re.search(r"\d+", advice)[0]))
    [warning] = warnings_logged()
    assert f"Use {advice}" in warning


OPERATIONS = st.one_of(
    st.tuples(st.just("batch"), st.integers(1, 4), st.booleans()),
    st.tuples(st.just("repeat"), st.integers(1, 3)),
    st.tuples(st.just("shuffle"), st.integers(2, 5)),
    st.tuples(st.just("take"), st.integers(1, 8)),
    st.tuples(st.just("skip"), st.integers(1, 3)),
    st.tuples(st.just("shard"), st.integers(2, 3), st.integers(0, 1)),
)


@impatient
@settings(max_examples=settings().max_examples // 4)
@given(
    rows=st.integers(1, 9),
    operations=st.lists(OPERATIONS, max_size=4),
    accumulation=st.integers(1, 3),
    step_size=st.integers(1, 4),
)
@example(rows=5, operations=[("batch", 2, True)], accumulation=1, step_size=1)
@example(rows=5, operations=[("batch", 3, True), ("repeat", 3)], accumulation=1, step_size=1)
@example(rows=3, operations=[("batch", 2, False), ("repeat", 3)], accumulation=3, step_size=4)
@example(rows=1, operations=[("batch", 4, False), ("repeat", 3)], accumulation=2, step_size=2)
@example(rows=4, operations=[("shuffle", 3), ("repeat", 2)], accumulation=2, step_size=1)
def test_it_warns_just_when_the_first_step_cannot_come_and_its_advice_works(
    caplog, rows, operations, accumulation, step_size
):
    def train(step_size):
        """Return the advised step_size, whether a wait timed out, and the steps that were taken."""
        waiter = Waiter(step_size)
        data = numbers(rows).map(same, callbacks=waiter)
        for name, *arguments in operations:
            # Otherwise batches of batches would differ in shape.
            data = getattr(data, name)(*arguments).map(lambda x: x.sum())
        if not len(data):
            return None, False, None
        trainer = trainer_of(
            data, [waiter], gradient_accumulation_steps=accumulation, num_train_epochs=3
        )
        caplog.clear()
        timed_out = False
        try:
            trainer.train()
        except RuntimeError as error:
            if not (timed_out := "timed out" in str(error)):
                raise
        advice = re.search(r"Use step_size=(\d+)", caplog.text)
        return advice and int(advice[1]), timed_out, trainer.state.global_step

    advice, timed_out, steps = train(step_size)
    assert (advice is not None) == (timed_out and steps == 0)
    if advice:
        assert train(advice)[:2] == (None, False)
