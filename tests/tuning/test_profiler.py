"""The profiler's figures and advice, and the data-wait share. Only the clock is the test's."""

import json
from pathlib import Path

import numpy as np
import pytest

import orchestra.dataset as ds
from orchestra import Run
from orchestra.dataset import vision
from orchestra.events import PipelineProfiled, TimeSpent
from tests.support.dataset_internals import OWNERSHIP, Pool, findings_of, profile
from tests.support.toys import Crash, CrashAt, make_trainer, on


@pytest.fixture
def profiler():
    manager = ds.profiling_manager()
    manager.init()
    manager.start()
    return manager


@pytest.fixture
def wait_for_workers(clock, monkeypatch):
    """A worker process spends its own clock. This makes its consumer wait for a share of that."""
    wait = Pool.wait

    def set_share(share):
        def waiting(pool, *arguments):
            outcome = wait(pool, *arguments)
            return clock.spend(share * outcome.timing.seconds, outcome)

        monkeypatch.setattr(Pool, "wait", waiting)

    return set_share


def numbers(count=20):
    return ds.NumpySlicesDataset(np.arange(count), "a")


def costing(clock, seconds, name):
    def work(x, **knobs):
        return clock.spend(seconds, x)

    work.__name__ = name
    return work


def saved(profiler):
    profiler.save("traces/trace.json")
    return json.loads(Path("traces/trace.json").read_text())


def test_each_stage_has_its_own_rows_and_times(clock, profiler):
    data = numbers().map(costing(clock, 0.01, "slow")).map(costing(clock, 0.002, "quick")).batch(5)
    for _ in data:
        clock.spend(0.02)
    profiler.stop()

    [found] = saved(profiler)["otherData"]["pipelines"]
    figures = [[s[k] for k in ("rows", "busy_seconds", "waiting_seconds")] for s in found["stages"]]
    expected = [[20, 0, 0], [20, 0.2, 0], [20, 0.04, 0.2], [4, 0, 0.24]]
    np.testing.assert_allclose(figures, expected, atol=1e-3)
    assert found["data_wait_share"] == pytest.approx(0.75, abs=0.01)
    lines = profiler.summary().splitlines()
    assert lines[2].split() == ["map", "1", "(slow)", "20", "0", "0.200", "0.000", "0.200", "-"]
    assert lines[-1].startswith("The bottleneck is map 1 (slow).")


@pytest.mark.parametrize(
    ("kind", "stage", "advice"),
    [
        ("inline", "map 1 (slow)", 'num_parallel_workers="auto"'),
        ("cheap", "map 1 (slow)", "map_batches"),
        ("stream", "source 1", "A stream cannot be shared out"),
        ("callbacks", "map 1 (slow)", "ds.Knob"),
        ("fused", "map 2 (slow)", "Give it more"),
        ("knob", "map 1 (slow)", "a lag"),
        ("shuffled knob", "map 1 (slow)", "Shuffle, filter and mix first"),
        ("behind callbacks", "map 2 (slow)", "A dataset callback comes before it"),
    ],
)
def test_the_advice_fits_the_bottleneck(clock, profiler, wait_for_workers, kind, stage, advice):
    wait_for_workers(0.5)
    slow = costing(clock, 2e-5 if kind == "cheap" else 1.0, "slow")
    hooks = type("Hooks", (ds.DSCallback,), {"ds_begin": lambda self, context: None})
    data = {
        "inline": lambda: numbers().map(slow),
        "cheap": lambda: numbers().map(slow),
        "stream": lambda: ds.GeneratorDataset(lambda: map(slow, range(20))).map(abs),
        "callbacks": lambda: numbers().map(slow, callbacks=hooks()),
        "fused": lambda: numbers().map(abs, None, None, 2).map(slow, None, None, 2),
        "knob": lambda: numbers().map(slow, None, None, 2, knobs=ds.Knob("level", 0)),
        "shuffled knob": lambda: (
            numbers().map(slow, None, None, 2, knobs=ds.Knob("a", 0, 4)).shuffle(2)
        ),
        "behind callbacks": lambda: numbers().map(abs, callbacks=hooks()).map(slow, None, None, 2),
    }[kind]()
    assert len(list(data.batch(10))) == 2
    verdict = profiler.summary().splitlines()[-1]
    assert verdict.startswith(f"The bottleneck is {stage}.")
    assert advice in verdict


