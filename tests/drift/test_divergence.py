"""Something has changed between the kill and the rerun, and the resume names it."""

import json
import logging
import subprocess

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import orchestra
from orchestra import LiveRun, Run, TrainerCallback
from orchestra.dataset import GeneratorDataset
from orchestra.errors import DivergenceError, ResumeError
from orchestra.events import SurroundingsChanged
from tests.cli.commands import COMMAND, cli
from tests.drift.jobs import Net, attempt, outcome, table, trainer_of, verdicts
from tests.support.toys import Crash, on

CALLS = 0


def job(scale=1.0, weight=1.0, data=0, decay=1.0, from_step=0, **arguments):
    """The other arguments stand for edits of the script."""

    def loss(outputs, labels, **_):
        return weight * nn.functional.cross_entropy(outputs["logits"], labels)

    def shrink(state, control, model, **_):
        if state.global_step >= from_step:
            model.last.weight.data *= decay

    def build(folder):
        rows = GeneratorDataset(table(seed=data)).map(lambda x: x * scale, input_columns=["x"])
        return trainer_of(
            folder,
            train_dataset=rows,
            compute_loss_func=loss,
            callbacks=[on("on_optimizer_step", shrink)],
            arguments=arguments,
        )

    return build


def test_one_line_says_how_many_redone_steps_matched(caplog, warnings_logged):
    caplog.set_level(logging.INFO, "orchestra")
    attempt(job(), crash_at=9)

    attempt(job())

    assert [m for m in caplog.messages if "matched" in m] == [
        "4 redone steps matched the earlier attempt."
    ]
    assert verdicts() == [("matched", 4, None)]
    assert warnings_logged() == []


@pytest.mark.parametrize(
    ("edit", "what"),
    [
        ({"scale": 1.001}, "batch"),
        ({"data": 1}, "batch"),
        ({"weight": 1.001}, "loss"),
        ({"decay": 0.999}, "weights"),
    ],
)
def test_an_edit_is_named_by_its_first_step_and_what_differed(warnings_logged, edit, what):
    attempt(job(), crash_at=9)

    trainer = attempt(job(**edit))

    [warning] = warnings_logged()
    assert f"at step 6, in its {what}" in warning
    assert verdicts() == [("diverged", 6, what)]
    assert trainer.state.global_step == 12


def test_a_run_without_a_checkpoint_is_compared_from_its_start(warnings_logged):
    attempt(job(), crash_at=3)

    attempt(job(weight=2.0))

    assert verdicts() == [("diverged", 1, "loss")]


def test_a_counter_of_a_module_that_the_loss_reads(warnings_logged):
    def loss(outputs, labels, **_):
        global CALLS  # noqa: PLW0603
        CALLS += 1
        return nn.functional.cross_entropy(outputs["logits"], labels) / CALLS

    def build(folder):
        global CALLS  # noqa: PLW0603
        CALLS = 0
        return trainer_of(folder, compute_loss_func=loss)

    attempt(build, crash_at=8)
    attempt(build)

    assert verdicts() == [("diverged", 6, "loss")]


def test_raising_leaves_the_run_for_the_corrected_script(warnings_logged):
    expected = outcome(attempt(job(), "unbroken"))
    attempt(job(), crash_at=9)

    with pytest.raises(DivergenceError, match="step 6, in its loss") as raised:
        attempt(job(weight=2.0, on_divergence="raise"))

    assert isinstance(raised.value, ResumeError)
    assert outcome(attempt(job(on_divergence="raise"))) == expected
    assert verdicts() == [("diverged", 6, "loss"), ("matched", 4, None)]
    assert warnings_logged() == []


@pytest.mark.parametrize("saves_between", [False, True])
def test_the_tail_stays_the_reference_until_it_is_passed(saves_between):
    attempt(job(), crash_at=10)
    save = on("on_step_end", lambda state, control, **_: setattr(control, "should_save", True))

    def shorter(folder):
        trainer = job()(folder)
        if saves_between:
            trainer.add_callback(save)
        return trainer

    attempt(shorter, crash_at=7)
    attempt(job(decay=0.5, from_step=8))

    [(result, step, _)] = verdicts()
    assert result == "diverged"
    assert step in (9, 10)  # the weights have a digest at some steps only


def test_a_declared_change_is_no_divergence(warnings_logged):
    attempt(job(), crash_at=9)

    attempt(job(learning_rate=0.01, on_divergence="raise"))

    [(result, _, reason)] = verdicts()
    assert result == "unchecked"
    assert "learning_rate" in reason
    assert not any("diverges" in warning for warning in warnings_logged())


def test_an_attempt_that_changed_on_purpose_is_the_next_one_s_measure():
    attempt(job(), crash_at=9)
    attempt(job(learning_rate=0.01), crash_at=11)
    attempt(job(learning_rate=0.01, on_divergence="raise"))

    assert verdicts()[-1] == ("matched", 1, None)


def test_a_callback_that_exports_nothing_is_a_suspect(warnings_logged):
    class Warming(TrainerCallback):
        def __init__(self):
            self.calls, self.constant = 0, 3

        def on_step_begin(self, args, state, control, model, **_):
            self.calls += 1
            model.last.bias.data += 0.01 * self.calls

    def build(folder):
        return trainer_of(folder, callbacks=[Warming()])

    attempt(build, crash_at=8)
    assert warnings_logged() == []
    attempt(build)

    [warning] = warnings_logged()
    assert "Warming.calls" in warning
    assert "constant" not in warning


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield torch.set_num_threads
    torch.set_num_threads(before)


