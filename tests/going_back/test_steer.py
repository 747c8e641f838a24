"""`Run.steer`."""

from math import nan
from pathlib import Path

import numpy as np
import pytest
import torch

import orchestra
import orchestra.dataset as ds
from orchestra import Run
from orchestra.errors import DivergenceError
from tests.support.toys import Crash, CrashAt, make_trainer, on, rows, saves


def job(*callbacks, folder="run", **arguments):
    defaults = {"max_steps": 12, "save_steps": 4, "lr_scheduler_type": "constant"}
    return make_trainer(folder, callbacks=callbacks, **defaults | arguments)


def after(step, /, *command, folder="run", **keywords):
    def steer(state, control, **_):
        if state.global_step == step:
            Run(folder).steer(*command, **keywords)

    return on("on_step_end", steer)


def steered(folder="run"):
    return [(each.step, each.command, each.value) for each in Run(folder).events("train.steered")]


def rates(folder="run"):
    return [each.learning_rate for each in Run(folder).events("train.step_ended")]


def dead_at(step, **arguments):
    with pytest.raises(Crash):
        job(CrashAt(step), **arguments).train("auto")
    return Run("run")


def test_save_evaluate_and_stop_follow_their_step():
    trainer = job(after(1, "save"), after(2, "evaluate", step=5), after(5, "stop"))
    trainer.train()

    assert steered() == [(2, "save", None), (5, "evaluate", None), (6, "stop", None)]
    assert saves() == ["checkpoint-2", "checkpoint-4", "resume-6"]
    assert [each.step for each in Run("run").events("train.evaluated")] == [5]
    assert job().train("auto").global_step == 6
    assert job().train(True).global_step == 12


def test_a_skipped_step_changes_no_weight_and_stays_out_of_the_logs():
    weights = []
    note = on("on_step_end", lambda *_, model, **__: weights.append(model.params["w"].tolist()))
    job(after(2, "skip"), note, logging_steps=4, lr_scheduler_type="linear").train()

    losses = [each.loss for each in Run("run").events("train.step_ended")]
    assert weights[1] == weights[2] != weights[3]
    assert Run("run").metrics()[0]["loss"] == pytest.approx(np.mean([*losses[:2], losses[3]]))
    assert rates() == pytest.approx(0.1 * (1 - np.arange(12) / 12))


def test_a_scale_multiplies_the_schedule_and_replaces_an_earlier_one():
    job(after(2, "lr_scale", 0.5), after(6, "lr_scale", 2), lr_scheduler_type="linear").train()
    scales = np.repeat([1, 0.5, 2], [2, 4, 6])
    assert rates() == pytest.approx(scales * 0.1 * (1 - np.arange(12) / 12))


class Line(torch.nn.Linear):
    def __init__(self):
        super().__init__(2, 1, bias=False)
        torch.nn.init.zeros_(self.weight)

    def forward(self, x=None, labels=None):
        return {"loss": self.weight.sum()}


@pytest.mark.parametrize("is_own_loop", [False, True])
def test_a_scheduler_that_goes_by_its_last_rate_does_not_compound_the_scale(is_own_loop):
    optimizer = torch.optim.SGD((model := Line()).parameters(), lr=1.0)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    steer = after(1, "lr_scale", 8)
    if is_own_loop:
        parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
        with orchestra.LiveRun("run", parts, callbacks=[steer]) as run:
            for _ in run.steps(4):
                model()["loss"].backward()
                optimizer.step()
                optimizer.zero_grad()
                scheduler.step()
    else:
        given = {"model": model, "optimizers": (optimizer, scheduler)}
        job(steer, max_steps=4, max_grad_norm=0, trainer=given).train()

    assert rates() == [1, 4, 2, 1]
    assert model.weight.tolist() == [[-8, -8]]


def with_knob(*callbacks):
    size, seen = ds.Knob("size", 2), []
    data = ds.NumpySlicesDataset({"x": np.ones((60, 2)), "labels": np.ones(60)}).batch(size)
    note = on("on_step_begin", lambda *_, batch, **__: seen.append(len(batch["x"])))
    job(*callbacks, note, max_steps=5, trainer={"train_dataset": data}).train("auto")
    return seen


