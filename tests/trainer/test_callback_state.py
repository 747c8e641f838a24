"""What a checkpoint holds of the state and the callbacks, and how callbacks get it back."""

import json
import logging
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from orchestra import (
    TRAINER_STATE_NAME,
    EarlyStoppingCallback,
    ExportableState,
    TrainerCallback,
    TrainerControl,
    TrainerState,
)
from tests.support.toys import Crash, CrashAt, make_trainer, on
from tests.trainer.parts import (
    FLAGS,
    Counter,
    Exporting,
    Plain,
    class_names,
    crashed,
    saved_state,
    scored,
)

STATE_DEFAULTS = {
    "epoch": 0,
    "global_step": 0,
    "max_steps": 0,
    "num_train_epochs": 0,
    "logging_steps": 500,
    "eval_steps": 500,
    "save_steps": 500,
    "train_batch_size": None,
    "log_history": [],
    "best_metric": None,
    "best_global_step": None,
    "best_model_checkpoint": None,
    "stateful_callbacks": {},
    "num_input_tokens_seen": 0,
    "total_flos": 0,
    "is_local_process_zero": True,
    "is_world_process_zero": True,
    "is_hyper_param_search": False,
    "trial_name": None,
    "trial_params": None,
}
RESTORE = "restore_callback_states_from_checkpoint"
both_modes = pytest.mark.parametrize("mode", [None, True], ids=["in place", "replacing"])


class Abacus(Counter):
    pass


def entry(stride, count):
    return {"args": {"stride": stride}, "attributes": {"count": count}}


def loaded(callbacks, saved, mode):
    """Return a trainer that never trained, after loading the callback states *saved*."""
    trainer = make_trainer(callbacks=callbacks, **{RESTORE: mode})
    trainer.state = TrainerState(stateful_callbacks=saved)
    trainer._load_callback_state()
    return trainer


def counters(trainer):
    callbacks = trainer.callback_handler.callbacks
    return [(each.stride, each.count) for each in callbacks if isinstance(each, Counter)]


def test_the_state_is_saved_as_its_fields_with_sorted_keys():
    TrainerState().save_to_json("state.json")
    stored = json.loads(Path("state.json").read_text())
    assert stored == STATE_DEFAULTS
    assert list(stored) == sorted(stored)


def test_a_state_survives_its_json_file():
    trainer = scored([1, float("inf")], logging_steps=1, callbacks=[Counter])
    trainer.train()
    trainer.state.save_to_json("state.json")
    assert TrainerState.load_from_json("state.json") == trainer.state


def test_a_checkpoint_has_the_state_of_its_step():
    make_trainer(save_steps=4, logging_steps=2).train()
    assert TRAINER_STATE_NAME == "trainer_state.json"
    state = TrainerState.load_from_json(f"run/checkpoint-4/{TRAINER_STATE_NAME}")
    assert (state.global_step, state.epoch, state.max_steps) == (4, 0.8, 15)
    assert (state.train_batch_size, state.logging_steps, state.save_steps) == (2, 2, 4)
    assert [log["step"] for log in state.log_history] == [2, 4]
    assert list(saved_state(4)) == sorted(STATE_DEFAULTS)


def test_the_mixin_leaves_state_to_its_subclasses():
    with pytest.raises(NotImplementedError):
        ExportableState().state()


@pytest.mark.parametrize(
    ("state", "expected"),
    [
        (entry(2, 6), (2, 6)),
        ({"args": {"stride": 2}}, (2, 0)),
        ({"attributes": {"count": 6}}, (1, 6)),
        ({"args": {"stride": 2}, "attributes": {"stride": 3}}, (3, 0)),
        ({}, (1, 0)),
    ],
    ids=str,
)
class TestEitherKeyMayBeAbsent:
    def test_from_state_calls_the_constructor_then_sets_the_attributes(self, state, expected):
        counter = Counter.from_state(state)
        assert (counter.stride, counter.count) == expected

    @both_modes
    def test_loading_gives_what_from_state_would(self, state, expected, mode):
        assert counters(loaded([Counter], {"Counter": state}, mode)) == [expected]


def test_the_control_exports_its_five_flags():
    control = TrainerControl(should_save=True)
    assert control.state()["args"] == {flag: flag == "should_save" for flag in FLAGS}
    assert TrainerControl.from_state(control.state()) == control


