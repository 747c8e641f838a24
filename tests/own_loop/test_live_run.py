"""What a loop of one's own gets from its run, besides an exact resume."""

import subprocess
import sys
from contextlib import suppress
from itertools import count, islice
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import orchestra
from orchestra import LiveRun, Run
from orchestra.errors import ResumeError
from orchestra.support import plugins
from tests.cli.commands import as_json, cli
from tests.own_loop.scripts import Inner, Outer, Script, play
from tests.ranks.launching import ROOT
from tests.support.toys import Crash, CrashAt, make_trainer, on, saves
from tests.trackers.readers import read_csv, read_tensorboard

SCORES = [5, 3, 4, 6, 7, 8]


class Rows:
    def __init__(self):
        self.fetched = []

    def __len__(self):
        return 8

    def __getitem__(self, index):
        self.fetched.append(index)
        return index


def train(folder="run", *callbacks, epochs=3, rows=None, **arguments):
    """Take 4 steps an epoch. Return each step's rows."""
    seen, loader = [], DataLoader(rows or Rows(), 2, shuffle=True)
    arguments = {"disable_tqdm": True, "logging_steps": 2, "save_steps": 2, **arguments}
    with LiveRun(folder, {"seen": seen}, callbacks=callbacks, **arguments) as run:
        for epoch in run.epochs(epochs):
            for batch in run.batches(loader):
                seen.append(batch.tolist())
                run.log(loss=torch.tensor(float(len(seen))))
            run.log_evaluation(loss=SCORES[epoch])
    return seen


def crash(step, folder="run", *callbacks, **settings):
    with pytest.raises(Crash):
        train(folder, *callbacks, CrashAt(step), **settings)


def opened(parts=None, folder="run", **arguments):
    return LiveRun(folder, {} if parts is None else parts, disable_tqdm=True, **arguments)


def test_a_resume_fetches_no_skipped_row_and_the_journal_has_the_real_ones():
    crash(7)
    seen = train(rows=(rows := Rows()))

    assert rows.fetched == [row for batch in seen[6:] for row in batch]
    assert [Run("run").rows(step) for step in range(1, 13)] == seen
    assert seen[:4] != seen[4:8]


def test_logs_are_means_since_the_last_log_also_across_a_resume():
    def script(*callbacks):
        with opened(callbacks=callbacks, logging_steps=4, save_steps=1) as run:
            run.log(size=7)
            for step in run.steps(4):
                run.log({"a/b": np.float32(step)}, loss=torch.tensor([step * 1.0]), phase=str(step))
                run.log(loss=3 * step, **{"rare": step} if step % 2 else {})

    with pytest.raises(Crash):
        script(CrashAt(3))
    script()

    before, means, summary = Run("run").metrics()
    assert before == {"size": 7, "epoch": 0, "step": 0}
    assert means == {"a/b": 2.5, "loss": 5, "rare": 2, "phase": "4", "epoch": 1, "step": 4}
    assert summary["train_loss"] == 5
    assert [each.loss for each in Run("run").events("train.step_ended")] == [2, 4, 6, 8]


def test_early_stopping_ends_the_loops_and_the_best_parts_come_back():
    for _ in range(2):
        stopping = orchestra.EarlyStoppingCallback(2)
        seen = train("run", stopping, epochs=6, save_steps=500, load_best_model_at_end=True)

        assert Run("run").state().global_step == 16
        assert len(seen) == 8


@pytest.mark.parametrize("save_async", [False, True])
def test_rotation_spares_the_best(save_async):
    train(epochs=4, save_total_limit=2, metric_for_best_model="loss", save_async=save_async)

    assert saves() == ["checkpoint-8", "checkpoint-16", "resume-16"]
    commits = Run("run").events(orchestra.events.CheckpointCommitted)
    assert any(each.stall is not None for each in commits) == save_async


def test_a_timed_save_keeps_the_latest_step():
    crash(7, save_strategy="no", save_every_seconds=1e-9)
    assert saves() == ["resume-6"]
    assert train(save_strategy="no") == train("whole")


def test_each_attempt_under_a_time_limit_gets_further():
    for step in (1, 2):
        with pytest.raises(SystemExit, match="124"):
            train(time_limit_seconds=1e-9)
        assert Run("run").state().global_step == step
    assert train() == train("whole")


@pytest.mark.parametrize("strategy", ["steps", "epoch", "best"])
@pytest.mark.parametrize("raised", ["epochs", "steps", "max_steps", "range"])
def test_a_finished_run_can_be_made_longer(raised, strategy, warnings_logged):
    def script(folder, n):
        drawn = []
        limit = {"max_steps": n} if raised == "max_steps" else {}
        with opened({"drawn": drawn}, folder, save_strategy=strategy, **limit) as run:
            outer = {"steps": [0], "range": range(n)}.get(raised) or run.epochs(9 if limit else n)
            for epoch in outer:
                for step in run.steps(n if raised == "steps" else 2):
                    drawn.append([epoch, step, np.random.random()])
                if raised != "steps":
                    drawn.append(np.random.random())
        return drawn

    short = script("run", 3)
    assert script("run", 3) == short
    longer = script("run", 5)
    if (raised, strategy) == ("max_steps", "epoch"):
        assert Run("run").state().global_step == 5
        assert "without the rest of that epoch" in warnings_logged()[0]
    else:
        assert longer == script("whole", 5) == script("run", 5) != short
        assert not warnings_logged()


