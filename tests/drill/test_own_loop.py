"""The drill on scripts that use `LiveRun`."""

import os
import sys

import pytest

from tests.cli.commands import cli
from tests.drill.commands import SCRIPT, drill, python

pytestmark = pytest.mark.usefixtures("scratch")

LOOP = (sys.executable, SCRIPT.with_name("own_loop.py"))


def named(verdict):
    found = verdict["difference"]
    return found["step"], found["part"], *found["names"]


def first_step_after_the_resume(verdict):
    return int(verdict["kills"][0]["resumed_from"].partition("-")[2]) + 1


def test_an_exact_loop_passes_with_kills_in_steps_and_saves():
    verdict = drill(*LOOP, kills=3)

    assert (verdict["identical"], verdict["steps"], verdict["notes"]) == (True, 24, [])
    assert {kill["in"] for kill in verdict["kills"]} == {"step", "save"}
    assert os.listdir() == ["scratch"]


@pytest.mark.parametrize("variable", ["counter", "rng"])
def test_what_the_update_needs_and_the_parts_lack_is_named(variable):
    verdict = drill(*LOOP, variable, code=1)

    assert named(verdict) == (first_step_after_the_resume(verdict), "variable", variable)
    assert "it shows first in ema, weights." in verdict["difference"]["evidence"][-1]
    assert "among the parts" in verdict["difference"]["remedy"]


def test_an_ema_that_only_the_evaluation_reads_is_named():
    printed = cli("drill", "--kills", 1, *LOOP, "ema", code=1).stdout

    assert ", in a variable: ema.\n" in printed
    assert "eval_loss" in printed


def test_a_loop_that_would_start_over_fails():
    verdict = drill(*LOOP, "resume_from_checkpoint=None", code=1)

    assert named(verdict) == (first_step_after_the_resume(verdict), "history")
    assert "Leave resume_from_checkpoint out" in verdict["difference"]["remedy"]


def test_a_finished_block_that_loads_its_best_model_is_run_again_for_a_second():
    command = python("""
        import own_loop, orchestra

        own_loop.SETTINGS.update(load_best_model_at_end="True", save_total_limit="1")
        own_loop.main()
        stats = {"total": 0}
        with orchestra.LiveRun("runs/second", {"stats": stats}, save_steps=2) as run:
            for step in run.steps(8):
                stats["total"] += step
    """)
    verdict = drill(*command, kills=2)

    assert [kill["call"] for kill in verdict["kills"]] == [1, 2]
    assert (verdict["steps"], verdict["notes"]) == (32, [])


def plain_loop(step):
    """It has no data, no loss, no array, and no save before its end."""
    return python(f"""
        import itertools, os, orchestra

        stats, count, hidden = {{"total": 0}}, 0, itertools.count()
        with orchestra.LiveRun("runs/real", {{"stats": stats, "still": [1]}}) as run:
            for step in run.steps(12):
                {step}
    """)


def test_a_variable_that_is_lost_without_effect_gets_a_note():
    verdict = drill(*plain_loop("stats['total'] += step; count += 1"), options=["--max-steps", 8])

    assert verdict["kills"][0]["resumed_from"].startswith("resume-")
    assert "A resume lost count, with no effect" in verdict["notes"][-1]


@pytest.mark.parametrize(
    ("step", "expected", "remedy"),
    [
        ("count += 1; stats['total'] += count", ("variable", "count"), "among the parts"),
        ("stats['total'] += next(hidden)", ("parts", "stats"), "among the parts"),
        ("stats['total'] += os.getpid()", ("parts", "stats"), "set_seed"),
        ("run.log(process=os.getpid()); run.control.should_log = True", ("history",), "_runtime"),
    ],
)
def test_plain_data_that_differs_is_named(step, expected, remedy):
    verdict = drill(*plain_loop(step), code=1)

    assert named(verdict)[1:] == expected
    assert remedy in verdict["difference"]["remedy"]
