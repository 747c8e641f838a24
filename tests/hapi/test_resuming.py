"""The journal and checkpoints of `Model.fit` and `Model.train`."""

from pathlib import Path

import pytest
import torch
from torch import nn

from orchestra import ExportableState, Run, hapi
from orchestra.errors import ResumeError
from tests.hapi.parts import (
    Recorder,
    RunRecorder,
    Scale,
    Seen,
    crash_before,
    on,
    pipeline,
    prepared,
    rows,
)
from tests.support.toys import Crash

RESUMING = {"output_dir": "run", "resume_from_checkpoint": "auto"}
both_calls = pytest.mark.parametrize("call", ["fit", "train"])


class KeptSeen(Seen, ExportableState):
    def state(self):
        return {"attributes": {"rows": self.rows}}


def run(call, model=None, callbacks=(), epochs=2, count=3, **keywords):
    model = model or prepared(loss=nn.MSELoss())
    if call == "fit":
        model.fit(rows(count), rows(1), epochs=epochs, callbacks=callbacks, **keywords)
    else:
        model.train(epochs, pipeline(count), callbacks, **keywords)
    return model


def interrupt(call, step, model=None, callbacks=(), **keywords):
    with pytest.raises(Crash):
        run(call, model, [*callbacks, crash_before(step)], **RESUMING, **keywords)


@both_calls
def test_without_a_folder_nothing_is_written_and_the_result_is_the_same(call):
    plain = run(call)
    assert not list(Path().iterdir())
    assert plain.network.weight == run(call, output_dir="run").network.weight


@both_calls
@pytest.mark.parametrize(("save_steps", "steps"), [(None, [3, 6]), (2, [2, 4, 6]), (4, [4])])
def test_checkpoints_follow_each_epoch_or_save_steps(call, save_steps, steps):
    run(call, output_dir=Path("run"), save_steps=save_steps)

    assert sorted(Path("run").glob("checkpoint-*")) == [Path(f"run/checkpoint-{n}") for n in steps]
    assert Run("run").state().global_step == 6


def test_an_epoch_s_checkpoint_follows_its_evaluation():
    found = []
    spy = on("on_eval_end", lambda _: found.append(len(list(Path("run").glob("checkpoint-*")))))
    run("fit", callbacks=[spy], output_dir="run")
    assert found == [0, 1]


def test_the_journal_has_the_metrics_and_the_mean_evaluation_loss():
    model = prepared(metrics=Seen())
    model.fit(rows(3), rows(3), batch_size=2, log_freq=2, shuffle=False, output_dir="run")

    logged = {name: value for entry in Run("run").metrics() for name, value in entry.items()}
    assert [logged[name] for name in ("loss", "seen", "eval_loss", "eval_seen")] == [2.5, 3, 2, 3]


@both_calls
@pytest.mark.parametrize("keywords", [{"resume_from_checkpoint": "auto"}, {"save_steps": 2}])
def test_resuming_and_saving_need_a_folder(call, keywords):
    with pytest.raises(ValueError, match="output_dir"):
        run(call, **keywords)


@both_calls
@pytest.mark.parametrize("resume", ["auto", True, "run/checkpoint-2"])
def test_a_resume_ends_with_the_weights_of_an_unbroken_run(call, resume):
    interrupt(call, 6, save_steps=2)
    resumed = run(call, output_dir="run", resume_from_checkpoint=resume, save_steps=2)

    assert resumed.network.weight == run(call).network.weight
    trained = resumed.network.calls.count((True, True))
    assert trained == (4 if resume == "run/checkpoint-2" else 2)


@both_calls
def test_a_finished_run_takes_no_step_unless_it_gets_more_epochs(call):
    first, again = run(call, **RESUMING), run(call, **RESUMING)
    assert again.network.weight == first.network.weight
    assert not again.network.calls

    assert run(call, epochs=3, **RESUMING).network.weight == run(call, epochs=3).network.weight


@both_calls
@pytest.mark.parametrize("changes", [{"count": 4}, {"seed": 1}])
def test_a_resume_with_other_data_is_refused(call, changes):
    interrupt(call, 5)
    with pytest.raises(ResumeError):
        run(call, **RESUMING, **changes)


def test_a_resume_inside_an_epoch_repeats_the_begin_hooks_and_counts_on(capsys):
    interrupt("fit", 5, save_steps=2)
    capsys.readouterr()
    fit, train = Recorder(), RunRecorder()
    run("fit", callbacks=[fit, train], save_steps=2, log_freq=1, **RESUMING)

    begun = [("train_begin", None), ("epoch_begin", 1, None), ("train_batch_begin", 1, {})]
    assert fit.calls[:3] == begun
    assert train.calls[:3] == [("begin", 2, 4), ("epoch_begin", 2, 4), ("step_begin", 2, 5)]
    assert capsys.readouterr().out.startswith("Epoch 2/2\nstep 2/3")


@pytest.mark.parametrize(
    ("metric", "save_steps", "seen", "warns"),
    [(KeptSeen, 2, 3, False), (Seen, 2, 2, True), (Seen, None, 3, False)],
)
def test_a_metric_is_restored_or_warns_inside_an_epoch(
    metric, save_steps, seen, warns, warnings_logged
):
    interrupt("fit", 5, prepared(metrics=metric()), save_steps=save_steps)
    recorder = Recorder()
    run("fit", prepared(metrics=metric()), [recorder], save_steps=save_steps, **RESUMING)

    assert recorder.logs("epoch_end")[0]["seen"] == seen
    assert ["Seen" in text for text in warnings_logged()] == [True] * warns


def test_a_stop_that_is_pending_at_a_checkpoint_survives():
    model = prepared()
    stopper = on("on_epoch_begin", lambda *_: setattr(model, "stop_training", True))
    interrupt("fit", 2, model, [stopper], save_steps=1)

    resumed = run("fit", callbacks=[recorder := Recorder()], save_steps=1, **RESUMING)
    assert recorder.hooks().count("train_batch_end") == 2
    assert recorder.hooks()[-2:] == ["eval_end", "train_end"]
    assert resumed.stop_training


@both_calls
def test_a_stopped_run_stays_stopped_unless_the_resume_is_explicit(call):
    stopper = hapi.EarlyStopping(min_delta=9) if call == "fit" else None
    run(call, None, [stopper or on("step_end", hapi.RunContext.request_stop)], 4, **RESUMING)
    assert Run("run").state().global_step < 12

    assert not run(call, epochs=4, **RESUMING).network.calls
    run(call, epochs=4, output_dir="run", resume_from_checkpoint=True)
    assert Run("run").state().global_step == 12


def test_early_stopping_keeps_its_count():
    interrupt("fit", 8, None, [hapi.EarlyStopping(patience=3)], epochs=9)
    run("fit", None, [hapi.EarlyStopping(patience=3)], epochs=9, **RESUMING)
    assert Run("run").state().global_step == 4 * 3


@both_calls
def test_a_loss_with_weights_of_its_own_is_checkpointed(call):
    class Weighted(Scale):
        def forward(self, outputs, labels):
            return ((outputs * self.weight - labels) ** 2).mean()

    def build():
        model, loss = hapi.Model(Scale()), Weighted()
        model.prepare(torch.optim.SGD([model.network.weight, loss.weight], 0.01), loss)
        return model

    interrupt(call, 5, build())
    assert run(call, build(), **RESUMING).network.weight == run(call, build()).network.weight
