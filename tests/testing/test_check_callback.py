"""`check_callback` passes exact callbacks, and explains the faults of others."""

import random
import time
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import strategies as st

import orchestra
import orchestra.dataset as ds
from orchestra.testing import check_callback
from tests.testing import callbacks


def message_of(factory, **options):
    with pytest.raises(AssertionError) as raised:
        check_callback(factory, **options)
    return str(raised.value)


@pytest.mark.parametrize(
    "factory",
    [
        orchestra.EarlyStoppingCallback,
        orchestra.ProgressCallback,
        callbacks.Exported,
        callbacks.Rebuilding,
    ],
    ids=lambda factory: factory.__name__,
)
def test_an_exact_callback_passes(factory):
    check_callback(factory, examples=12)


def test_the_message_names_the_attribute_the_smallest_case_and_the_remedy():
    assert message_of(callbacks.counting_in("on_save")).splitlines() == [
        "A resume differs from the unbroken run of Counting: "
        "the attribute 'count' is not exported.",
        "  After the save of checkpoint-3, count is 3 in the unbroken run, "
        "but 2 in the resumed one.",
        "The smallest case found:",
        "  Train on 6 rows with metric_for_best_model='loss', learning_rate=0.5, max_steps=3, "
        "eval_strategy='steps', greater_is_better=False, eval_steps=1, save_steps=1, "
        "per_device_train_batch_size=1, logging_steps=1.",
        "  Kill it after step 2, at the event Saved, and resume from checkpoint-2.",
        "Make Counting an orchestra.ExportableState, with a state() that returns "
        '{"attributes": {"count": self.count}}. '
        "If it is harmless, give check_callback ignore=['count'].",
    ]


INEXACT = {
    "step": (callbacks.counting_in("on_step_end"), "the attribute 'count' is not exported"),
    "evaluation": (callbacks.counting_in("on_evaluate"), "the attribute 'count' is not exported"),
    "epoch": (callbacks.counting_in("on_epoch_end"), "the attribute 'count' is not exported"),
    "late": (callbacks.CountingLate, "the attribute 'late' is not exported"),
    "left out": (callbacks.HalfExported, "the attribute 'last' is not exported"),
    "in a helper": (callbacks.Delegating, "the attribute 'mean' is not exported"),
    "closure": (callbacks.with_a_closure, "the closure variable 'calls' is not exported"),
    "iterator": (callbacks.Scheduled, "the attribute 'countdown' is not exported"),
    "lossy": (callbacks.Truncating, "the attribute 'total' does not come back as it was"),
    "unseen": (callbacks.Hiding, "no attribute shows why"),
    **{
        f"seeded {type(make(0)).__name__}": (
            lambda make=make: callbacks.Gambling(make(0)),
            "the attribute 'generator' is not exported",
        )
        for make in (random.Random, np.random.default_rng, np.random.RandomState)
    },
}


@pytest.mark.parametrize(("factory", "cause"), INEXACT.values(), ids=INEXACT)
@pytest.mark.usefixtures("unshrunk")
def test_what_a_resume_loses_is_named(factory, cause):
    headline = message_of(factory).splitlines()[0]
    assert headline.startswith("A resume differs")
    assert cause in headline


UNREPEATABLE = {
    "clock": (callbacks.Timer, "in the attribute 'started'"),
    "logged clock": (callbacks.LoggingTheTime, "LogsWritten.written['now'] is"),
    "generator": (lambda: callbacks.Gambling(random.Random()), "in the attribute 'generator'"),
    "weights": (callbacks.Nudging, "At the end, model['bias'][0] is"),
    "class": (callbacks.Sharing, "in the class attribute 'calls'"),
    "global": (callbacks.Tallying, "in the global variable 'TALLY'"),
    "global generator": (callbacks.GamblingGlobally, "in the global variable 'UNSEEDED'"),
    "default": (callbacks.Defaulting, "in the default argument 'steps'"),
}


@pytest.mark.parametrize(("factory", "clue"), UNREPEATABLE.values(), ids=UNREPEATABLE)
@pytest.mark.usefixtures("unshrunk")
def test_a_callback_that_differs_without_a_kill_is_told_apart(factory, clue):
    message = message_of(factory)
    assert message.startswith("Two unbroken runs of")
    assert clue in message
    assert "Kill" not in message


@pytest.mark.usefixtures("unshrunk")
def test_an_error_that_only_a_resume_meets_is_the_cause():
    with pytest.raises(AssertionError, match="'first_loss' is not exported") as raised:
        check_callback(callbacks.Unprepared)
    assert isinstance(raised.value.__cause__, AttributeError)


