"""The promise, for drawn jobs that are interrupted at drawn events."""

import copy
import tempfile
from contextlib import nullcontext, suppress

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import orchestra
from orchestra import Run, TrainerCallback
from orchestra.callbacks._base import HOOK_NAMES
from tests.resume.jobs import at_event, build, jobs, outcome
from tests.support.toys import Crash
from tests.support.tuning import restless_autotune


def crash():
    raise Crash


def check_that_interruptions_change_nothing(job, data):
    with tempfile.TemporaryDirectory() as folder:
        unbroken, seen = build(job, f"{folder}/unbroken"), []
        unbroken.bus.subscribe(orchestra.Event, seen.append)
        unbroken.train()
        expected = outcome(unbroken)

        # Uniform, because Hypothesis favours small numbers, which come before any checkpoint.
        uniform = data.draw(st.randoms(use_true_random=True), label="interruptions")
        with restless_autotune(uniform.random()) if job["autotune"] else nullcontext():
            for _ in range(uniform.randint(1, 3)):
                interrupted = build(job, f"{folder}/broken")
                at_event(interrupted, uniform.randrange(len(seen)), crash)
                with suppress(Crash):
                    interrupted.train(resume_from_checkpoint="auto")
            resumed = build(job, f"{folder}/broken")
            resumed.train(resume_from_checkpoint="auto")

        assert list(Run(f"{folder}/broken").events()) == list(Run(f"{folder}/unbroken").events())
        assert outcome(resumed) == expected
        assert Run(f"{folder}/broken").state() == resumed.state


@settings(max_examples=settings.default.max_examples * 2)
@given(job=jobs("numpy"), data=st.data())
def test_an_interrupted_numpy_run_equals_the_unbroken_one(job, data):
    check_that_interruptions_change_nothing(job, data)


@given(job=jobs("torch"), data=st.data())
def test_an_interrupted_torch_run_equals_the_unbroken_one(job, data):
    check_that_interruptions_change_nothing(job, data)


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
