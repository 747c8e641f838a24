"""`Callback`, `CallbackList` and `config_callbacks`."""

import pytest

from orchestra import TrainerCallback
from orchestra.hapi import (
    Callback,
    CallbackList,
    EarlyStopping,
    ModelCheckpoint,
    ProgBarLogger,
    config_callbacks,
)

MODES = ["train", "eval", "test"]
EDGES = ["begin", "end"]
PLAIN_HOOKS = [f"on_{mode}_{edge}" for mode in MODES for edge in EDGES]
COUNTED_HOOKS = [f"on_{mode}_batch_{edge}" for mode in MODES for edge in EDGES]
COUNTED_HOOKS += ["on_epoch_begin", "on_epoch_end"]


def recorder(calls, label, methods=(*PLAIN_HOOKS, *COUNTED_HOOKS, "set_model", "set_params")):
    """A callback whose methods take only positional arguments, and add them to *calls*."""

    def recording(name):
        return lambda self, *args: calls.append((label, name, *args))

    return type("Recorder", (Callback,), {name: recording(name) for name in methods})()


def kinds(callbacks):
    return [type(callback) for callback in callbacks]


class WithoutSuperInit(Callback):
    def __init__(self):
        pass


@pytest.mark.parametrize(
    "kind", [Callback, WithoutSuperInit, ProgBarLogger, ModelCheckpoint, EarlyStopping]
)
def test_a_new_callback_has_no_model_and_params_of_its_own(kind):
    kind().params["leaked"] = True
    callback = kind()
    assert (callback.model, callback.params) == (None, {})

    model, params = object(), {"epochs": 1}
    callback.set_model(model)
    callback.set_params(params)
    assert callback.model is model
    assert callback.params is params


def test_there_are_fourteen_hooks_which_do_nothing():
    callback = Callback()
    assert {name for name in dir(callback) if name[:3] == "on_"} == {*PLAIN_HOOKS, *COUNTED_HOOKS}
    assert [getattr(callback, name)() for name in PLAIN_HOOKS] == [None] * 6
    assert [getattr(callback, name)(0) for name in COUNTED_HOOKS] == [None] * 8
    assert vars(callback) == {}


@pytest.mark.parametrize("base", [Callback, ProgBarLogger])
@pytest.mark.parametrize("event", ["begin", "end", "batch_begin", "batch_end"])
def test_a_test_hook_calls_its_predict_namesake(base, event):
    calls = []
    kind = type("Newer", (base,), {f"on_predict_{event}": lambda self, *args: calls.append(args)})
    args = (3, {"a": 1}) if "batch" in event else ({"a": 1},)
    getattr(kind(), f"on_test_{event}")(*args)
    assert calls == [args]


def test_a_list_can_start_empty():
    callbacks = CallbackList()
    callbacks.on_begin("train")
    assert (callbacks.callbacks, callbacks.params, callbacks.model) == ([], {}, None)


def test_a_list_copies_its_sequence():
    first, second = Callback(), Callback()
    given = [first]
    callbacks = CallbackList(given)
    callbacks.append(second)
    assert list(callbacks) == callbacks.callbacks == [first, second]
    assert given == [first]


@pytest.mark.parametrize("edge", EDGES)
@pytest.mark.parametrize("mode", MODES)
def test_each_call_reaches_every_callback_in_order(mode, edge):
    calls, logs = [], {"loss": [1.0]}
    callbacks = CallbackList((recorder(calls, "a"), recorder(calls, "b")))
    getattr(callbacks, f"on_{edge}")(mode, logs)
    getattr(callbacks, f"on_batch_{edge}")(mode, 4, logs)
    getattr(callbacks, f"on_epoch_{edge}")(2, logs)
    expected = [
        (f"on_{mode}_{edge}", logs),
        (f"on_{mode}_batch_{edge}", 4, logs),
        (f"on_epoch_{edge}", 2, logs),
    ]
    assert calls == [(label, *call) for call in expected for label in "ab"]