def test_early_stopping_exports_its_settings_and_its_counter():
    stopper = EarlyStoppingCallback(3, 0.5)
    stopper.early_stopping_patience_counter = 2
    assert stopper.state() == {
        "args": {"early_stopping_patience": 3, "early_stopping_threshold": 0.5},
        "attributes": {"early_stopping_patience_counter": 2},
    }


def test_a_save_has_the_control_and_each_exportable_callback_as_before_on_save():
    counter = Counter()
    spoiling = on("on_save", lambda *_, **__: setattr(counter, "count", -1))
    trainer = make_trainer(callbacks=[Plain, counter, spoiling], max_steps=2)
    trainer.train()
    control = TrainerControl(should_save=True, should_training_stop=True)
    expected = {"Counter": entry(1, 2), "TrainerControl": control.state()}
    assert saved_state(2)["stateful_callbacks"] == trainer.state.stateful_callbacks == expected


def test_several_of_one_class_have_one_current_entry_each_in_list_order():
    make_trainer(callbacks=[Counter(10), Counter(1)], max_steps=3, save_steps=1).train()
    assert saved_state(3)["stateful_callbacks"]["Counter"] == [entry(10, 30), entry(1, 3)]


def test_a_callback_added_during_training_is_saved_like_any_other():
    adding = on("on_epoch_end", lambda *_, **__: trainer.add_callback(Counter))
    trainer = make_trainer(callbacks=[adding], max_steps=7)
    trainer.train()
    assert saved_state(7)["stateful_callbacks"]["Counter"] == entry(1, 2)


def test_a_callback_that_on_train_begin_adds_is_restored(warnings_logged):
    def make(*extra):
        adding = on("on_train_begin", lambda *_, **__: trainer.add_callback(Counter))
        trainer = make_trainer(callbacks=[adding, *extra], save_steps=3)
        return trainer

    with pytest.raises(Crash):
        make(CrashAt(4)).train()
    resumed = make()
    resumed.train(True)
    assert (counters(resumed), warnings_logged()) == ([(1, 15)], [])


@both_modes
def test_each_of_two_callbacks_of_one_class_resumes_with_its_own_newest_state(mode):
    crashed(3, callbacks=[Counter(10), Counter(1)], save_steps=1)
    trainer = make_trainer(callbacks=[Counter(10), Counter(1)], save_steps=1, **{RESTORE: mode})
    trainer.train(True)
    assert counters(trainer) == [(10, 150), (1, 15)]


def test_nothing_is_restored_when_that_is_turned_off(warnings_logged):
    crashed(3, callbacks=[Counter, Abacus], save_steps=3)
    trainer = make_trainer(callbacks=[Counter], save_steps=3, **{RESTORE: False})
    trainer.train(True)
    assert counters(trainer) == [(1, 12)]
    assert warnings_logged() == []


def test_loading_by_hand_does_nothing_when_that_is_turned_off():
    saved = {"Counter": entry(2, 6), "TrainerControl": TrainerControl(should_log=True).state()}
    trainer = loaded([Counter], saved, False)
    assert (counters(trainer), trainer.control) == ([(1, 0)], TrainerControl())


@both_modes
@pytest.mark.parametrize(
    ("callbacks", "saved", "expected"),
    [
        ([Counter, Counter], [entry(2, 4), entry(3, 9)], {(2, 4), (3, 9)}),
        ([Counter, Counter], entry(2, 4), {(2, 4), (1, 0)}),
        ([Counter], [entry(2, 4), entry(3, 9)], {(2, 4)}),
        ([Abacus], entry(2, 4), {(1, 0)}),
    ],
    ids=["equal", "more callbacks", "more entries", "subclass"],
)
def test_callbacks_pair_with_the_entries_of_exactly_their_class(callbacks, saved, expected, mode):
    assert sorted(counters(loaded(callbacks, {"Counter": saved}, mode))) == sorted(expected)


@both_modes
def test_the_control_is_replaced_by_the_saved_one(mode):
    make_trainer(max_steps=2).train()
    trainer = loaded([], saved_state(2)["stateful_callbacks"], mode)
    assert trainer.control.should_training_stop


@both_modes
def test_saved_names_without_a_callback_are_listed_in_the_last_warning(mode):
    values = [1, 2, 3]
    scored(values, callbacks=[Counter, Abacus, EarlyStoppingCallback]).train()
    trainer = scored(values, callbacks=[EarlyStoppingCallback], **{RESTORE: mode})
    with mock.patch.object(logging.getLogger("orchestra"), "warning") as warning:
        trainer.train("run/checkpoint-1")
    *earlier, last = (call.args[0] for call in warning.call_args_list)
    assert [name in last for name in ("Counter", "Abacus", "Early")] == [True, True, False]
    assert not any("Abacus" in text for text in earlier)
    assert counters(trainer) == []


