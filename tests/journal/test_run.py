"""The questions that `orchestra.Run` answers."""

import copy
import shutil
from pathlib import Path

import pytest

import orchestra
import orchestra.dataset as ds
from orchestra import events
from orchestra.errors import JournalError
from tests.journal.helpers import SEGMENT, printed_by, trained
from tests.support.toys import Crash, CrashAt, make_trainer, on, rows

BUSY = {"max_steps": 7, "logging_steps": 2, "eval_strategy": "steps", "save_steps": 3}


def steps(found):
    return [event.step for event in found]


@pytest.mark.parametrize("accumulation", [1, 2])
@pytest.mark.parametrize("buffered", [False, True])
def test_the_history_is_what_the_bus_delivered(accumulation, buffered):
    data = ds.GeneratorDataset(rows(10)).shuffle(4) if buffered else rows(10)
    trainer = make_trainer(
        gradient_accumulation_steps=accumulation, trainer={"train_dataset": data}, **BUSY
    )
    live = []
    trainer.bus.subscribe(orchestra.Event, live.append)
    trainer.train()
    assert list(orchestra.Run("run").events()) == [e for e in live if not e.operational]


def test_events_are_chosen_by_stored_name_class_or_base_class():
    run = trained()
    assert steps(run.events("train.step_ended")) == steps(run.events(events.StepEnded)) == [1, 2, 3]
    assert {event.kind.partition(".")[0] for event in run.events(events.DataEvent)} == {"data"}
    with pytest.raises(TypeError, match="kind"):
        run.events(3)


def test_operational_events_come_only_when_asked_for():
    run = trained()
    everything = list(run.events(operational=True))
    assert [event for event in everything if not event.operational] == list(run.events())
    assert isinstance(everything[0], events.AttemptStarted)
    assert list(run.events("run.attempt_started")) == everything[:1]


def test_the_state_at_a_step_is_the_live_one_just_before_the_next_began():
    live = []
    keep = on("on_step_begin", lambda state, control, **_: live.append(copy.deepcopy(state)))
    trainer = make_trainer(callbacks=[keep], **BUSY)
    trainer.train()
    run = orchestra.Run(Path("run"))

    assert [run.state(step) for step in range(7)] == live
    assert run.state() == run.state(7) == trainer.state
    assert run.metrics() == trainer.state.log_history
    assert [log["step"] for log in run.metrics() if "loss" in log] == [2, 4, 6]


@pytest.mark.parametrize(
    ("step", "error", "text"),
    [(4, ValueError, "only reached step 3"), (-1, ValueError, "step"), ("1", TypeError, "step")],
)
def test_there_is_no_state_at_a_step_that_was_not_taken(step, error, text):
    with pytest.raises(error, match=text):
        trained().state(step)


def test_one_run_object_follows_a_live_run():
    runs, agreed = [], []

    def compare(state, control, **_):
        runs[:] = runs or [orchestra.Run("run")]
        agreed.append(runs[0].state() == state)

    trained(callbacks=[on("on_step_end", compare), on("on_evaluate", compare)], **BUSY)
    assert agreed == [True] * (7 + 3)


def test_resumes_give_one_history_and_keep_the_abandoned_tails():
    make_trainer("unbroken", **BUSY).train()
    for crash_step in 5, 4:
        with pytest.raises(Crash):
            make_trainer(callbacks=[CrashAt(crash_step)], **BUSY).train("auto")
    first_segment = SEGMENT.read_bytes()
    make_trainer(**BUSY).train("auto")
    run, unbroken = orchestra.Run("run"), orchestra.Run("unbroken")

    assert list(run.events()) == list(unbroken.events())
    assert steps(run.abandoned_events(events.StepEnded)) == [4, 5, 4]
    assert list(unbroken.abandoned_events()) == []
    assert steps(run.events(events.AttemptStarted)) == [0, 3, 3]
    assert [log["step"] for log in run.metrics() if "loss" in log] == [2, 4, 6]
    assert SEGMENT.read_bytes() == first_segment
    assert sorted(path.name for path in SEGMENT.parent.glob("*.jsonl")) == [
        f"00000{attempt}.jsonl" for attempt in (1, 2, 3)
    ]


def test_a_standalone_evaluation_stays_out_of_the_journal():
    trainer = make_trainer(max_steps=2)
    trainer.train()
    before = SEGMENT.read_bytes()
    trainer.evaluate()
    trainer.predict(rows(3))
    assert [path.read_bytes() for path in SEGMENT.parent.glob("*.jsonl")] == [before]


def test_the_journal_alone_is_enough_wherever_it_is():
    run = trained(**BUSY)
    shutil.copytree("run/journal", "elsewhere/journal")
    assert orchestra.Run("elsewhere").metrics() == run.metrics() != []


@pytest.mark.parametrize("folder", [".", "missing"])
def test_a_folder_without_a_journal_is_not_a_run(folder):
    with pytest.raises(JournalError, match="not a run folder"):
        orchestra.Run(folder)


def test_importing_orchestra_and_reading_a_run_load_no_heavy_library():
    trained(**BUSY)
    code = """
import sys
import orchestra

def heavy():
    return [name for name in ("torch", "jax", "PIL", "pyarrow", "sklearn") if name in sys.modules]

print(heavy(), end=" ")
run = orchestra.Run("run")
list(run.events(operational=True)), list(run.abandoned_events()), run.metrics()
print(run.state().global_step, heavy())
"""
    assert printed_by(code) == "[] 7 []"
