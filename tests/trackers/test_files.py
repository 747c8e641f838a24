"""What is special to the trackers that own their files: CSV and TensorBoard."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cli.commands import cli
from tests.support.internals import TrackedRun
from tests.support.toys import on
from tests.trackers.jobs import crash, job
from tests.trackers.readers import FILES, accumulator, csv_table, journaled, read, steps


@pytest.mark.parametrize(
    ("text", "cell"),
    [
        *((f"{sign}1+1", f"'{sign}1+1") for sign in "=+-@"),
        (" =1+1", "' =1+1"),
        ("\t=1+1", "'\t'=1+1"),
        ("a;=1+1", "a;'=1+1"),
        ('a,"=1"', 'a,"=1"'),
        (-1.5, "-1.5"),
    ],
)
def test_text_stays_text_in_a_spreadsheet(text, cell):
    job("csv").log({"=A1;=A2": text})
    header, row = csv_table()
    assert (header[1], row[1]) == ("train/=A1;'=A2", cell)


def test_both_files_can_be_written_from_a_finished_run_without_a_trainer():
    job(FILES).train()

    cli("export", "run", "--to", "tensorboard", "-o", "copy/runs")
    cli("export", "run", "--to", "csv", "-o", "copy/metrics.csv")

    assert all(read(tracker, "copy") == read(tracker) for tracker in FILES)


def test_a_log_does_not_read_the_whole_history(monkeypatch):
    reads, rows = [], TrackedRun.rows
    monkeypatch.setattr(
        TrackedRun, "rows", lambda run: reads.append(run.state.global_step) or rows(run)
    )
    job(FILES, max_steps=40).train()
    # Each opens, and the CSV's header grows with the first log, evaluation and summary.
    assert reads == [0, 0, 2, 4, 40]


def test_a_running_tensorboard_follows_a_resume_and_keeps_the_times():
    crash("tensorboard", 6)
    live = accumulator().Reload()
    before = live.Scalars("train/loss")

    job("tensorboard", learning_rate=0.01).train("auto")

    after = live.Reload().Scalars("train/loss")
    assert [(each.step, each.value) for each in after] == journaled("loss")
    assert after[:2] == before[:2]


def test_a_new_run_that_fails_before_a_step_leaves_the_old_files():
    job(FILES).train()
    before = [read(tracker) for tracker in FILES]
    failing = on("on_step_begin", lambda *_, **__: 1 / 0)

    with pytest.raises(ZeroDivisionError):
        job(FILES, eval_on_start=True, callbacks=[failing]).train()

    assert [read(tracker) for tracker in FILES] == before


def test_files_of_others_are_kept():
    Path("run/runs").mkdir(parents=True)
    Path("run/metrics.csv").write_text("mine")
    Path("run/runs/events.out.tfevents.1.host").touch()

    job(FILES).train()

    assert Path("run/previous/001/metrics.csv").read_text() == "mine"
    assert Path("run/runs/events.out.tfevents.1.host").exists()


def test_an_earlier_trainer_does_not_write_into_a_later_run():
    earlier = job(FILES)
    earlier.train()
    job(FILES, max_steps=4).train()

    earlier.evaluate()

    assert all(steps(read(tracker)["eval/loss"]) == [4] for tracker in FILES)


def test_files_that_are_deleted_during_training_come_back():
    def delete(state, control, **_):
        if state.global_step == 7:
            for path in [Path("run/metrics.csv"), *Path("run/runs").iterdir()]:
                path.unlink()

    job(FILES, callbacks=[on("on_step_end", delete)]).train()
    assert all(read(tracker)["train/loss"] == journaled("loss") for tracker in FILES)


def test_what_callbacks_add_to_the_history_is_shown():
    def annotate(state, control, logs, **_):
        state.log_history[-1]["note"] = state.global_step
        if state.global_step == 6:
            state.log_history.extend([{"no step": 1}, {"step": 1, "early": 1}])

    job(FILES, eval_strategy="no", callbacks=[on("on_log", annotate)]).train()

    for tracker in FILES:
        assert read(tracker)["train/note"] == [(step, step) for step in range(2, 13, 2)]
        assert read(tracker)["train/early"] == [(1, 1)]


def test_neither_needs_torch_or_tensorflow():
    script = (
        "import sys; sys.modules.update(tensorflow=None); from tests.trackers.jobs import job; "
        f"job({FILES}).train(); assert 'torch' not in sys.modules"
    )
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2])}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)
    assert all(read(tracker)["train/loss"] == journaled("loss") for tracker in FILES)
