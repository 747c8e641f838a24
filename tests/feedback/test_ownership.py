"""Which pipeline gets the profiler or autotune, and what the others are told."""

import gc
import logging
import threading

import pytest

import orchestra.dataset as ds
from orchestra import hapi
from tests.feedback.helpers import (
    PATIENCE,
    Recorder,
    Waiter,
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

REFUSED = "Cannot enable AutoTune for the current data pipeline as "
PROFILED_HERE = REFUSED + "Dataset Profiling is already enabled for the current data pipeline."
PROFILED_ELSEWHERE = REFUSED + "Dataset Profiling is enabled for another data pipeline."
TUNED_ELSEWHERE = REFUSED + "it is already enabled for another data pipeline."
PROFILER_TAKEN = "Dataset Profiling is already enabled for a different data pipeline."
STOP_AUTOTUNE = "Unexpected error. Stop MD Autotune before initializing the MD Profiler."


@pytest.fixture
def profiler():
    yield ds.profiling_manager()
    ds.profiling_manager().stop()


@pytest.fixture
def said(capfd):
    """A function that returns the lines which have reached stderr since it was last called."""
    return lambda: [
        line.removeprefix("orchestra: ") for line in capfd.readouterr().err.splitlines()
    ]


@pytest.fixture(params=["autotune", "profiler"])
def refusal(request, profiler):
    """Turns a feature on, and is the warning for a pipeline that finds it taken."""
    if request.param == "profiler":
        profiler.init()
        profiler.start()
        return PROFILER_TAKEN
    ds.config.set_enable_autotune(True)
    return TUNED_ELSEWHERE


def pipeline():
    return numbers(4).map(same).batch(2).create_tuple_iterator(num_epochs=2)


def assert_runs(*iterators):
    for iterator in iterators:
        assert [read(iterator), read(iterator)] == [[[0, 1], [2, 3]]] * 2


def test_there_is_one_manager():
    assert ds.profiling_manager() is ds.profiling_manager()


def test_the_manager_goes_from_init_to_start_to_stop_and_again(profiler):
    profiler.stop()
    for _ in range(2):
        with pytest.raises(RuntimeError, match="not initialized"):
            profiler.start()
        profiler.init()
        with pytest.raises(RuntimeError, match="already initialized"):
            profiler.init()
        profiler.start()
        for again in (profiler.init, profiler.start):
            with pytest.raises(RuntimeError, match="already"):
                again()
        profiler.stop()
        profiler.stop()


def test_init_after_stop_forgets_the_recording(profiler):
    profiler.init()
    profiler.start()
    assert_runs(pipeline())
    profiler.stop()
    assert "Nothing was recorded" not in profiler.summary()
    profiler.init()
    assert "Nothing was recorded" in profiler.summary()


@pytest.mark.parametrize("is_started", [False, True])
@pytest.mark.parametrize(
    ("autotune", "to_first", "to_second"),
    [(False, [], [PROFILER_TAKEN]), (True, [PROFILED_HERE], [PROFILER_TAKEN, PROFILED_ELSEWHERE])],
)
def test_an_active_profiler_goes_to_the_first_pipeline(
    profiler, said, is_started, autotune, to_first, to_second
):
    ds.config.set_enable_autotune(autotune)
    profiler.init()
    if is_started:
        profiler.start()
    first = pipeline()
    assert said() == to_first
    second = pipeline()
    assert said() == to_second
    assert_runs(second, first)
    assert said() == []


def test_a_pipeline_that_was_refused_autotune_does_not_own_it(profiler, said):
    ds.config.set_enable_autotune(True)
    profiler.init()
    refused = [pipeline(), pipeline()]
    profiler.stop()
    said()
    assert_runs(pipeline(), *refused)
    assert said() == []


@pytest.mark.parametrize("interval", [0, 1])
def test_the_owner_of_autotune_is_silent_and_keeps_rows_and_hooks(said, interval):
    def outcome():
        ds.config.set_seed(3)
        recorder = Recorder()
        data = numbers(40).map(same, num_parallel_workers=2, python_multiprocessing=False)
        data = data.prefetch(2).shuffle(5).map(same, callbacks=recorder)
        rows = run(data.map(same, num_parallel_workers="auto").batch(4).prefetch(2), 3)
        assert recorder.log == whole_log(40, 3)
        return rows

    untuned = outcome()
    ds.config.set_enable_autotune(True)
    ds.config.set_autotune_interval(interval)
    assert outcome() == untuned
    assert said() == []


def test_two_iterators_over_one_dataset_are_two_pipelines(refusal, said):
    data = numbers(4).batch(2)
    first = data.create_tuple_iterator()
    assert said() == []
    second = data.create_tuple_iterator()
    assert said() == [refusal]
    assert_runs(first, second)
    assert said() == []
    first.stop()


def test_autotune_stays_with_its_owner_when_it_is_disabled(said):
    ds.config.set_enable_autotune(True)
    with pipeline():
        ds.config.set_enable_autotune(False)
        assert_runs(pipeline())
        assert said() == []
        ds.config.set_enable_autotune(True)
        assert_runs(pipeline())
        assert said() == [TUNED_ELSEWHERE]


@pytest.mark.parametrize("feature", ["autotune", "profiler"])
def test_an_earlier_pipeline_is_left_alone_and_blocks_nothing(profiler, said, feature):
    earlier = pipeline()
    ds.config.set_enable_autotune(True) if feature == "autotune" else profiler.init()
    next(earlier)
    assert_runs(pipeline())
    assert said() == []


def test_the_settings_count_as_of_the_iterator_and_not_the_dataset(said):
    data = numbers(2)
    ds.config.set_enable_autotune(True)
    sender = data.to_device()
    with data.create_dict_iterator():
        assert said() == []
        data.create_dict_iterator()
        assert said() == [TUNED_ELSEWHERE]
    sender.stop_send()


def test_init_is_refused_while_autotune_has_an_owner_and_changes_nothing(profiler, said):
    ds.config.set_enable_autotune(True)
    with pipeline():
        ds.config.set_enable_autotune(False)
        with pytest.raises(RuntimeError, match=STOP_AUTOTUNE):
            profiler.init()
        with pytest.raises(RuntimeError, match="not initialized"):
            profiler.start()
        ds.config.set_enable_autotune(True)
        pipeline()
        assert said() == [TUNED_ELSEWHERE]
    profiler.init()


def test_the_setting_alone_does_not_block_init(profiler):
    ds.config.set_enable_autotune(True)
    profiler.init()


@pytest.mark.parametrize("finish", [assert_runs, lambda iterator: iterator.stop()])
def test_ownership_ends_with_the_last_epoch_or_a_stop(refusal, said, finish):
    owner = pipeline()
    finish(owner)
    with pipeline():
        assert said() == []
        owner.stop()
        pipeline()
        assert said() == [refusal]


def test_ownership_outlasts_an_earlier_epoch_and_the_end_of_another_pipeline(refusal, said):
    with pipeline() as owner:
        read(owner)
        assert_runs(pipeline())
        pipeline().stop()
        pipeline()
        assert said() == [refusal] * 3


@pytest.mark.parametrize("rows", [0, 1])
def test_ownership_ends_as_soon_as_the_owner_is_dropped(refusal, said, rows):
    data = numbers(9).map(same, num_parallel_workers=2, python_multiprocessing=False).prefetch(2)
    gc.disable()
    try:
        owner = data.map(same, callbacks=Recorder()).shuffle(2).create_tuple_iterator()
        for _ in range(rows):
            next(owner)
        del owner
        assert_runs(pipeline())
    finally:
        gc.enable()
    assert said() == []


def test_ownership_ends_though_ds_end_fails(refusal, said):
    owner = iter(numbers(2).map(same, callbacks=on("ds_end", raising(OSError()))))
    with pytest.raises(RuntimeError, match="OSError"):
        read(owner)
    assert_runs(pipeline())
    assert said() == []


def test_the_profiler_s_stop_ends_its_ownership(profiler, said):
    profiler.init()
    earlier = pipeline()
    profiler.stop()
    profiler.init()
    with pipeline():
        assert said() == []
        assert_runs(earlier)
        pipeline()
        assert said() == [PROFILER_TAKEN]


def test_neither_a_count_nor_a_refused_iterator_is_a_pipeline(refusal, said):
    with pytest.raises(AttributeError) as kept:
        numbers(2).map(same, callbacks=ds.DSCallback()).create_tuple_iterator()
    with pipeline():
        assert stream(3).get_dataset_size() == 3
    assert kept.traceback
    assert said() == []


def test_a_send_is_a_pipeline_until_it_is_stopped(refusal, said):
    sender = numbers(4).map(same, callbacks=Waiter()).to_device()
    sender.send()
    pipeline()
    assert said() == [refusal]
    sender.stop_send()
    with pipeline():
        assert said() == []
        sender.send()
        assert said() == [refusal]
        sender.stop_send()


def test_a_send_gives_up_ownership_after_its_last_epoch(refusal, said):
    recorder, threads = Recorder(), []
    note = on("ds_begin", lambda _: threads.append(threading.current_thread()))
    sender = numbers(2).map(same, callbacks=[recorder, note]).to_device()
    sender.send(2)
    assert recorder.ended.wait(PATIENCE)
    threads[0].join(PATIENCE)
    assert_runs(pipeline())
    assert said() == []


@pytest.mark.parametrize(
    "train",
    [
        model_train,
        lambda data, callbacks: model_train(data, callbacks, sink=True),
        lambda data, callbacks: trainer_of(data, callbacks).train(),
    ],
    ids=["model", "sink", "trainer"],
)
def test_training_is_one_pipeline_while_it_lasts(refusal, said, train):
    class Compete(hapi.RunCallback):
        def epoch_end(self, run_context):
            pipeline()

    def refusals():
        return [line for line in said() if "data pipeline" in line]

    train(numbers(2), [Compete()])
    assert refusals() == [refusal] * 2
    with pipeline():
        assert refusals() == []
        train(numbers(2), [])
        assert refusals() == [refusal]


def test_of_pipelines_created_together_exactly_one_is_the_owner(refusal, warnings_logged):
    together, iterators = threading.Barrier(4, timeout=PATIENCE), []

    def create():
        together.wait()
        iterators.append(pipeline())

    threads = [threading.Thread(target=create) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert warnings_logged() == [refusal] * 3
    assert_runs(*iterators)


def test_a_warning_reaches_the_logger_and_stderr_beside_a_root_handler(
    refusal, said, warnings_logged, monkeypatch
):
    monkeypatch.setattr(logging.root, "handlers", [*logging.root.handlers, logging.NullHandler()])
    with pipeline():
        pipeline()
    assert said() == warnings_logged() == [refusal]
