"""`LossGuardCallback`."""

import csv
import math
from contextlib import suppress

import numpy as np
import pytest
import torch

import orchestra
import orchestra.dataset as ds
from orchestra import LossGuardCallback, Run, events, hapi
from orchestra.runs._summary import summarize
from tests.cli.commands import cli
from tests.resume.jobs import at_event
from tests.support.toys import Crash, linear_model, make_trainer, on, rows, saves
from tests.survival.helpers import assert_same_run, saved_weights


def in_order(count=20, **labels):
    """Rows in their own order, two to a step. `row14=nan` spoils step 8."""
    data = rows(count)
    for name, label in labels.items():
        data[int(name.removeprefix("row"))]["labels"] = label
    return ds.GeneratorDataset(data, ["x", "labels"], shuffle=False)


def guarded(guard, data=None, folder="run", callbacks=(), **arguments):
    parts = {"train_dataset": in_order(row14=math.nan) if data is None else data}
    arguments = {"num_train_epochs": 1, "save_steps": 3, "logging_steps": 5, **arguments}
    return make_trainer(folder, callbacks=[guard, *callbacks], trainer=parts, **arguments)


def rejections(folder="run"):
    return [(e.step, e.reason, e.action, e.rows) for e in Run(folder).events(events.StepRejected)]


def step_losses():
    return {event.step: event.loss for event in Run("run").events(events.StepEnded)}


@pytest.mark.parametrize(
    ("label", "reason"), [(math.nan, "nan"), (1e200, "infinity"), (100.0, "spike")]
)
def test_it_stops_before_the_update_and_journals_the_rows(label, reason, warnings_logged):
    trainer = guarded(LossGuardCallback(), in_order(row14=label), save_steps=7)

    with np.errstate(all="ignore"):
        assert trainer.train().global_step == 8

    assert rejections() == [(8, reason, "stop", [14, 15])]
    assert "on the rows 14, 15" in warnings_logged()[-1]
    assert f"1 step, the last is 8 ({reason}, stop)" in cli("show", "run").stdout
    assert trainer.model.params["w"].tolist() == saved_weights("run/checkpoint-7")["w"].tolist()
    assert guarded(LossGuardCallback(), save_steps=7).train("auto").global_step == 8
    assert guarded(LossGuardCallback(), save_steps=7).train(True).global_step == 10


def test_a_skip_drops_the_update_and_keeps_the_loss_out_of_the_logs():
    weights, optimized = {}, []
    callbacks = [
        on(
            "on_step_end",
            lambda state, control, model, **_: weights.update(
                {state.global_step: model.params["w"].tolist()}
            ),
        ),
        on(
            "on_optimizer_step", lambda state, control, **_: optimized.append(state.global_step + 1)
        ),
    ]

    output = guarded(LossGuardCallback("skip"), callbacks=callbacks).train()

    assert rejections() == [(8, "nan", "skip", Run("run").rows(8))]
    assert weights[7] == weights[8] != weights[9]
    assert optimized == [event.step for event in Run("run").events(events.OptimizerStepped)]
    assert optimized == [1, 2, 3, 4, 5, 6, 7, 9, 10]
    losses = step_losses()
    assert Run("run").metrics()[1]["loss"] == pytest.approx(
        np.mean([losses[s] for s in (6, 7, 9, 10)])
    )
    assert output.training_loss == pytest.approx(np.nanmean(list(losses.values())))
    assert Run("run").metrics()[1]["learning_rate"] == pytest.approx(0.01)


def test_a_guard_that_finds_nothing_changes_nothing():
    with_guard = guarded(LossGuardCallback("rollback"), in_order(), max_grad_norm=0)
    without = guarded(orchestra.TrainerCallback(), in_order(), "plain", max_grad_norm=0)
    with_guard.train(), without.train()

    assert Run("run").metrics()[:-1] == Run("plain").metrics()[:-1]
    assert with_guard.model.params["w"].tolist() == without.model.params["w"].tolist()


def test_a_spike_is_a_multiple_of_the_largest_recent_loss():
    def verdicts(losses, **options):
        guard = LossGuardCallback(**options)
        return [index for index, loss in enumerate(losses) if guard._judge(loss, True)]

    assert verdicts([1, 100, 1, 1, 1, 999, 9991]) == [6]
    assert verdicts([100, 1, 1, 1, 1, 1, 11, 11, 9], window=5) == [6, 7]
    assert verdicts([2] * 5 + [2.9, 4.4], spike_factor=1.5) == [6]
    assert verdicts([-2] * 5 + [-1, 1, 50]) == [7]
    assert verdicts([0] * 5 + [1]) == verdicts([1] * 5 + [1e9], spike_factor=None) == []