def test_an_ignored_attribute_may_differ_but_the_decisions_that_come_of_it_may_not():
    check_callback(callbacks.Timer, ignore=["started"], examples=3)
    assert "ControlWritten.flags['should_log']" in message_of(callbacks.Hiding, ignore=["turns"])


class WatchingF1(orchestra.TrainerCallback):
    def on_evaluate(self, args, state, control, metrics, **kwargs):
        assert (args.eval_strategy, args.max_steps > 20) == ("epoch", True)
        control.should_training_stop |= metrics["eval_f1"] > 1


def test_fixed_arguments_and_metrics_reach_the_callback_and_its_own_errors_pass_through():
    fixed = {"eval_strategy": "epoch", "max_steps": st.integers(21, 24)}
    check = partial(check_callback, WatchingF1, arguments=fixed, examples=1)
    check(compute_metrics=lambda _: {"f1": 0.5})
    with pytest.raises(KeyError, match="eval_f1") as raised:
        check()
    assert "compute_metrics=" in raised.value.__notes__[-1]


class Net(torch.nn.Linear):
    def forward(self, x):
        return {"loss": super().forward(x).square().mean()}


class Averaging(orchestra.TrainerCallback):
    def on_train_begin(self, args, state, control, model, **kwargs):
        self.model, self.average = model, torch.optim.swa_utils.AveragedModel(model)

    def on_step_end(self, args, state, control, **kwargs):
        self.average.update_parameters(self.model)


@pytest.mark.usefixtures("unshrunk")
def test_a_job_of_ones_own_is_used():
    def make_trainer(args, callback):
        data = ds.NumpySlicesDataset({"x": np.eye(2, dtype="float32")}).repeat()
        return orchestra.Trainer(Net(2, 1), args, train_dataset=data, callbacks=[callback])

    options = {"make_trainer": make_trainer, "arguments": {"eval_strategy": "no"}, "examples": 3}
    check_callback(callbacks.Stateless, **options)
    assert ": the attribute 'average' is not exported." in message_of(Averaging, **options)


@pytest.mark.usefixtures("unshrunk")
def test_a_transform_that_reads_the_clock_is_caught_through_make_trainer():
    def make_trainer(args, callback):
        data = ds.NumpySlicesDataset({"x": np.ones(4)}).map(lambda x: x * time.perf_counter())
        model = orchestra.NumpyModel({}, lambda params, batch, rng: (batch["x"].mean(), {}))
        return orchestra.Trainer(model, args, train_dataset=data.repeat(), callbacks=[callback])

    options = {"make_trainer": make_trainer, "arguments": {"eval_strategy": "no"}, "examples": 1}
    assert "StepEnded.loss is" in message_of(callbacks.Stateless, **options)


SINGLE = callbacks.Stateless()
BAD_INPUT = {
    "instance": ({"factory": SINGLE}, TypeError, "a single Stateless. Give a function"),
    "name": ({"factory": "csv"}, TypeError, "of type str"),
    "same": ({"factory": lambda: SINGLE}, ValueError, "the same Stateless twice"),
    "class": ({"factory": lambda: callbacks.Stateless}, TypeError, "which is not a callback"),
    "other": ({"factory": dict}, TypeError, "which is not a callback"),
    "parameters": ({"factory": callbacks.Gambling}, TypeError, "without arguments.*'generator'"),
    "misspelt": ({"arguments": {"max_step": 3}}, TypeError, "Did you mean 'max_steps'"),
    "invalid": ({"arguments": {"max_steps": "3"}}, TypeError, "max_steps must be an int"),
    "folder": ({"arguments": {"output_dir": "run"}}, ValueError, "Leave out output_dir"),
    "object": ({"arguments": orchestra.TrainingArguments()}, TypeError, "must be a dict"),
    "ignore": ({"ignore": "started"}, TypeError, "a list of names"),
    "examples": ({"examples": 0}, ValueError, "examples must be at least 1"),
    "metrics": ({"compute_metrics": {}}, TypeError, "must be a function"),
    "both": ({"compute_metrics": abs, "make_trainer": abs}, ValueError, "that make_trainer builds"),
    "trainer": ({"make_trainer": lambda *_: None, "examples": 1}, TypeError, "return a Trainer"),
}


@pytest.mark.parametrize(("given", "error", "text"), BAD_INPUT.values(), ids=BAD_INPUT)
def test_bad_input_is_refused_with_the_remedy(given, error, text):
    with pytest.raises(error, match=text):
        check_callback(**{"factory": callbacks.Stateless, **given})
