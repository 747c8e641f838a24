import pytest

from orchestra import TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from tests.support.toys import make_trainer, on, rows
from tests.trainer.parts import FLAGS, HOOKS, Recorder, recorded, setting

EVERYTHING = {
    "max_steps": 2,
    "gradient_accumulation_steps": 2,
    "logging_steps": 2,
    "eval_strategy": "steps",
    "save_steps": 2,
}
KEYWORDS = {
    "model",
    "processing_class",
    "optimizer",
    "lr_scheduler",
    "train_dataloader",
    "eval_dataloader",
}


def through_every_hook(*callbacks, **parts):
    trainer = make_trainer(callbacks=callbacks, trainer=parts, **EVERYTHING)
    trainer.train()
    trainer.predict(rows(1))
    return trainer


@pytest.mark.parametrize("hook", HOOKS)
def test_the_base_class_has_each_hook_and_it_does_nothing(hook):
    state, control = TrainerState(), TrainerControl()
    assert getattr(TrainerCallback(), hook)(TrainingArguments(), state, control, extra=1) is None
    assert (state, control) == (TrainerState(), TrainerControl())


def test_hooks_come_in_the_documented_order():
    recorder = Recorder()
    through_every_hook(recorder)
    step = ["step_begin", "substep_end", "pre_optimizer_step", "optimizer_step", "step_end"]
    assert [hook.removeprefix("on_") for hook in recorder.hooks()] == [
        *["init_end", "train_begin", "epoch_begin", *step, *step],
        *["log", "prediction_step", "log", "evaluate", "save"],
        *["epoch_end", "log", "train_end", "prediction_step", "predict"],
    ]


def test_every_hook_gets_the_common_keywords_and_only_some_get_values():
    recorder = Recorder()
    through_every_hook(recorder)
    values = {"on_log": {"logs"}, "on_evaluate": {"metrics"}, "on_predict": {"metrics"}}
    for call in recorder.calls:
        assert call.keywords.keys() >= KEYWORDS
        assert call.keywords.keys() & {"logs", "metrics"} == values.get(call.hook, set())


def test_keywords_are_none_until_they_exist_and_then_the_live_objects():
    recorder, tokenizer = Recorder(), object()
    trainer = through_every_hook(recorder, processing_class=tokenizer)
    at_init, at_begin = (call.keywords for call in recorder.calls[:2])
    assert {name for name in KEYWORDS if at_init[name] is not None} == {"model", "processing_class"}
    assert at_begin["model"] is trainer.model
    assert at_begin["processing_class"] is tokenizer
    assert at_begin["lr_scheduler"].optimizer is at_begin["optimizer"]
    assert len(at_begin["train_dataloader"]) == 5
    assert len(recorder.of("on_evaluate")[0].keywords["eval_dataloader"]) == 1


def test_a_hook_gets_the_trainers_own_arguments_state_and_control():
    same = []

    class Comparing(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            same.extend([args is trainer.args, state is trainer.state, control is trainer.control])

    trainer = make_trainer(callbacks=[Comparing], max_steps=1)
    trainer.train()
    assert same == [True, True, True]


def test_a_returned_control_replaces_the_old_one_for_later_callbacks_and_the_trainer():
    replacement, recorder = TrainerControl(should_training_stop=True), Recorder()
    trainer = make_trainer(callbacks=[on("on_step_end", lambda *_, **__: replacement), recorder])
    assert trainer.train().global_step == 1
    assert recorder.of("on_step_end")[0].flags == {"should_training_stop"}
    assert trainer.control is replacement


@pytest.mark.parametrize("hook", HOOKS)
@pytest.mark.parametrize("kind", [OSError, StopIteration])
def test_an_exception_in_a_hook_propagates_unchanged(hook, kind):
    error = kind("from the hook")

    def fail(*_, **__):
        raise error

    with pytest.raises(kind) as raised:
        through_every_hook(on(hook, fail))
    assert raised.value is error


def test_the_control_starts_with_five_false_flags():
    assert [getattr(TrainerControl(), flag) for flag in FLAGS] == [False] * 5


@pytest.mark.parametrize(
    ("flag", "cleared_at"),
    [
        ("should_training_stop", set()),
        ("should_epoch_stop", {"on_epoch_begin"}),
        ("should_log", {"on_step_begin", "on_log"}),
        ("should_evaluate", {"on_step_begin", "on_evaluate"}),
        ("should_save", {"on_step_begin", "on_save"}),
    ],
)
def test_during_a_run_a_flag_is_cleared_just_before_its_hooks_and_at_no_other_time(
    flag, cleared_at
):
    def set_flag(self, args, state, control, **kwargs):
        setattr(control, flag, True)

    recorder = Recorder()
    through_every_hook(recorder, type("Always", (TrainerCallback,), dict.fromkeys(HOOKS, set_flag)))
    later = recorder.calls[recorder.hooks().index("on_train_begin") + 1 :]
    assert {call.hook for call in later if flag not in call.flags} == cleared_at


def test_train_begin_clears_the_training_stop_and_no_other_flag():
    recorder = recorded(callbacks=[setting(flag, "on_init_end") for flag in FLAGS], max_steps=1)
    assert recorder.of("on_train_begin")[0].flags == set(FLAGS) - {"should_training_stop"}


def test_a_flag_set_in_the_hook_that_clears_it_holds():
    recorder = recorded(callbacks=[setting("should_save", "on_step_begin", step=2)])
    assert recorder.steps("on_save") == [3, 15]


def test_weights_change_between_the_two_optimizer_hooks_and_the_rate_after_them():
    seen = []

    def note(state, control, model, optimizer, **_):
        seen.append((bool(model.params["w"].any()), optimizer.param_groups[0]["lr"]))

    hooks = ["on_pre_optimizer_step", "on_optimizer_step", "on_step_end"]
    make_trainer(callbacks=[on(hook, note) for hook in hooks], max_steps=2).train()
    assert seen[:3] == [(False, 0.1), (True, 0.1), (True, 0.05)]


@pytest.mark.parametrize("field", ["global_step", "epoch"])
def test_a_hook_may_not_write_the_counters(field):
    callback = on("on_step_end", lambda state, *_, **__: setattr(state, field, 9))
    with pytest.raises(AttributeError, match=field):
        make_trainer(callbacks=[callback]).train()


def test_a_hook_gets_its_keywords_however_it_reads_them():
    seen = []

    class ByClosure(TrainerCallback):
        def on_train_begin(self, args, state, control, **others):
            seen.append((lambda: others["model"])())

        def on_train_end(self, args, state, control, **others):
            seen.append(locals()["others"]["model"])

        def on_save(self, args, state, control, **others):
            first, second = state, others
            seen.append(first and second["model"])

    trainer = make_trainer(max_steps=1, callbacks=[ByClosure])
    trainer.train()

    assert seen == [trainer.model] * 3


def test_a_hook_without_kwargs_gets_the_keywords_that_it_names():
    seen = []

    class Choosy(TrainerCallback):
        def on_step_end(self, args, state, control, model, *, loss, logs=None):
            seen.append((model, type(loss), logs))

    trainer = make_trainer(max_steps=1, callbacks=[Choosy])
    trainer.train()

    assert seen == [(trainer.model, float, None)]