def test_it_gives_up_after_too_many_skips_in_a_row():
    data = in_order(**{f"row{index}": math.nan for index in (2, 6, 8, 10, 12)})

    guarded(LossGuardCallback("skip", max_skips=2), data).train()

    assert [(step, action) for step, _, action, _ in rejections()] == [
        (2, "skip"),
        (4, "skip"),
        (5, "skip"),
        (6, "stop"),
    ]


class Normalized(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear = torch.nn.BatchNorm1d(2), torch.nn.Linear(2, 1)

    def forward(self, x, labels):
        # The root has a finite value and no finite gradient where the label is -1.
        error = self.linear(self.norm(x.float()))[:, 0].float() - labels.float()
        return {"loss": (error**2 + (0 * error + labels + 1).sqrt()).mean()}


@pytest.mark.parametrize("fp16", [False, True])
def test_a_skip_also_spares_running_statistics_and_a_torch_schedule(fp16):
    data, model = rows(20), Normalized()
    data[0]["x"] = data[8]["x"] = np.array([np.nan, 1.0])
    data[14]["labels"] = -1.0
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    parts = {
        "model": model,
        "train_dataset": ds.GeneratorDataset(data, ["x", "labels"], shuffle=False),
        "optimizers": (optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 5)),
    }

    make_trainer(
        callbacks=[LossGuardCallback("skip")], trainer=parts, num_train_epochs=1, fp16=fp16
    ).train()

    overflow = [] if fp16 else [(8, "gradients")]  # the scaler leaves that step out itself
    assert [found[:2] for found in rejections()] == [(1, "nan"), (5, "nan"), *overflow]
    assert all(value.isfinite().all() for value in model.state_dict().values())
    assert model.norm.num_batches_tracked == 8 - len(overflow)


def test_a_rollback_returns_to_the_checkpoint_and_goes_on_without_those_batches():
    began = []
    callbacks = [on("on_train_begin", lambda *_, **__: began.append(1))]
    constant = {"lr_scheduler_type": "constant", "max_steps": 9}
    trainer = guarded(
        LossGuardCallback("rollback"), callbacks=callbacks, save_every_seconds=1e-9, **constant
    )
    others = [row for index, row in enumerate(rows(20)) if index not in (14, 15)]
    clean = ds.GeneratorDataset(others, ["x", "labels"], shuffle=False)
    expected = guarded(orchestra.TrainerCallback(), clean, "clean", **constant)

    trainer.train(), expected.train()

    [rollback] = Run("run").events(events.RolledBack)
    assert (rollback.step, rollback.to_step, rollback.rows) == (8, 6, [14, 15])
    assert trainer.model.params["w"].tolist() == expected.model.params["w"].tolist()
    assert [Run("run").rows(step) for step in (7, 8)] == [[12, 13], [16, 17]]
    assert Run("run").steps_with(14) == []
    assert [event.step for event in Run("run").abandoned_events(events.StepEnded)] == [7]
    assert [attempt.outcome for attempt in summarize("run").attempts] == ["rolled back", "finished"]
    assert (began, Run("run").verify(), Run("run").state()) == ([1], [], trainer.state)


def test_lookback_also_drops_the_batches_that_did_the_harm():
    def poison(state, control, model, batch, **kwargs):
        if 1.0 in batch["labels"]:  # of row 10
            model.params["w"][:] = np.nan

    for lookback, folder in [(0, "blind"), (1, "run")]:
        guard = LossGuardCallback("rollback", lookback=lookback, max_rollbacks=2)
        guarded(guard, in_order(), folder, [on("on_step_end", poison)], save_steps=3).train()

    assert [found[2] for found in rejections("blind")] == ["rollback", "rollback", "stop"]
    assert rejections() == [(7, "nan", "rollback", [12, 13])]
    assert Run("run").rows(6) == [14, 15]


def test_a_checkpoint_that_is_resumed_in_another_folder_can_be_rolled_back_to():
    (unbroken := guarded(LossGuardCallback("rollback"))).train()
    (moved := guarded(LossGuardCallback("rollback"), folder="moved")).train("run/checkpoint-6")

    assert rejections("moved") == rejections() != []
    assert moved.model.params["w"].tolist() == unbroken.model.params["w"].tolist()