@pytest.mark.parametrize(
    ("waited_share", "bottleneck", "held", "mentions_workers"),
    [(0, "map 2", 0, False), (0.15, "map 2", 9, True), (0.5, "map 1", 30, False)],
)
def test_workers_are_blamed_for_the_wait_for_them_however_busy_they_seem(
    clock, profiler, wait_for_workers, waited_share, bottleneck, held, mentions_workers
):
    wait_for_workers(waited_share)
    data = numbers().map(costing(clock, 3, "crowded"), None, None, 2)
    list(data.map(costing(clock, 1, "inline")).batch(5))

    [found] = saved(profiler)["otherData"]["pipelines"]
    figures = [[s[k] for k in ("elapsed_seconds", "held_seconds")] for s in found["stages"][1:3]]
    np.testing.assert_allclose(figures, [[30, held], [20, 20]], atol=0.01)
    assert found["verdict"].startswith(f"The bottleneck is {bottleneck} ")
    assert ("workers of map 1 (crowded) do not" in found["verdict"]) == mentions_workers


@pytest.mark.parametrize(("waited", "bottleneck"), [(1, "batch 1"), (5, "source 1")])
def test_the_wait_for_a_prefetch_is_shared_among_the_stages_on_its_thread(
    profiler, waited, bottleneck
):
    list(numbers().skip(1).prefetch(4).batch(5))
    [recorded] = OWNERSHIP.profiles
    source, skip, prefetch, batch = recorded.meters
    source.own_seconds, skip.own_seconds, skip.input_seconds = 8, 2, 8
    prefetch.own_seconds = prefetch.queue_seconds = batch.input_seconds = waited
    batch.own_seconds = 3

    found = findings_of(recorded)

    held = [each.held_seconds for each in found.stages]
    assert held == pytest.approx([0.8 * waited, 0.2 * waited, 0, 3])
    assert found.verdict.startswith(f"The bottleneck is {bottleneck}.")


def test_long_names_are_shortened_in_the_summary_and_whole_in_the_trace(clock, profiler):
    images = ds.NumpySlicesDataset(np.zeros((4, 8, 8, 3), np.uint8))
    cropped = images.map([vision.RandomResizedCrop(4), vision.HWC2CHW()])
    list(cropped.map(costing(clock, 1, "long" * 30)))

    *table, _, verdict = profiler.summary().splitlines()
    assert max(map(len, table)) <= 100
    assert table[2].startswith("map 1 (RandomResizedCrop, HWC2CHW) ")
    assert verdict.startswith(f"The bottleneck is map 2 ({'long' * 7}l...).")
    [found] = saved(profiler)["otherData"]["pipelines"]
    assert found["stages"][2]["stage"] == f"map 2 ({'long' * 30})"


def test_a_dozing_tuner_hides_no_row_from_the_profiler(clock, profiler):
    for _ in numbers().map(abs, num_parallel_workers="auto"):
        clock.spend(0.1)
    [recorded] = OWNERSHIP.profiles
    assert recorded.meters[-1].task_rows == 20


def test_a_pipeline_that_keeps_up_is_not_blamed(clock, profiler):
    for _ in numbers().map(costing(clock, 0.001, "quick")):
        clock.spend(1)
    assert "The bottleneck is the consumer" in profiler.summary()


