"""Callbacks that hold on to live objects or change the model still resume exactly."""

import copy
import math
import os
from contextlib import suppress

import pytest
import torch

from orchestra import ExportableState, ResumeError, Run, TrainerCallback
from orchestra.codec.arrays import fingerprint
from tests.resume.jobs import build
from tests.support.toys import Crash, CrashAt, make_trainer, on, rows, saves, scripted_metric

ARGUMENTS = {"max_steps": 12, "save_steps": 3, "logging_steps": 1, "lr_scheduler_type": "constant"}


class KeepsAGroup(TrainerCallback):
    def on_train_begin(self, args, state, control, optimizer, **kwargs):
        self.group = optimizer.param_groups[0]

    def on_step_end(self, args, state, control, **kwargs):
        self.group["lr"] = 0.1 / state.global_step


class KeepsHistoryAndControl(TrainerCallback):
    def on_train_begin(self, args, state, control, **kwargs):
        self.history, self.control = state.log_history, control

    def on_log(self, args, state, control, **kwargs):
        self.control.should_training_stop |= len(self.history) >= 10


class AveragesIntoASecondModel(TrainerCallback, ExportableState):
    def on_train_begin(self, args, state, control, model, **kwargs):
        self.twin = copy.deepcopy(model)
        self.average = self.twin.state_dict()

    def on_step_end(self, args, state, control, model, **kwargs):
        for name, value in model.state_dict().items():
            self.average[name].lerp_(value, 0.3)

    def on_train_end(self, args, state, control, model, **kwargs):
        model.load_state_dict(self.twin.state_dict())

    def state(self):
        return {"attributes": {"average": self.average}}


class StartsFromAliases(TrainerCallback, ExportableState):
    def on_train_begin(self, args, state, control, model, **kwargs):
        self.zero = self.total = torch.zeros(1)
        self.last = model.layers[3].bias.detach()

    def on_step_end(self, args, state, control, model, **kwargs):
        self.total = self.total + self.zero + 0.01
        self.last = self.last * 0.5 + self.total
        model.layers[3].bias.data += self.last

    def state(self):
        return {"attributes": {"total": self.total, "last": self.last}}


class SchedulesDropout(TrainerCallback):
    def on_epoch_begin(self, args, state, control, model, **kwargs):
        model.layers[2].p = model.layers[2].p / 2 + 0.1 * state.epoch


class MovesALooseBuffer(TrainerCallback):
    def on_init_end(self, args, state, control, model, **kwargs):
        model.register_buffer("mean", torch.zeros(3), persistent=False)


class Freezes(TrainerCallback):
    def on_step_end(self, args, state, control, model, **kwargs):
        if state.global_step == 4:
            model.layers[0].requires_grad_(False)


class AddsGroups(TrainerCallback):
    def on_train_begin(self, args, state, control, model, optimizer, **kwargs):
        optimizer.add_param_group({"params": [model.layers[0].bias]})

    def on_step_end(self, args, state, control, model, optimizer, **kwargs):
        if state.global_step == 2:
            optimizer.add_param_group({"params": [model.layers[0].weight], "lr": 0.3})


def torch_trainer(folder, callback, *others):
    arguments = {"per_device_train_batch_size": 2}
    job = {"backend": "torch", "data": "list", "rows": 10, "dropout": 0.5, "callbacks": []}
    parts = build({**job, "args": arguments}, "unused")
    given = {"model": parts.model, "train_dataset": parts.train_dataset}
    if callback is AddsGroups:
        given["optimizers"] = (torch.optim.Adam(parts.model.layers[3].parameters(), 0.1), None)
    return make_trainer(folder, callbacks=[callback, *others], trainer=given, **ARGUMENTS)


def assert_equals_unbroken(trainer, callback):
    unbroken = torch_trainer("unbroken", callback)
    unbroken.train()
    assert list(Run("run").events()) == list(Run("unbroken").events())
    assert fingerprint(trainer.model.state_dict()) == fingerprint(unbroken.model.state_dict())


@pytest.mark.parametrize(
    "callback",
    [
        KeepsAGroup,
        KeepsHistoryAndControl,
        AveragesIntoASecondModel,
        StartsFromAliases,
        SchedulesDropout,
        MovesALooseBuffer,
        Freezes,
        AddsGroups,
    ],
)
def test_the_resumed_run_equals_the_unbroken_one(callback, warnings_logged):
    for crash_step in (5, 8, None):
        trainer = torch_trainer("run", callback, CrashAt(crash_step))
        with suppress(Crash):
            trainer.train("auto")

    assert_equals_unbroken(trainer, callback)
    assert warnings_logged() == []


