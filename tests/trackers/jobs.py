"""Runs for the trackers to follow."""

import pytest

from tests.support.toys import Crash, CrashAt, make_trainer

SHORT = {
    "max_steps": 12,
    "logging_steps": 2,
    "save_steps": 4,
    "eval_strategy": "steps",
    "eval_steps": 4,
    "lr_scheduler_type": "constant",
}


def job(report_to, folder="run", **arguments):
    return make_trainer(folder, report_to=report_to, **{**SHORT, **arguments})


def crash(report_to, step, **arguments):
    """Crash just after the logs of *step*."""
    with pytest.raises(Crash):
        job(report_to, callbacks=[CrashAt(step, "on_step_begin")], **arguments).train("auto")