def test_only_what_lies_between_start_and_stop_is_recorded():
    manager = ds.profiling_manager()
    manager.init()
    iterator = iter(numbers())
    next(iterator)
    assert manager.summary().startswith("Nothing was recorded")
    manager.start()
    next(iterator), next(iterator)
    manager.stop()
    next(iterator)
    assert manager.summary().splitlines()[1].split()[:3] == ["source", "1", "2"]


def test_the_trace_has_nested_spans_and_a_track_for_each_worker(profiler):
    rows = list(numbers(200).map(abs, None, None, 2).prefetch(8).batch(10))
    trace = saved(profiler)
    spans = [each for each in trace["traceEvents"] if each["ph"] == "X"]
    tracks = {e["tid"]: e["args"]["name"] for e in trace["traceEvents"] if e["ph"] == "M"}

    assert sum(span["args"]["rows"] for span in spans if span["name"] == "batch 1") == len(rows)
    assert list(tracks.values()).count("consumer") == 1
    assert len(tracks) >= 3
    for track in tracks:
        open_ends = []
        for span in (each for each in spans if each["tid"] == track):
            open_ends = [end for end in open_ends if end > span["ts"]]
            assert all(span["ts"] + span["dur"] <= end for end in open_ends)
            open_ends.append(span["ts"] + span["dur"])
    fills = {s["stage"]: s["queue_fill"] for s in trace["otherData"]["pipelines"][0]["stages"]}
    assert fills["batch 1"] is None
    assert 0 <= fills["map 1 (abs)"] <= 1
    assert 0 <= fills["prefetch 1"] <= 1


def test_a_long_recording_stops_growing_and_says_so(profiler, monkeypatch):
    monkeypatch.setattr(profile, "MOST_SPANS", 10)
    list(numbers(100))
    trace = saved(profiler)
    assert len(trace["traceEvents"]) == 11
    assert trace["otherData"]["spans_dropped"] > 100
    assert trace["otherData"]["pipelines"][0]["stages"][0]["rows"] == 100


def test_a_name_cannot_steer_the_terminal(clock, profiler):
    list(numbers().map(costing(clock, 1, "\x1b[2J")))
    assert "\x1b" not in profiler.summary()


def slow_trainer(clock, data_seconds, *callbacks, **arguments):
    rows = ds.NumpySlicesDataset({"x": np.ones((10, 2)), "labels": np.ones(10)})
    step = on("on_step_end", lambda *_, **__: clock.spend(1))
    parts = {"train_dataset": rows.map(costing(clock, data_seconds / 2, "load"))}
    return make_trainer(callbacks=[step, *callbacks], trainer=parts, **arguments)


def test_under_a_trainer_the_profile_is_of_the_training_data_and_is_journaled(
    clock, profiler, warnings_logged
):
    slow_trainer(clock, 0.25, eval_strategy="epoch").train()
    [profiled] = Run("run").events(PipelineProfiled)
    assert profiled.verdict.startswith("The bottleneck is map 1 (load).")
    assert profiled.stages[-1]["rows"] == 15
    assert warnings_logged() == []


@pytest.mark.parametrize(("data_seconds", "warnings"), [(0.1, 0), (3, 1)])
def test_the_journal_has_the_data_wait_share_and_a_large_one_is_warned_of_once(
    clock, warnings_logged, data_seconds, warnings
):
    slow_trainer(clock, data_seconds, save_steps=4).train()
    *_, last = Run("run").events(TimeSpent)
    assert last.steps == 15
    assert last.data_wait_share == pytest.approx(data_seconds / (data_seconds + 1), abs=0.01)
    assert len(warnings_logged()) == warnings
    assert all("% of its time waiting for data" in text for text in warnings_logged())


def test_a_run_that_dies_without_a_checkpoint_has_the_share_too(clock):
    with pytest.raises(Crash):
        slow_trainer(clock, 1, CrashAt(9)).train()
    assert next(Run("run").events(TimeSpent)).data_wait_share == pytest.approx(0.5, abs=0.01)