def test_a_knob_acts_on_the_batch_of_its_step():
    assert with_knob(after(1, "knob", {"size": 5}, step=4)) == [2, 2, 2, 5, 5]
    with pytest.raises(ValueError, match="no knob 'sise', only size"):
        Run("run").steer("knob", {"sise": 1})


def test_a_value_that_the_knob_cannot_take_is_refused_by_the_run(warnings_logged):
    assert with_knob(after(1, "knob", {"size": -1})) == [2] * 5
    assert "A command is refused" in warnings_logged()[0]


def test_a_dead_run_takes_it_after_its_last_step_and_in_every_attempt(warnings_logged):
    dead_at(6).steer("lr_scale", 0.5)
    dead_at(7)
    job(on_divergence="raise").train("auto")
    assert (steered(), rates()) == ([(7, "lr_scale", 0.5)], [0.1] * 6 + [0.05] * 6)
    assert warnings_logged() == []


def test_a_step_that_an_earlier_attempt_took_without_it_is_no_divergence():
    dead_at(7)
    dead_at(5).steer("skip")
    dead_at(7, on_divergence="raise")
    job(on_divergence="raise").train("auto")
    assert steered() == [(6, "skip", None)]


def test_a_checkpoint_by_itself_keeps_its_scale():
    job(after(2, "lr_scale", 0.5)).train()
    job(folder="other").train("run/checkpoint-8")
    assert rates("other") == [0.05] * 4


def test_a_new_run_in_the_folder_does_not_inherit_it():
    dead_at(3).steer("stop")
    assert job().train().global_step == 12


@pytest.mark.parametrize(
    ("command", "step", "message"),
    [
        (["skip"], 6, "Step 6 is past.*fork the run at step 5"),
        (["lr-scale", 1], None, "Did you mean 'lr_scale'"),
        *((["lr_scale", each], None, "finite") for each in (None, -1, nan, "0.5", True)),
        (["save", 8], None, "takes no value"),
        (["knob", 3], None, "by name"),
        (["knob", {"p": print}], None, "plain"),
        (["knob", {"p": 1}], None, "no knob 'p'"),
    ],
)
def test_a_bad_command_is_refused_and_leaves_nothing(command, step, message):
    run = dead_at(6)
    with pytest.raises(ValueError, match=message):
        run.steer(*command, step=step)
    job().train("auto")
    assert steered() == []


@pytest.mark.parametrize(
    "harm",
    [
        lambda path: path.write_bytes(path.read_bytes().replace(b"0.5", b"5.0")),
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(b"[" * 100_000),
        lambda path: (path.unlink(), path.mkdir()),
        lambda path: path.rename(path.with_name("\x1b[2J odd")),
    ],
)
def test_a_damaged_command_does_not_stop_training(harm, warnings_logged):
    dead_at(6).steer("lr_scale", 0.5)
    harm(next(Path("run/journal/inbox").iterdir()))
    assert job().train("auto").global_step == 12
    assert (steered(), Run("run").verify()) == ([], [])
    [warning] = warnings_logged()
    assert "refused, and training goes on" in warning


def test_a_damaged_record_is_named(warnings_logged):
    dead_at(5).steer("lr_scale", 0.5)
    dead_at(7)
    (record := next(Path("run/journal").glob("command-*"))).write_bytes(b"{}")
    [problem] = Run("run").verify()
    assert record.name in problem
    assert job().train("auto").global_step == 12
    assert record.name in warnings_logged()[0]


def test_what_a_run_cannot_do_is_refused_when_it_takes_it(warnings_logged):
    job(after(1, "evaluate"), trainer={"eval_dataset": None}).train()
    assert steered() == []
    assert "no evaluation data" in warnings_logged()[0]


class Decaying(torch.optim.SGD):
    def step(self):
        super().step()
        self.param_groups[0]["lr"] *= 0.5


