"""Reading only some lines gives what reading all of them does."""

import tempfile
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestra import Run, events
from orchestra.core import Fold
from orchestra.errors import JournalError
from orchestra.events.internal import comparable
from orchestra.journal import History, JournalReader
from tests.cli.commands import as_json
from tests.resume.jobs import at_event, build, jobs
from tests.resume.test_property import crash
from tests.support.internals import as_a_long_journal, reading_blocks_of
from tests.support.toys import Crash, CrashAt, as_if_killed, make_trainer, on


@settings(max_examples=settings.default.max_examples // 2)
@given(
    jobs("numpy"),
    st.lists(st.integers(5, 120), max_size=3),
    st.sampled_from([50, 700]),
    st.booleans(),
)
def test_states_and_steps_equal_the_fold_of_every_event(job, crashes, block, is_torn):
    with tempfile.TemporaryDirectory() as folder:
        for number in crashes or [10**6]:
            trainer = build(job, folder)
            at_event(trainer, number, crash)
            with suppress(Crash):
                trainer.train("auto")
        as_if_killed(folder)
        with max(Path(folder, "journal").glob("*.jsonl")).open("ab") as newest:
            newest.write(b'{"seq":1,"kind":"torn","version"' * is_torn)

        fold, expected = Fold(folder), {}
        for event in Run(folder).events():
            if isinstance(event, events.StepBegan):
                expected.setdefault(event.step - 1, fold.snapshot()["state"])
            fold.apply(event)
        with reading_blocks_of(block):
            assert Run(folder).state() == fold.state
            for step, state in expected.items():
                fold.state = Run(folder).state(step)
                assert comparable(fold.snapshot()["state"]) == comparable(state)
            steps = JournalReader(Path(folder)).history().steps()
            found = [(each.number, comparable(each.loss)) for each in steps]
        assert found == [(e.step, comparable(e.loss)) for e in Run(folder).events(events.StepEnded)]


def test_the_steps_of_an_abandoned_tail_are_read_like_those_of_the_history():
    with pytest.raises(Crash):
        make_trainer(callbacks=[CrashAt(7)], save_steps=4).train()
    make_trainer(save_steps=4).train("auto")
    first = next(JournalReader(Path("run")).segments())

    _, tail = first.split(first.end)

    found = [(each.number, each.loss) for each in History(Path("run"), [tail]).steps()]
    assert found == [(e.step, e.loss) for e in Run("run").abandoned_events(events.StepEnded)]
    assert len(found) == 3


@as_a_long_journal()
def test_in_a_long_journal_a_damaged_line_is_named_when_it_is_used():
    make_trainer().train()
    path = Path("run/journal/000001.jsonl")
    lines = path.read_bytes().splitlines(keepends=True)
    [index] = [i for i, line in enumerate(lines) if b'"step":2,' in line]
    path.write_bytes(
        b"".join([*lines[:index], lines[index].replace(b"loss", b"lots"), *lines[index + 1 :]])
    )

    assert Run("run").state().global_step == 15
    for read in (lambda: Run("run").rows(2), lambda: Run("run").steps_with(0)):
        with pytest.raises(JournalError, match=f"line {index + 1}: its checksum"):
            read()


def test_a_summary_counts_each_attempts_lost_steps_and_knows_a_live_run():
    for step in (7, 9):
        with pytest.raises(Crash):
            make_trainer(callbacks=[CrashAt(step)], save_steps=4).train("auto")
    assert as_json("show", "run")["status"] == "failed"
    seen = []
    look = on("on_log", lambda *_, **__: seen.append(as_json("show", "run")))
    make_trainer(callbacks=[look], save_steps=4).train("auto")

    summary = as_json("show", "run")
    attempts = [(a["first_step"], a["last_step"], a["lost_steps"]) for a in summary["attempts"]]
    assert attempts == [(0, 7, 3), (4, 9, 1), (8, 15, 0)]
    assert (seen[0]["status"], summary["status"]) == ("running", "finished")
    assert (summary["step"], summary["max_steps"]) == (15, 15)
    assert summary["latest"]["train_loss"] == Run("run").metrics()[-1]["train_loss"]
