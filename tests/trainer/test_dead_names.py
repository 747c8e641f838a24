"""Hooks and flags that nothing would heed are named, and the user's own names are left alone."""

import numpy as np
import pytest

import orchestra
import orchestra.dataset as ds
from orchestra import TrainerCallback, hapi
from tests.support.toys import Poke, linear_model, make_trainer, on, rows


def having(base, *names):
    return type("Mine", (base,), {name: lambda *_, **__: None for name in names})()


def to_trainer(callback):
    make_trainer(callbacks=[callback])


def to_fit(callback):
    model = hapi.Model(linear_model())
    model.predict(rows(2), verbose=0, callbacks=[callback])


def to_map(callback):
    ds.NumpySlicesDataset({"x": [1]}).map(abs, callbacks=callback)


STYLES = {
    TrainerCallback: to_trainer,
    hapi.RunCallback: to_trainer,
    hapi.Callback: to_fit,
    ds.DSCallback: to_map,
    ds.WaitedDSCallback: to_map,
}
NEAREST = {
    TrainerCallback: {
        "on_validation_end": "on_evaluate",
        "on_validation_epoch_end": "on_evaluate",
        "on_validation_batch_end": "on_prediction_step",
        "on_test_end": "on_evaluate",
        "on_predict_end": "on_predict",
        "on_fit_start": "on_train_begin",
        "on_train_epoch_end": "on_epoch_end",
        "on_train_batch_start": "on_step_begin",
        "on_batch_end": "on_step_end",
        "on_before_optimizer_step": "on_pre_optimizer_step",
        "on_after_backward": "on_pre_optimizer_step",
        "on_save_checkpoint": "on_save",
        "on_iteration_completed": "on_step_end",
        "on_epoch_ned": "on_epoch_end",
        "on_setp_end": "on_step_end",
        "on_stepend": "on_step_end",
        "on_logs": "on_log",
        "onEpochEnd": "on_epoch_end",
        "epoch_completed": "on_epoch_end",
        "after_train_iter": "on_step_end",
        "step_end": "on_step_end",
    },
    hapi.RunCallback: {"on_step_end": "step_end", "epoch_start": "epoch_begin"},
    hapi.Callback: {
        "on_batch_end": "on_train_batch_end",
        "on_validation_end": "on_eval_end",
        "on_evaluate": "on_eval_end",
        "on_test_start": "on_test_begin",
        "on_epoch_start": "on_epoch_begin",
    },
    ds.DSCallback: {"step_end": "ds_step_end", "sync_step_begin": "ds_step_begin"},
    ds.WaitedDSCallback: {"sync_epoch_start": "sync_epoch_begin"},
}


@pytest.mark.parametrize(
    ("base", "name"), [(base, name) for base, names in NEAREST.items() for name in names]
)
def test_a_method_that_looks_like_a_hook_is_named_once_with_the_nearest(
    base, name, warnings_logged
):
    callback = having(base, name)
    for _ in range(2):
        STYLES[base](callback)
    assert warnings_logged() == [
        f"Mine.{name} is not a hook, so it is never called. Did you mean {NEAREST[base][name]!r}?"
    ]


def test_without_a_counterpart_the_hooks_are_listed(warnings_logged):
    class Ported(TrainerCallback):
        def on_exception(self, trainer, pl_module, exception): ...

        def setup(self, trainer, pl_module, stage): ...

    to_trainer(Ported)
    exception, setup = warnings_logged()
    assert "on_exception is not a hook" in exception
    assert "The hooks are on_init_end, on_train_begin" in exception
    assert "Did you mean 'on_train_begin'?" in setup


def test_a_dead_hook_is_found_on_an_instance_in_an_edited_list_and_behind_super(warnings_logged):
    class Ported(TrainerCallback):
        def on_fit_end(self, *args):
            super().on_fit_end(*args)

    trainer = make_trainer(max_steps=1)
    trainer.callback_handler.callbacks += [Poke("on_train_start", 0, "should_log"), Ported()]
    trainer.train()
    assert [each.split()[0] for each in warnings_logged()] == [
        "Poke.on_train_start",
        "Ported.on_fit_end",
    ]