@pytest.mark.parametrize("edge", EDGES)
def test_epoch_step_and_logs_default_to_none(edge):
    calls = []
    callbacks = CallbackList([recorder(calls, "a")])
    getattr(callbacks, f"on_{edge}")("eval")
    getattr(callbacks, f"on_batch_{edge}")("eval")
    getattr(callbacks, f"on_epoch_{edge}")()
    assert [call[2:] for call in calls] == [(None,), (None, None), (None, None)]


@pytest.mark.parametrize("method", ["on_begin", "on_end", "on_batch_begin", "on_batch_end"])
def test_an_unknown_mode_is_refused(method):
    with pytest.raises(AssertionError, match="mode should be train, eval or test"):
        getattr(CallbackList(), method)("predict")


def test_the_model_and_params_are_kept_for_callbacks_appended_later():
    early, late, model, params = Callback(), Callback(), [], {"epochs": 2}
    callbacks = CallbackList([early])
    callbacks.set_model(model)
    callbacks.set_params(params)
    callbacks.append(late)
    for holder in (callbacks, early, late):
        assert holder.model is model
        assert holder.params is params


def test_a_list_with_nothing_set_leaves_an_appended_callback_alone():
    calls = []
    CallbackList().append(recorder(calls, "a"))
    assert calls == []


def test_the_built_in_callbacks_get_the_settings():
    logger, checkpoint = config_callbacks(log_freq=7, verbose=1, save_freq=3, save_dir="out")
    assert (logger.log_freq, logger.verbose) == (7, 1)
    assert (checkpoint.save_freq, checkpoint.save_dir) == (3, "out")


def test_the_defaults_are_a_logger_and_a_checkpoint_without_a_folder():
    callbacks = config_callbacks()
    assert isinstance(callbacks, CallbackList)
    assert kinds(callbacks) == [ProgBarLogger, ModelCheckpoint]
    logger, checkpoint = callbacks
    assert (logger.log_freq, logger.verbose) == (2, 2)
    assert (checkpoint.save_freq, checkpoint.save_dir) == (1, None)


@pytest.mark.parametrize("container", [list, tuple, CallbackList])
def test_the_users_callbacks_go_in_the_middle_and_their_container_is_unchanged(container):
    own = [Callback(), Callback()]
    given = container(own)
    assert config_callbacks(given).callbacks[1:-1] == own
    assert list(given) == own


def test_one_callback_needs_no_list():
    assert kinds(config_callbacks(Callback())) == [ProgBarLogger, Callback, ModelCheckpoint]


def test_verbose_zero_adds_no_logger():
    assert kinds(config_callbacks(verbose=0)) == [ModelCheckpoint]


def test_subclasses_stand_in_for_the_built_in_callbacks():
    own = [type("Saver", (ModelCheckpoint,), {})(), type("Logger", (ProgBarLogger,), {})()]
    assert config_callbacks(own).callbacks == own


def test_all_get_the_model_and_then_one_params_dict():
    calls, model = [], object()
    callbacks = config_callbacks(recorder(calls, "a"), model, 8, 3, 5, metrics=["loss"])
    params = {"batch_size": 8, "epochs": 3, "steps": 5, "verbose": 2, "metrics": ["loss"]}
    assert calls == [("a", "set_model", model), ("a", "set_params", params)]
    logger, _, checkpoint = callbacks
    assert logger.model is checkpoint.model is callbacks.model is model
    assert logger.params is checkpoint.params is callbacks.params is calls[1][2]


@pytest.mark.parametrize(
    ("metrics", "mode", "expected"),
    [(None, "train", []), (["loss"], "test", []), (["loss"], "eval", ["loss"])],
)
def test_metrics_are_empty_if_not_given_or_in_prediction(metrics, mode, expected):
    assert config_callbacks(metrics=metrics, mode=mode).params["metrics"] == expected


@pytest.mark.parametrize(
    ("wrong", "remedy"),
    [(EarlyStopping, r"Pass EarlyStopping\(\)"), (TrainerCallback(), "TrainerCallback to Trainer")],
)
def test_what_is_not_a_callback_is_refused_with_the_remedy(wrong, remedy):
    with pytest.raises(TypeError, match=remedy):
        config_callbacks([wrong])