def test_another_thread_count_is_named_also_by_diff(threads, warnings_logged):
    attempt(job(), "unbroken")
    attempt(job(), crash_at=8)
    threads(2)

    attempt(job())

    assert "torch_threads from 1 to 2" in warnings_logged()[0]
    assert [e.changes for e in Run("run").events(SurroundingsChanged)] == [
        {"torch_threads": [1, 2]}
    ]
    assert "torch_threads" in cli("diff", "unbroken", "run").stdout


@pytest.mark.parametrize("seed", [1, 2])
def test_another_evaluation_set_is_named(warnings_logged, seed):
    def evaluated_on(seed):
        arguments = {"eval_strategy": "steps", "eval_steps": 5, "metric_for_best_model": "loss"}
        return lambda folder: trainer_of(folder, eval_dataset=table(8, seed), arguments=arguments)

    attempt(evaluated_on(1), crash_at=8)
    attempt(evaluated_on(seed))

    named = ["evaluation data has changed" in warning for warning in warnings_logged()]
    assert named == [True] * (seed != 1)


def with_own_optimiser(rate, **arguments):
    def build(folder):
        model = Net()
        optimizers = torch.optim.SGD(model.parameters(), lr=rate), None
        return trainer_of(folder, model, optimizers=optimizers, arguments=arguments)

    return build


@pytest.mark.parametrize(
    ("edit", "named"),
    [({"rate": 0.5}, "lr"), ({"rate": 0.1, "learning_rate": 0.5}, "learning_rate has no effect")],
)
def test_an_edited_rate_that_is_ignored_is_named(warnings_logged, edit, named):
    expected = outcome(attempt(with_own_optimiser(0.1), "unbroken"))
    attempt(with_own_optimiser(0.1), crash_at=8)

    assert outcome(attempt(with_own_optimiser(**edit))) == expected

    [warning] = warnings_logged()
    assert named in warning
    assert verdicts() == [("matched", 3, None)]


def test_show_and_the_report_mark_each_attempt(tmp_path):
    attempt(job(), crash_at=7)
    attempt(job(), crash_at=9)
    attempt(job(weight=2.0), crash_at=11)
    attempt(job(weight=2.0, learning_rate=0.01))

    shown = cli("show", "run").stdout
    cli("report", "run", "-o", "report.html")

    marks = ["matched 2 steps", "diverged at step 6: loss", "unchecked: learning_rate"]
    for number, mark in enumerate(marks, 2):
        assert f"attempt {number}    {mark}" in shown
        assert mark in (tmp_path / "report.html").read_text()


def own_loop(crash_at=None, *, order=(0, 1, 2), scale=1.0, weight=1.0, rate=0.1, **arguments):
    orchestra.set_seed(0)
    model = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=rate)
    data = np.arange(8, dtype=np.float32).reshape(4, 2) * np.float32(scale)
    loader = DataLoader(data, sampler=order)
    parts = {"model": model, "optimizer": optimizer}
    with LiveRun("run", parts, save_steps=3, disable_tqdm=True, **arguments) as run:
        for _ in run.epochs(3):
            for batch in run.batches(loader):
                if run.state.global_step == crash_at:
                    raise Crash
                (loss := model(batch).tanh().mean()).mul(weight).backward()
                optimizer.step()
                optimizer.zero_grad()
                run.log(loss=loss)
    return model.weight.tolist()


@pytest.mark.parametrize(
    ("edit", "what"),
    [({"order": (1, 0, 2)}, "rows"), ({"scale": 2.0}, "batch"), ({"weight": 2.0}, "weights")],
)
def test_an_own_loop_names_what_differed_and_goes_on_once_it_is_corrected(edit, what):
    with pytest.raises(Crash):
        own_loop(crash_at=5)

    with pytest.raises(DivergenceError, match=f"step 4, in its {what}"):
        own_loop(**edit, on_divergence="raise")
    own_loop(on_divergence="raise")

    assert verdicts() == [("diverged", 4, what), ("matched", 2, None)]


def test_an_own_loop_names_edited_data_that_no_redone_step_reads():
    with pytest.raises(Crash):
        own_loop(crash_at=5)

    with pytest.raises(DivergenceError, match="other data than at the save"):
        own_loop(scale=[[1], [1], [2], [1]], on_divergence="raise")


def test_an_own_loop_names_an_edited_rate(warnings_logged):
    with pytest.raises(Crash):
        own_loop(crash_at=5)

    own_loop(rate=0.2)

    [warning] = warnings_logged()
    assert "lr" in warning
    assert "0.2" in warning


def test_a_declared_timing_is_no_part_of_the_history():
    def timed(seconds):
        log = on("on_log", lambda state, control, **_: state.log_history[-1].update(lap=seconds))
        return lambda folder: trainer_of(folder, callbacks=[log])

    attempt(timed(1.0), "first")
    attempt(timed(2.0), "second")
    assert not Run("first").diff("second").same_history

    orchestra.mark_as_timing("lap")
    attempt(timed(3.0), "third")

    # Another process knows of it from the journal.
    done = subprocess.run(
        [*COMMAND, "diff", "first", "third", "--json"], capture_output=True, check=False
    )
    assert json.loads(done.stdout)["same_history"]