def test_steps_go_on_after_max_steps_had_ended_their_epoch():
    def steps(**limit):
        with opened(save_strategy="epoch", **limit) as run:
            return list(run.steps(6))

    assert [steps(max_steps=2), steps(max_steps=4), steps(), steps()] == [
        [1, 2],
        [3, 4],
        [5, 6],
        [],
    ]


def test_a_block_without_a_loop_only_loads(warnings_logged):
    crash(7)
    before = saves()
    with opened({"seen": (seen := [])}):
        pass

    assert (len(seen), saves()) == (6, before)
    assert "unfinished at step 6" in warnings_logged()[-1]
    assert train() == train("whole")
    assert list(Run("run").events()) == list(Run("whole").events())


def test_the_seed_is_the_given_one_or_set_seeds_or_42():
    assert train("default") == train("42", seed=42) != train("7", seed=7)
    orchestra.set_seed(7)
    assert train("set") == train("7", seed=7)


def test_trackers_have_each_point_once():
    crash(8, report_to=["csv", "tensorboard"], save_steps=5)
    train(report_to=["csv", "tensorboard"], save_steps=5)

    for series in (read_csv(), read_tensorboard()):
        assert series["train/loss"] == [(step, step - 0.5) for step in range(2, 13, 2)]
        assert series["eval/loss"] == [(4, 5), (8, 3), (12, 4)]


def test_a_plugin_is_called_with_the_steps_loss_and_batch(monkeypatch):
    monkeypatch.setattr(plugins, "_registered", {})
    calls = []

    @orchestra.register_callback("own_loop_spy")
    class Spy(orchestra.TrainerCallback):
        def on_step_end(self, args, state, control, loss, batch, **keywords):
            calls.append((loss, batch.tolist()))

    seen = train("run", "own_loop_spy")
    assert calls == list(enumerate(seen, 1))


def test_the_progress_bar_goes_on_to_the_runs_length(capsys):
    crash(7)
    train(disable_tqdm=False)

    shown = capsys.readouterr().err
    assert "12/12" in shown
    assert " 1/12" not in shown


def test_every_command_reads_the_folder_and_a_fork_goes_on():
    crash(7, "run", orchestra.EarlyStoppingCallback(5))
    seen = train("run", orchestra.EarlyStoppingCallback(5))

    assert "finished" in cli("show", "run").stdout
    assert cli("events", "run", "--kind", "train.step_ended").stdout.count("\n") == 12
    assert str(seen[4][0]) in cli("rows", "run", "--step", 5).stdout
    assert as_json("rows", "run", "--worst", 1)
    replay = ("--callback", "EarlyStoppingCallback", "--set", "early_stopping_patience=1")
    assert "12" in cli("replay", "run", *replay).stdout
    assert "11.5" in cli("export", "run", "--to", "csv").stdout
    cli("verify", "run")
    cli("report", "run", "-o", "report.html")
    assert "eval_loss" in Path("report.html").read_text()
    cli("fork", "run", "--step", 6, "--to", "branch")
    assert train("branch", orchestra.EarlyStoppingCallback(5), rows=(rows := Rows())) == seen
    assert len(rows.fetched) == 12
    cli("diff", "run", "branch")
    train("other", seed=1)
    assert "seed" in cli("diff", "run", "other", code=1).stdout


def test_replaying_the_flow_finds_no_difference():
    train(metric_for_best_model="loss", save_steps=3)
    assert Run("run").replay([orchestra.DefaultFlowCallback()]).difference is None