def test_max_steps_is_reached_although_batches_are_dropped():
    assert guarded(LossGuardCallback("rollback"), max_steps=20).train().global_step == 20

    assert [found[0] for found in rejections()] == [8, 17]
    assert guarded(LossGuardCallback("rollback"), folder="by epochs").train().global_step == 10


def test_without_a_checkpoint_yet_it_skips_and_past_a_damaged_one_it_goes_further_back(
    warnings_logged,
):
    def damage(state, control, **kwargs):
        if state.global_step == 6 and not rejections()[1:]:
            with open("run/checkpoint-6/model.safetensors", "ab") as file:
                file.write(b"!")

    data = in_order(row2=math.nan, row14=math.nan)
    guarded(LossGuardCallback("rollback"), data, callbacks=[on("on_save", damage)]).train()

    assert [found[2] for found in rejections()] == ["skip", "rollback"]
    assert "no checkpoint to roll back to" in warnings_logged()[0]
    assert next(Run("run").events(events.RolledBack)).to_step == 3


def test_trackers_show_each_step_once_after_a_rollback():
    guarded(
        LossGuardCallback("rollback", lookback=1),
        report_to="csv",
        logging_steps=1,
        disable_tqdm=False,
    ).train()

    with open("run/metrics.csv") as file:
        shown = {int(row["step"]): float(row["train/loss"]) for row in csv.DictReader(file)}
    assert shown == pytest.approx(step_losses())
    assert list(shown) == list(range(1, 11))


@pytest.mark.parametrize("action", ["stop", "skip", "rollback"])
def test_it_stays_exact_under_a_kill_at_any_event(action):
    def crash():
        raise Crash

    def build(folder):
        data = in_order(14, row8=math.nan, row10=100.0)
        return guarded(
            LossGuardCallback(action, spike_factor=2),
            data,
            folder,
            num_train_epochs=1.3,
            save_total_limit=1,
        )

    unbroken, seen = build("unbroken"), []
    unbroken.bus.subscribe(orchestra.Event, seen.append)
    unbroken.train()
    assert rejections("unbroken")

    for number in range(15, len(seen), 4):
        at_event(broken := build(str(number)), number, crash)
        with suppress(Crash):
            broken.train("auto")
        (resumed := build(str(number))).train("auto")
        assert_same_run(resumed, unbroken)
        assert saves(str(number)) == saves("unbroken")


def test_rows_of_files_are_journaled_with_their_file(tmp_path):
    (tmp_path / "rows.csv").write_text("x,labels\n1,1\n2,2\n3,nan\n4,4\n")
    data = ds.CSVDataset("rows.csv", shuffle=False).map(lambda x: np.array([x, 1.0]))

    guarded(LossGuardCallback(), data, max_steps=2).train()

    [event], expected = Run("run").events(events.StepRejected), Run("run").rows(2)
    assert (event.rows, event.files) == (expected, [row.file for row in expected])
    assert event.files[0].endswith("rows.csv")


def test_it_guards_a_fit_that_has_no_folder():
    network = linear_model()
    model = hapi.Model(network)
    model.prepare(orchestra.SGD(network.params, lr=0.1))

    model.fit(
        in_order(row14=math.nan), batch_size=2, verbose=0, callbacks=[LossGuardCallback("skip")]
    )

    assert np.isfinite(network.params["w"]).all()
    assert network.params["w"].any()


def test_what_it_cannot_do_is_refused_before_the_first_step():
    class Waiting(ds.WaitedDSCallback):
        def sync_step_begin(self, train_context, context):
            pass

    with pytest.raises(ValueError, match="action must be one of"):
        LossGuardCallback("retry")
    with pytest.raises(ValueError, match="saves none"):
        guarded(LossGuardCallback("rollback"), save_strategy="no").train()
    with pytest.raises(ValueError, match="two LossGuardCallbacks"):
        guarded(LossGuardCallback(), callbacks=[LossGuardCallback("skip")]).train()
    with pytest.raises(ValueError, match="this is an iterator"):
        guarded(LossGuardCallback("rollback"), iter(rows(4)), max_steps=2).train()
    data = in_order().map(lambda x: x, callbacks=(waiting := Waiting(2)))
    with pytest.raises(ValueError, match="Waiting waits for a step"):
        guarded(LossGuardCallback("rollback"), data, callbacks=[waiting]).train()