def test_helpers_are_no_dead_hooks(warnings_logged):
    class Careful(TrainerCallback):
        def on_evaluate(self, args, state, control, **kwargs):
            [self.on_validation_end() for _ in range(2)]
            getattr(self, f"on_test_{state.global_step and 'end'}")()

        def on_train_begin(self, args, state, control, bus, **kwargs):
            bus.subscribe(orchestra.events.StepEnded, self.on_step_ended)

        def on_validation_end(self): ...
        def on_test_end(self): ...
        def on_step_ended(self, event): ...
        def on_batch_end(self, *args, **kwargs): ...
        def _on_epoch_start(self): ...

        on_step_end = on_batch_end
        on_epoch_start = 3

    to_trainer(Careful)
    ordinary = ["setup", "start", "finish", "send", "log", "evaluate", "save_checkpoint"]
    for base, give in STYLES.items():
        give(having(base, "on_doorbell", "sync_logs", "log_step", "stop_training", *ordinary))
    to_fit(having(hapi.Callback, "on_predict_batch_end"))
    to_trainer(having(ds.WaitedDSCallback, "ds_begin", "sync_step_begin", "step_end"))
    assert warnings_logged() == []


def test_callbacks_of_transformers_have_no_dead_hooks(warnings_logged):
    transformers = pytest.importorskip("transformers")
    to_trainer(transformers.EarlyStoppingCallback)
    to_trainer(having(transformers.TrainerCallback, "on_push_begin"))
    assert warnings_logged() == []
    to_trainer(having(transformers.TrainerCallback, "on_validation_end"))
    assert len(warnings_logged()) == 1


@pytest.mark.parametrize(
    ("name", "hint"),
    [
        ("should_stop", "'should_training_stop'?"),
        ("should_stop_training", "'should_training_stop'?"),
        ("should_traning_stop", "'should_training_stop'?"),
        ("stop_training", "'should_training_stop'?"),
        ("should_terminate", "'should_training_stop'?"),
        ("should_terminate_single_epoch", "'should_epoch_stop'?"),
        ("should_end_epoch", "'should_epoch_stop'?"),
        ("should_eval", "'should_evaluate'?"),
        ("should_validate", "'should_evaluate'?"),
        ("should_checkpoint", "'should_save'?"),
        ("shuold_save", "'should_save'?"),
        ("should_logs", "'should_log'?"),
        ("should_prune", "The flags are should_training_stop, should_epoch_stop"),
        ("should_skip_step", "The flags are"),
    ],
)
def test_a_flag_that_is_none_is_named_once_and_training_goes_on(name, hint, warnings_logged):
    setting = on("on_step_end", lambda state, control, **_: setattr(control, name, True))
    assert make_trainer(callbacks=[setting], max_steps=3).train().global_step == 3
    [warning] = warnings_logged()
    assert warning.startswith(f"control.{name} is not a flag")
    assert hint in warning


def test_a_wrong_flag_in_a_loop_of_ones_own_is_named(warnings_logged):
    with orchestra.LiveRun("run", {}, disable_tqdm=True) as run:
        for step in run.steps(2):
            run.control.stop = np.float64(step) > 1
    [warning] = warnings_logged()
    assert "Did you mean 'should_training_stop'?" in warning


def test_a_callback_may_keep_its_own_attributes_on_the_control(warnings_logged):
    seen = []

    class Writer(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            control.should_unfreeze = control.seen = control.saved = control.epoch_done = True
            control.stop_reason, control.step, control.logs = "none", 1, {}

    class Reader(TrainerCallback):
        def on_epoch_end(self, args, state, control, **kwargs):
            seen.append(control.should_unfreeze)

    make_trainer(callbacks=[Writer, Reader], max_steps=1).train()
    assert seen == [True]
    assert warnings_logged() == []
