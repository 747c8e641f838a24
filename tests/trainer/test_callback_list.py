import dataclasses
import logging
import subprocess
import sys
from unittest import mock

import pytest

from orchestra import (
    DEFAULT_CALLBACKS,
    CallbackHandler,
    DefaultFlowCallback,
    PrinterCallback,
    ProgressCallback,
    TrainerCallback,
)
from tests.support.toys import make_trainer, on
from tests.trainer.parts import Counter, Plain, checkpoints, class_names, logged


class Derived(Plain):
    pass


@dataclasses.dataclass
class Named(TrainerCallback):
    name: str


@pytest.fixture(params=["trainer", "handler"])
def make_owner(request):
    """A function that returns a Trainer or a handler with these callbacks, and its list."""

    def make(*callbacks):
        if request.param == "trainer":
            trainer = make_trainer(callbacks=callbacks)
            return trainer, trainer.callback_handler.callbacks
        listed = [DefaultFlowCallback, *callbacks, PrinterCallback]
        handler = CallbackHandler(listed, None, None, None, None)
        return handler, handler.callbacks

    return make


@pytest.mark.parametrize(("quiet", "display"), [(False, ProgressCallback), (True, PrinterCallback)])
def test_the_list_is_the_flow_then_the_users_then_the_display(quiet, display):
    counter = Counter()
    trainer = make_trainer(callbacks=[Plain, counter], disable_tqdm=quiet)
    callbacks = trainer.callback_handler.callbacks
    assert type(callbacks) is list
    assert list(map(type, callbacks)) == [DefaultFlowCallback, Plain, Counter, display]
    assert callbacks[-2] is counter


def test_the_default_list_is_never_mutated():
    trainer = make_trainer(callbacks=[Plain])
    trainer.add_callback(Counter)
    trainer.remove_callback(DefaultFlowCallback)
    assert list(DEFAULT_CALLBACKS) == [DefaultFlowCallback]


def test_callbacks_are_called_in_list_order_even_after_an_edit_of_the_list():
    order = []
    first, second = (on("on_step_end", lambda *_, n=n, **__: order.append(n)) for n in "ab")
    trainer = make_trainer(callbacks=[first, second], max_steps=1)
    trainer.train()
    trainer.callback_handler.callbacks[1:3] = [second, first]
    trainer.train()
    assert order == ["a", "b", "b", "a"]


def test_a_callback_added_or_removed_in_a_hook_counts_from_the_next_hook():
    plain = Plain()

    def edit(state, control, **_):
        if state.global_step == 2:
            trainer.add_callback(plain)
        if state.global_step == 5:
            trainer.remove_callback(plain)

    trainer = make_trainer(callbacks=[on("on_step_begin", edit)])
    trainer.train()
    assert plain.count == 3


def test_a_callback_that_removes_itself_does_not_make_the_next_one_miss_a_hook():
    leaving, plain = on("on_step_end", lambda *_, **__: trainer.remove_callback(leaving)), Plain()
    trainer = make_trainer(callbacks=[leaving, plain], max_steps=3)
    trainer.train()
    assert plain.count == 3


def test_adding_appends_after_the_display_and_instantiates_a_class(make_owner, warnings_logged):
    owner, callbacks = make_owner()
    counter = Counter()
    owner.add_callback(Plain)
    owner.add_callback(counter)
    assert list(map(type, callbacks)) == [DefaultFlowCallback, PrinterCallback, Plain, Counter]
    assert callbacks[-1] is counter
    assert warnings_logged() == []


@pytest.mark.parametrize("second", [Plain, Plain()], ids=["class", "instance"])
def test_a_second_of_one_class_is_added_with_a_warning(make_owner, second, warnings_logged):
    owner, callbacks = make_owner(Plain)
    owner.add_callback(second)
    assert list(map(type, callbacks)).count(Plain) == 2
    [warning] = warnings_logged()
    assert str(Plain) in warning


@pytest.mark.parametrize("classes", [(Plain, Derived), (Derived, Plain)])
def test_a_subclass_is_no_duplicate(make_owner, classes, warnings_logged):
    make_owner(*classes)
    assert warnings_logged() == []


def test_a_duplicate_in_the_constructor_is_the_last_warning_and_is_finished_text(make_owner):
    with mock.patch.object(logging.getLogger("orchestra"), "warning") as warning:
        _, callbacks = make_owner(DefaultFlowCallback)
    [text] = warning.call_args.args
    assert str(DefaultFlowCallback) in text
    assert list(map(type, callbacks)).count(DefaultFlowCallback) == 2


def test_a_handler_without_the_flow_callback_warns(warnings_logged):
    CallbackHandler([Plain], None, None, None, None)
    [warning] = warnings_logged()
    assert "DefaultFlowCallback" in warning


@pytest.mark.parametrize("setup", ["pass", "logging.basicConfig()"])
def test_a_warning_reaches_stderr_once(setup):
    code = f"import logging, orchestra; {setup}; orchestra.CallbackHandler([], *[None] * 4)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert done.stderr.count("DefaultFlowCallback") == 1
    assert done.stdout == ""


def test_popping_a_class_takes_its_first_instance_subclasses_included(make_owner):
    derived, plain = Derived(), Plain()
    owner, callbacks = make_owner(derived, plain)
    assert owner.pop_callback(Plain) is derived
    assert callbacks[1:-1] == [plain]


def test_popping_an_instance_takes_the_first_equal_entry(make_owner):
    listed = [Named("a"), Named("b"), Named("b")]
    owner, callbacks = make_owner(*listed)
    assert owner.pop_callback(Named("b")) is listed[1]
    assert list(map(id, callbacks[1:-1])) == [id(listed[0]), id(listed[2])]


@pytest.mark.parametrize("absent", [Counter, Plain()], ids=["class", "instance"])
def test_popping_what_is_absent_gives_none(make_owner, absent):
    owner, callbacks = make_owner(Plain)
    assert owner.pop_callback(absent) is None
    assert len(callbacks) == 3


@pytest.mark.parametrize("by_class", [True, False])
def test_removing_takes_one_callback_and_returns_none(make_owner, by_class):
    first, second = Derived(), Plain()
    owner, callbacks = make_owner(first, second)
    assert owner.remove_callback(Plain if by_class else first) is None
    assert callbacks[1:-1] == [second]


def test_removing_ignores_an_absent_class_but_not_an_absent_instance(make_owner):
    owner, callbacks = make_owner(Plain)
    owner.remove_callback(Counter)
    with pytest.raises(ValueError, match="Plain"):
        owner.remove_callback(Plain())
    assert len(callbacks) == 3


def test_without_the_default_callbacks_nothing_is_logged_saved_or_shown(capsys):
    trainer = make_trainer(logging_steps=1, save_steps=1)
    trainer.remove_callback(DefaultFlowCallback)
    trainer.remove_callback(PrinterCallback)
    assert class_names(trainer) == []
    assert trainer.train().global_step == 15
    assert (logged(trainer, "loss"), checkpoints(), capsys.readouterr().out) == ({}, [], "")