@pytest.mark.parametrize("kind", [float, torch.tensor])
def test_an_optimiser_that_changes_its_own_rate_does_not_compound_the_scale(kind):
    optimizer = Decaying((model := Line()).parameters(), lr=kind(1.0))
    with orchestra.LiveRun(
        "run", {"all": [model, optimizer]}, callbacks=[after(1, "lr_scale", 8)]
    ) as run:
        for _ in run.steps(4):
            model()["loss"].backward()
            optimizer.step()
            optimizer.zero_grad()
    assert (rates(), model.weight.tolist()) == ([1, 4, 2, 1], [[-8, -8]])


def test_an_optimiser_that_steps_through_another_is_scaled():
    class Wrapping(torch.optim.Optimizer):
        def __init__(self, parameters):
            super().__init__(parameters, {"lr": 1.0})
            self.inner = torch.optim.SGD(self.param_groups)

    optimizer = Wrapping((model := Line()).parameters())
    with orchestra.LiveRun(
        "run", {"all": [model, optimizer]}, callbacks=[after(1, "lr_scale", 8)]
    ) as run:
        for _ in run.steps(2):
            model()["loss"].backward()
            optimizer.inner.step()
            optimizer.zero_grad()
    assert (rates(), model.weight.tolist()) == ([1, 8], [[-9, -9]])


def test_a_command_that_came_with_a_checkpoint_does_not_switch_the_checks_off():
    dead_at(2).steer("lr_scale", 0.5)
    job().train("auto")
    with pytest.raises(Crash):
        job(CrashAt(11), folder="other").train("run/checkpoint-4")
    changed = {"folder": "other", "trainer": {"train_dataset": rows(10)[::-1]}}
    with pytest.raises(DivergenceError, match="step 9 differs"):
        job(**changed).revisit(10)
    with pytest.raises(DivergenceError, match="at step 9"):
        job(**changed, on_divergence="raise").train("auto")


def test_a_command_that_is_taken_between_epochs_acts_as_in_a_later_attempt():
    def train(folder, *callbacks):
        size = ds.Knob("size", 2)
        data = ds.NumpySlicesDataset({"x": np.ones((10, 2)), "labels": np.ones(10)}).batch(size)
        reset = on("on_epoch_begin", lambda *_, **__: size.set(2))
        job(reset, *callbacks, folder=folder, trainer={"train_dataset": data}).train("auto")
        return [len(Run(folder).rows(step)) for step in range(5, 9)]

    def steering(folder):
        def steer(state, control, **_):
            if state.global_step == 5:
                Run(folder).steer("knob", {"size": 5})

        return on("on_epoch_end", steer)

    with pytest.raises(Crash):
        train("killed", steering("killed"), CrashAt(7))
    assert train("killed") == train("unbroken", steering("unbroken")) == [2, 5, 5, 2]
    assert steered("killed") == steered("unbroken") == [(6, "knob", {"size": 5})]


def test_a_command_that_follows_a_rollback_does_so_after_a_kill_too():
    def train(folder, *callbacks):
        def steer(event):
            trainer.add_callback(after(event.to_step + 1, "skip", step=event.step, folder=folder))

        data = rows(40)
        data[7]["labels"] = 1e4
        guard, given = orchestra.LossGuardCallback("rollback", lookback=1), {"train_dataset": data}
        trainer = job(guard, *callbacks, folder=folder, max_steps=16, trainer=given)
        trainer.bus.subscribe(orchestra.events.RolledBack, steer)
        trainer.train("auto")
        return trainer.model.params["w"].tolist()

    def crash(state, control, **_):
        if list(Path("killed/journal").glob("command-*")):
            raise Crash

    with pytest.raises(Crash):
        train("killed", on("on_step_begin", crash))
    assert train("killed") == train("unbroken")
    assert steered("killed") == steered("unbroken") == [(13, "skip", None)]


