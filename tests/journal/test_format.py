"""What the journal's files hold, and what a reader makes of broken ones."""

import copy
import math
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import orchestra
from orchestra import events
from orchestra.core import Fold
from orchestra.errors import JournalError, NewerFormatError
from orchestra.journal import JournalWriter, Opening
from orchestra.testing.strategies import event_histories
from tests.journal.helpers import SEGMENT, lines, records, sealed, trained
from tests.support.toys import as_if_killed, make_trainer, on


def test_a_segment_starts_with_its_format_and_each_line_is_numbered_and_checksummed():
    trained()
    found = records()
    assert found[0]["format"] == 1
    assert all(record.keys() >= {"seq", "kind", "checksum"} for record in found)
    numbers = [record["seq"] for record in found]
    assert numbers == sorted(set(numbers))


@pytest.mark.parametrize("accumulation", [1, 3])
def test_a_routine_step_takes_one_line(accumulation):
    def line_count(steps):
        trained(
            max_steps=steps,
            gradient_accumulation_steps=accumulation,
            save_strategy="no",
            trainer={"train_dataset": [{"x": np.ones(2), "labels": 1.0}] * 100},
        )
        return len(lines())

    assert line_count(12) - line_count(2) == 10


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_a_loss_that_is_not_finite_survives_in_strict_json(value):
    model = orchestra.NumpyModel({"w": np.zeros(2)}, lambda *_: (value, {"w": np.zeros(2)}))
    run = trained(trainer={"model": model}, logging_steps=1)

    losses = [event.loss for event in run.events(events.StepEnded)]
    logged = [log["loss"] for log in run.metrics() if "loss" in log]
    np.testing.assert_equal([losses, logged], [[value] * 3] * 2)
    assert len(records()) == len(lines())


@given(history=event_histories(), lost=st.integers(0, 30))
def test_any_history_is_read_back_and_folds_to_the_live_state_at_every_step(history, lost):
    """It may end at any event, as that of a killed run does."""
    history = history[: max(1, len(history) - lost)]
    with tempfile.TemporaryDirectory() as folder:
        writer = JournalWriter(Path(folder), Opening(run="run", origin="origin"))
        live, before_step = Fold(folder), {}
        for event in history:
            if isinstance(event, events.StepBegan):
                before_step[event.step - 1] = copy.deepcopy(live.state)
            live.apply(event)
            writer.record(event)
        writer.sync()
        writer.close()

        run = orchestra.Run(folder)
        assert list(run.events()) == history
        assert run.state() == live.state
        assert {step: run.state(step) for step in before_step} == before_step


def test_a_journal_cut_anywhere_after_its_header_reads_as_the_whole_lines_before_the_cut():
    run = trained(save_strategy="no")
    whole, history = lines(), list(run.events())
    as_if_killed()

    def read(data):
        SEGMENT.write_bytes(data)
        return list(run.events())

    lengths = set()
    for count, line in enumerate(whole[1:], 1):
        head = b"".join(whole[:count])
        before = read(head)
        assert before == history[: len(before)]
        assert [read(head + line[:cut]) for cut in (1, len(line) // 2, -1)] == [before] * 3
        lengths.add(len(before))
    assert {0, len(history)} < lengths


DAMAGE = {
    "changed digit": lambda line: line.replace(b'"time":1', b'"time":2'),
    "cut short": lambda line: line[:20] + b"\n",
    "lost newline": lambda line: line[:-1],
    "blank": lambda line: b"\n",
    "zeroed": lambda line: bytes(len(line) - 1) + b"\n",
    "not text": lambda line: b"\xff\xfe" + line,
    "other JSON": lambda line: b"[1]\n",
    "missing": lambda line: b"",
}


@pytest.mark.parametrize("number", [1, 2, 7])
@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_damage_is_reported_with_file_and_line(damage, number):
    trained()
    found = lines()
    found[number - 1] = damage(found[number - 1])
    SEGMENT.write_bytes(b"".join(found))

    for ask in lambda run: list(run.events()), orchestra.Run.state:
        with pytest.raises(JournalError, match=rf"000001\.jsonl, line {number}:"):
            ask(orchestra.Run("run"))


def test_a_repeated_line_is_damage():
    run = trained()
    found = lines()
    SEGMENT.write_bytes(b"".join(found[:5] + found[4:]))
    with pytest.raises(JournalError, match=r"000001\.jsonl, line 6:"):
        list(run.events())


@pytest.mark.parametrize("lose", [Path.unlink, lambda path: path.write_bytes(lines()[0])])
def test_a_lost_part_of_an_earlier_segment_is_never_a_silent_hole(lose):
    trained(save_steps=3)
    make_trainer(max_steps=5).train(resume_from_checkpoint=True)
    lose(SEGMENT)
    with pytest.raises(JournalError, match=r"000001\.jsonl"):
        list(orchestra.Run("run").events())


def test_a_newer_format_is_refused_by_name_whatever_else_it_changed():
    trained()
    SEGMENT.write_bytes(b'{"format":7,"layout":"unheard of"}\n')
    with pytest.raises(NewerFormatError, match=r"000001\.jsonl is in journal format 7.*Upgrade"):
        orchestra.Run("run")


def rewrite(of_kind, /, **changes):
    found = [{**r, **changes} if r["kind"] == of_kind else r for r in records()]
    SEGMENT.write_bytes(b"".join(map(sealed, found)))
    as_if_killed()


def test_a_newer_version_of_a_built_in_event_is_refused_by_name():
    run = trained()
    rewrite("train.ended", version=2)
    with pytest.raises(NewerFormatError, match=r"version 2 of the event 'train\.ended'"):
        list(run.events())


def test_an_event_of_an_unknown_kind_is_read_and_leaves_the_state_alone():
    run = trained()
    state = run.state()
    rewrite("train.ended", kind="train.not_invented_yet")
    assert [event.step for event in run.events("train.not_invented_yet")] == [3]
    assert run.state() == state


def test_each_step_is_in_the_file_by_the_time_its_hook_runs():
    steps = []

    def look(state, control, **_):
        steps.append([event.step for event in orchestra.Run("run").events(events.StepEnded)])

    trained(callbacks=[on("on_step_end", look)])
    assert steps == [[1], [1, 2], [1, 2, 3]]
