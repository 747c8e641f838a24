"""The promise, for drawn jobs that are interrupted at drawn events."""

import copy
import signal
import tempfile
from contextlib import nullcontext, suppress

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import orchestra
from orchestra import LossGuardCallback, Run, TrainerCallback
from orchestra.callbacks import HOOK_NAMES
from tests.resume.jobs import at_event, build, jobs, outcome
from tests.support.toys import Crash
from tests.support.tuning import restless_autotune
from tests.survival.helpers import handler_for


def crash():
    raise Crash


def preempt():
    signal.raise_signal(signal.SIGTERM)


def with_drawn_safeguards(job, data):
    """Return what builds the job, perhaps with background saves and with a jumpy guard."""
    # A late on_save may not set knobs, and a rollback needs checkpoints and drops batches unseen.
    is_async = "knob" not in job["data"] and data.draw(st.booleans(), label="save_async")
    can_roll_back = job["args"]["save_strategy"] != "no" and job["data"] != "waited"
    actions = [None, "skip", "stop", *["rollback"] * 2 * can_roll_back]
    action = data.draw(st.sampled_from(actions), label="guard")

    def build_in(folder, **arguments):
        trainer = build(
            {**job, "args": {**job["args"], "save_async": is_async, **arguments}}, folder
        )
        if action:
            trainer.add_callback(LossGuardCallback(action, spike_factor=1, window=5, lookback=1))
        return trainer

    return build_in


def check_that_interruptions_change_nothing(job, data):
    build_in = with_drawn_safeguards(job, data)
    with tempfile.TemporaryDirectory() as folder, handler_for(signal.SIGTERM):
        unbroken, seen = build_in(f"{folder}/unbroken"), []
        unbroken.bus.subscribe(orchestra.Event, seen.append)
        unbroken.train()
        expected = outcome(unbroken)

        # Uniform, because Hypothesis favours small numbers, which come before any checkpoint.
        uniform = data.draw(st.randoms(use_true_random=True), label="interruptions")
        with restless_autotune(uniform.random()) if job["autotune"] else nullcontext():
            for _ in range(uniform.randint(1, 3)):
                timer = uniform.choice([None, None, 1e-9])
                interrupted = build_in(f"{folder}/broken", save_every_seconds=timer)
                at_event(
                    interrupted, uniform.randrange(len(seen)), uniform.choice([crash, preempt])
                )
                with suppress(Crash, SystemExit):
                    interrupted.train(resume_from_checkpoint="auto")
            resumed = build_in(f"{folder}/broken")
            resumed.train(resume_from_checkpoint="auto")

        assert list(Run(f"{folder}/broken").events()) == list(Run(f"{folder}/unbroken").events())
        assert outcome(resumed) == expected
        assert Run(f"{folder}/broken").state() == resumed.state


@given(job=jobs("numpy"), data=st.data())
def test_an_interrupted_numpy_run_equals_the_unbroken_one(job, data):
    check_that_interruptions_change_nothing(job, data)


@settings(max_examples=settings.default.max_examples // 2)
@given(job=jobs("torch"), data=st.data())
def test_an_interrupted_torch_run_equals_the_unbroken_one(job, data):
    check_that_interruptions_change_nothing(job, data)


@pytest.mark.long
@settings(max_examples=settings.default.max_examples // 5)
@given(job=jobs("jax"), data=st.data())
def test_an_interrupted_jax_run_equals_the_unbroken_one(job, data):
    """The unbroken run has a listener for every event; the last attempt defers its losses."""
    check_that_interruptions_change_nothing(job, data)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@given(job=jobs("torch"), data=st.data())
def test_an_interrupted_cuda_run_equals_the_unbroken_one(job, data):
    check_that_interruptions_change_nothing({**job, "device": "cuda"}, data)


@settings(max_examples=settings.default.max_examples // 3)
@given(job=jobs("numpy"))
def test_folding_the_journal_gives_the_live_state_at_every_hook_and_step(job):
    before_step = {}

    class Compare(TrainerCallback):
        def compare(self, args, state, control, **kwargs):
            assert Run(args.output_dir).state() == state

        def on_step_begin(self, args, state, control, **kwargs):
            self.compare(args, state, control)
            before_step.setdefault(state.global_step, copy.deepcopy(state))

    for hook in set(HOOK_NAMES) - {"on_init_end", "on_step_begin"}:
        setattr(Compare, hook, Compare.compare)

    with tempfile.TemporaryDirectory() as folder:
        trainer = build(job, folder)
        # First, since what other callbacks write in a hook is journaled once it has returned.
        trainer.callback_handler.callbacks.insert(0, Compare())
        trainer.train()

        assert before_step
        assert {step: Run(folder).state(step) for step in before_step} == before_step
        assert Run(folder).state() == trainer.state