@both_modes
def test_loading_by_hand_also_warns_of_names_without_a_callback(mode, warnings_logged):
    loaded([], {"Counter": entry(1, 1), "Abacus": entry(1, 1)}, mode)
    [warning] = warnings_logged()
    assert "Counter" in warning
    assert "Abacus" in warning


def test_replacing_moves_new_instances_to_the_end_by_name_then_by_pairing(warnings_logged):
    given = [Counter(), Plain(), Counter(), Abacus(), Counter(7)]
    given[1].count = 5
    saved = {"Counter": [entry(2, 4), entry(3, 9)], "Abacus": entry(4, 16)}
    trainer = make_trainer(callbacks=given, **{RESTORE: True})
    trainer.state = TrainerState(stateful_callbacks=saved)
    earlier_warnings = warnings_logged()
    trainer._load_callback_state()
    assert class_names(trainer) == [
        *["DefaultFlowCallback", "Plain", "Counter", "PrinterCallback"],
        *["Abacus", "Counter", "Counter"],
    ]
    assert counters(trainer) == [(7, 0), (4, 16), (2, 4), (3, 9)]
    assert trainer.callback_handler.callbacks[1:3] == [given[1], given[4]]
    assert [each.count for each in given] == [0, 5, 0, 0, 0]
    assert warnings_logged() == earlier_warnings


def test_under_replacing_the_saved_arguments_win():
    crashed(3, callbacks=[Counter(1)], save_steps=3)
    trainer = make_trainer(callbacks=[Counter(10)], **{RESTORE: True})
    trainer.train(True)
    assert counters(trainer) == [(1, 15)]


def test_by_default_a_callback_is_restored_in_place():
    crashed(3, callbacks=[Counter, Plain], save_steps=3)
    counter, plain = Counter(), Plain()
    trainer = make_trainer(callbacks=[counter, plain], save_steps=3)
    before = list(trainer.callback_handler.callbacks)
    trainer.train(True)
    assert trainer.callback_handler.callbacks == before
    assert (counter.count, plain.count) == (15, 12)


def test_an_argument_that_the_user_changed_keeps_its_new_value_and_a_log_says_so(caplog):
    crashed(3, callbacks=[Counter(1)], save_steps=3)
    counter = Counter(10)
    make_trainer(callbacks=[counter], save_steps=3).train(True)
    assert (counter.stride, counter.count) == (10, 3 + 120)
    assert sum("Counter" in text and "stride=10" in text for text in caplog.messages) == 1


def test_an_argument_that_training_changed_is_restored():
    class Doubling(Counter):
        def on_step_end(self, args, state, control, **kwargs):
            self.stride *= 2

    crashed(3, callbacks=[Doubling(1)], save_steps=3, max_steps=5)
    doubling = Doubling(1)
    make_trainer(callbacks=[doubling], save_steps=3, max_steps=5).train(True)
    assert doubling.stride == 32


def test_an_argument_kept_under_another_name_is_restored_in_place():
    class Hiding(TrainerCallback, ExportableState):
        def __init__(self, total=0):
            self._total, self.notes = total, []

        def on_step_end(self, args, state, control, **kwargs):
            self._total += 1

        def state(self):
            return {"args": {"total": self._total}}

    crashed(3, callbacks=[Hiding], save_steps=3)
    hiding = Hiding()
    hiding.notes.append("mine")
    make_trainer(callbacks=[hiding], save_steps=3).train(True)
    assert (hiding.state(), hiding.notes) == ({"args": {"total": 15}}, ["mine"])


@both_modes
@pytest.mark.parametrize(
    "value",
    [float("nan"), -float("inf"), 2**70, (1, [2]), {3: "a"}, np.float32(0.1), np.arange(2000.0)],
    ids=lambda value: type(value).__name__,
)
def test_an_attribute_comes_back_with_its_type_and_value(value, mode):
    crashed(1, callbacks=[Exporting({"attributes": {"value": value}})], save_steps=1)
    trainer = make_trainer(callbacks=[Exporting], max_steps=1, **{RESTORE: mode})
    trainer.train(True)
    restored = trainer.pop_callback(Exporting).value
    assert type(restored) is type(value)
    np.testing.assert_equal(restored, value)