def test_a_loops_update_between_its_steps_is_scaled_after_a_resume_too():
    def train(*callbacks):
        optimizer = torch.optim.SGD((model := Line()).parameters(), lr=1.0)
        parts = {"model": model, "optimizer": optimizer}
        with orchestra.LiveRun("run", parts, callbacks=callbacks, save_steps=2) as run:
            for _ in run.epochs(2):
                for _ in run.steps(2):
                    run.log(loss=0)
                optimizer.zero_grad()
                model()["loss"].backward()
                optimizer.step()
        return model.weight[0, 0]

    with pytest.raises(Crash):
        train(after(1, "lr_scale", 8), CrashAt(3))
    assert train() == -16


def guarded(folder, *callbacks, lookback=0, faults=(14, 7)):
    """Those rows are in the 11th and the 13th batch. A command follows each rollback."""

    def steer(state, control, **_):
        given = len(list(Path(folder).glob("journal/command-*")))
        if folder != "fork" and len(list(Run(folder).events("guard.rolled_back"))) > given:
            Run(folder).steer("lr_scale", 0.5 / (given + 1))

    data = rows(40)
    for row in faults:
        data[row]["labels"] = 1e4
    guard = orchestra.LossGuardCallback("rollback", lookback=lookback)
    given = {"folder": folder, "max_steps": 15, "trainer": {"train_dataset": data}}
    return job(guard, on("on_step_end", steer), *callbacks, **given)


def killed_after_two_rollbacks(**settings):
    def crash(state, control, **_):
        if len(list(Run("run").events("guard.rolled_back"))) == 2:
            raise Crash

    with pytest.raises(Crash):
        guarded("run", on("on_step_begin", crash), **settings).train()


@pytest.mark.parametrize(("lookback", "returns_to"), [(0, [8, 8]), (2, [8, 4])])
def test_a_command_between_two_rollbacks_stays_between_them_after_a_kill(lookback, returns_to):
    (unbroken := guarded("unbroken", lookback=lookback)).train()
    killed_after_two_rollbacks(lookback=lookback)
    (resumed := guarded("run", lookback=lookback)).train("auto")

    assert [each.to_step for each in Run("run").events("guard.rolled_back")] == returns_to
    assert list(Run("run").events()) == list(Run("unbroken").events())
    assert resumed.model.params["w"].tolist() == unbroken.model.params["w"].tolist()


@pytest.mark.parametrize("lookback", [0, 2])
def test_commands_that_followed_rollbacks_act_in_a_revisit_and_a_fork(lookback):
    guarded("run", lookback=lookback).train()
    assert len(steered()) == 2

    for step in (7, 11):
        assert guarded("run", lookback=lookback).revisit(step).step == step
    Run("run").fork(11, "fork")
    guarded("fork", lookback=lookback).train("auto")
    assert rates("fork") == rates()


def test_a_command_whose_rollback_does_not_come_again_is_named(warnings_logged):
    killed_after_two_rollbacks()
    guarded("run", faults=()).train("auto")
    assert steered() == []
    assert "lr_scale for step 10 is left out" in warnings_logged()[-1]


@pytest.mark.parametrize("is_own_loop", [False, True])
@pytest.mark.parametrize("size", [1, 3])
def test_a_knob_that_is_set_between_epochs_leaves_the_earlier_one_alone(size, is_own_loop):
    """With a size of 1, the row that the first epoch has left over would make a batch."""

    def train(folder, *callbacks):
        def steer(state, control, **_):
            if state.global_step == 5 and not any(Path(folder).glob("journal/command-*")):
                Run(folder).steer("knob", {"size": size})

        knob, callbacks = ds.Knob("size", 2), [on("on_epoch_end", steer), *callbacks]
        data = ds.NumpySlicesDataset({"x": np.ones((11, 2)), "labels": np.ones(11)})
        data = data.batch(knob, drop_remainder=True)
        if is_own_loop:
            with orchestra.LiveRun(folder, {"k": knob}, callbacks=callbacks, save_steps=4) as run:
                for _ in run.epochs(2):
                    list(run.batches(data))
        else:
            job(*callbacks, folder=folder, trainer={"train_dataset": data}).train("auto")
        return list(Run(folder).events())

    with pytest.raises(Crash):
        train("killed", CrashAt(7))
    assert train("killed") == train("unbroken")
    assert [each.value for each in Run("killed").events(orchestra.events.KnobSet)] == [size]