def test_one_trainer_can_resume_itself():
    trainer = torch_trainer("run", Freezes, CrashAt(5))
    with pytest.raises(Crash):
        trainer.train()
    trainer.remove_callback(CrashAt)

    trainer.train("auto")

    assert_equals_unbroken(trainer, Freezes)


def by_score(values, **arguments):
    best = {"eval_strategy": "steps", "eval_steps": 3, "metric_for_best_model": "score"}
    return scripted_metric(make_trainer(**{**ARGUMENTS, **best, **arguments}), values)


def test_another_watched_metric_starts_the_search_over(warnings_logged):
    by_score([0.0] * 12, max_steps=3, metric_for_best_model="loss").train()
    trainer = by_score([-5.0] * 12)

    trainer.train("auto")

    assert (trainer.state.best_metric, trainer.state.best_global_step) == (-5.0, 6)
    assert "starts over" in warnings_logged()[-1]


def test_saving_other_weights_over_the_best_checkpoint_is_warned_about(warnings_logged):
    def spoil(state, control, model, **_):
        model.params["w"] += 100
        control.should_save = True

    by_score([1.0] * 3, max_steps=3, callbacks=[on("on_epoch_end", spoil)]).train()

    assert "checkpoint-3, the best checkpoint, was saved again" in warnings_logged()[0]


def test_the_best_model_is_found_after_the_working_directory_has_changed(tmp_path):
    os.mkdir("other")
    wander = on("on_step_end", lambda state, control, **_: os.chdir(tmp_path / "other"))
    trainer = by_score(range(12, 0, -1), load_best_model_at_end=True, callbacks=[wander])

    trainer.train()

    [loaded] = Run(tmp_path / "run").events("train.best_model_loaded")
    assert loaded.name == "checkpoint-3"


@pytest.mark.parametrize("mode", [None, True, False])
def test_a_stop_from_on_save_holds_in_every_restore_mode(mode):
    def stop(state, control, **_):
        control.should_training_stop = state.global_step == 6

    for _ in range(3):
        trainer = make_trainer(
            callbacks=[on("on_save", stop)],
            restore_callback_states_from_checkpoint=mode,
            **ARGUMENTS,
        )
        assert trainer.train("auto").global_step == 6


def test_an_export_under_the_wrong_name_is_warned_about(warnings_logged):
    class Misnamed(TrainerCallback, ExportableState):
        _count = 0

        def on_step_end(self, args, state, control, **kwargs):
            self._count += 1

        def state(self):
            return {"attributes": {"count": self._count}}

    for _ in range(2):
        make_trainer(callbacks=[Misnamed], **ARGUMENTS).train("auto")

    assert "Misnamed exports 'count'" in warnings_logged()[0]
    assert "Misnamed['count'] has other values than were saved" in warnings_logged()[1]


def test_a_state_with_nan_equals_its_fold():
    trainer = by_score([math.nan] * 12)
    trainer.train()

    assert Run("run").state() == trainer.state
    assert Run("run").state(3) != trainer.state


def test_deleting_from_the_state_is_refused():
    forget = on("on_step_end", lambda state, control, **_: delattr(state, "trial_name"))

    with pytest.raises(AttributeError, match=r"cannot delete state\.trial_name"):
        make_trainer(callbacks=[forget]).train()


def test_a_run_folder_given_as_a_checkpoint_is_told_apart():
    make_trainer(**ARGUMENTS).train()

    with pytest.raises(ResumeError, match="run folder, not a checkpoint.*" + saves()[-1]):
        make_trainer("elsewhere").train("run")


def test_an_optimiser_of_another_model_is_refused():
    trainer = torch_trainer("run", AddsGroups)
    trainer.model = copy.deepcopy(trainer.model)

    with pytest.raises(ValueError, match="none of the model's parameters"):
        trainer.train()


def test_an_evaluation_set_that_can_be_read_only_once_is_refused():
    with pytest.raises(ValueError, match="eval_dataset is an iterator"):
        make_trainer(eval_strategy="epoch", trainer={"eval_dataset": iter(rows(3))})


def test_a_tilde_in_the_output_dir_is_the_home_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))

    make_trainer("~/run", max_steps=1).train()

    assert saves(tmp_path / "home" / "run") == ["checkpoint-1"]