def test_a_resume_reads_the_manifest_once():
    script = """
import sys, orchestra
def train(steps):
    with orchestra.LiveRun("run", {"stats": {}}, disable_tqdm=True) as run:
        list(run.steps(steps))
train(2)
sys.addaudithook(lambda name, given: name == "open" and print("opened", given[0]))
train(3)
assert "torch" not in sys.modules
"""
    command = [sys.executable, "-c", f"import sys; sys.path.insert(0, {str(ROOT)!r}){script}"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert output.count("checkpoint-2/manifest.json") == 1


def test_draws_that_cannot_be_repeated_get_a_warning(warnings_logged):
    def script(*callbacks):
        with opened({"seen": (seen := [])}, callbacks=callbacks, save_steps=1) as run:
            for _ in run.epochs(1):
                np.random.random(len(seen) + 1)
                for step in run.steps(3):
                    seen.append(step)

    with pytest.raises(Crash):
        script(CrashAt(2))
    script()

    [warning] = warnings_logged()
    assert "drew other random numbers" in warning


def test_the_draws_after_the_first_of_many_loops_are_repeated():
    script = Script((Outer("range", 1), Outer("range", 40, (Inner(size=1),))))
    with suppress(Crash):
        play(script, "run", lambda each: getattr(each, "step", 0) == 42 and fail(), save_steps=41)
    assert play(script, "run", save_steps=41) == (play(script, "whole")[0], 2)


def fail():
    raise Crash


def test_counting_the_steps_oneself_gets_a_warning(warnings_logged):
    with opened() as run:
        list(enumerate(run.batches([1, 2])))
    assert "enumerate() counts from its start again" in warnings_logged()[0]


@pytest.mark.parametrize(
    ("data", "warnings"),
    [
        (lambda endless: endless, 1),
        (lambda endless: zip(range(3), islice(endless, 3), strict=True), 1),
        (lambda endless: islice(count(), 3), 0),
    ],
)
def test_an_iterator_that_outlasts_its_loop_gets_a_warning(data, warnings, warnings_logged):
    endless = count()
    with opened() as run:
        for _ in run.epochs(3):
            next(run.batches(data(endless)))
    assert ["would read from its start" in each for each in warnings_logged()] == [True] * warnings


def test_a_hook_inside_the_step_gets_a_warning(warnings_logged):
    opened(callbacks=[on("on_optimizer_step", print)])
    assert "on_optimizer_step is never called" in warnings_logged()[0]


def in_epochs(run, data):
    for _ in run.epochs(2):
        list(run.batches(data))


@pytest.mark.parametrize(
    ("loop", "words"),
    [
        (lambda run: in_epochs(run, [3, 1, 2]), "the last of them now differs"),
        (lambda run: in_epochs(run, DataLoader([1, 2, 3])), "Build the data as it was"),
        (lambda run: list(run.batches([1, 2, 3])), "has not come to the loop"),
        (lambda run: list(run.epochs(2)), "has not come to the loop"),
        (lambda run: [next(run.epochs(2)), list(run.epochs(2))], "has not come to the loop"),
    ],
)
def test_a_script_that_comes_another_way_is_refused(loop, words):
    with pytest.raises(Crash), opened(callbacks=[CrashAt(3)], save_steps=1) as run:
        in_epochs(run, [1, 2, 3])
    with pytest.raises(ResumeError, match=words), opened() as run:
        loop(run)


def test_a_trainer_and_a_loop_do_not_resume_each_other():
    make_trainer("trained").train()
    with pytest.raises(ResumeError, match="a Trainer saved it"):
        train("trained")
    train()
    with pytest.raises(ResumeError, match="LiveRun"):
        make_trainer("run").train(resume_from_checkpoint="auto")


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"save_step": 2}, TypeError, "no argument 'save_step'.*save_steps"),
        ({"learning_rate": 0.1}, TypeError, "Your loop sees to that"),
        ({"rank_invariant": True}, TypeError, "Only a Trainer"),
        ({"save_steps": 0.5}, ValueError, "save_steps is a fraction"),
        ({"logging_steps": "5"}, TypeError, "logging_steps"),
        ({"save_strategy": "no", "load_best_model_at_end": True}, ValueError, "needs saves"),
        ({"callbacks": [orchestra.LossGuardCallback()]}, TypeError, "only in a Trainer"),
        ({"parts": [np.zeros(1)]}, TypeError, "parts must be a dict by name"),
    ],
)
def test_bad_arguments_are_refused(arguments, error, words):
    with pytest.raises(error, match=words), opened(**arguments):
        pass


@pytest.mark.parametrize(
    ("use", "error", "words"),
    [
        (lambda run: run.epochs(-1), ValueError, "number of epochs"),
        (lambda run: run.steps(2.5), TypeError, "number of steps"),
        (lambda run: run.batches(None), TypeError, r"use run.steps\(n\)"),
        (lambda run: run.batches([1], group=0), ValueError, "group"),
        (lambda run: list(run.batches(5)), TypeError, "The data"),
        (lambda run: [run.log(loss=np.ones(2)) for _ in run.steps(1)], TypeError, "one number"),
        (lambda run: run.log_evaluation(los=1), KeyError, "asks for 'eval_loss'"),
        (lambda run: [list(run.steps(2)) for _ in run.steps(2)], RuntimeError, "cannot be nested"),
        (lambda run: [list(run.epochs(2)) for _ in run.epochs(2)], RuntimeError, "be nested"),
        (lambda run: run.__enter__(), RuntimeError, "Make a new one"),
    ],
)
def test_misuse_is_refused(use, error, words):
    with pytest.raises(error, match=words), opened(metric_for_best_model="loss") as run:
        use(run)


def test_a_run_is_used_only_in_its_block():
    with pytest.raises(RuntimeError, match="not open"):
        list(opened().steps(1))
    with opened() as run:
        pass
    with pytest.raises(RuntimeError, match="not open"):
        run.log(loss=1)
