import pytest

import orchestra
from orchestra import Run
from tests.cli import jobs
from tests.cli.commands import cli, damage, json_lines, segment


def kinds(found):
    return [each["kind"] if isinstance(each, dict) else each.kind for each in found]


def test_it_prints_what_run_yields(resumed):
    run = Run(resumed)
    assert kinds(json_lines("events", resumed)) == kinds(run.events())
    assert kinds(json_lines("events", resumed, "--abandoned")) == kinds(run.abandoned_events())
    with_operational = json_lines("events", resumed, "--operational")
    assert kinds(with_operational) == kinds(run.events(operational=True))
    assert len(json_lines("events", resumed, "--kind", "run.attempt_started")) == 2
    assert max(map(len, cli("events", resumed, "--operational").stdout.splitlines())) <= 100


@pytest.mark.parametrize("flags", [(), ("--abandoned",), ("--operational",)])
def test_seeking_a_range_equals_filtering_everything(resumed, flags):
    everything = json_lines("events", resumed, *flags)
    for first in range(33):
        for last in (first, first + 7):
            found = json_lines("events", resumed, *flags, "--steps", f"{first}:{last}")
            assert found == [each for each in everything if first <= each["step"] <= last]


def test_a_step_has_its_own_batches_even_where_a_callback_splits_its_line():
    class Logs(orchestra.TrainerCallback):
        def on_substep_end(self, args, state, control, **kwargs):
            trainer.log({"half": 1})

    trainer = jobs.trainer_of("run", Logs(), gradient_accumulation_steps=3, max_steps=9)
    trainer.train()
    for step in range(1, 10):
        found = json_lines("events", "run", "--steps", step, "--kind", "data.batch_delivered")
        assert sum(each["data"]["count"] for each in found) == len(Run("run").rows(step))


@pytest.mark.parametrize(("steps", "expected"), [(":2", [1, 2]), ("29:", [29, 30]), ("7", [7])])
def test_either_side_of_a_range_is_optional(finished, steps, expected):
    found = json_lines("events", finished, "--steps", steps, "--kind", "train.step_ended")
    assert [each["data"]["step"] for each in found] == expected


@pytest.mark.parametrize("steps", ["5:2", "-1:", "a", "1:2:3", ""])
def test_a_wrong_range_is_a_usage_error(finished, steps):
    assert "100:200" in cli("events", finished, "--steps", steps, code=2).stderr


@pytest.mark.parametrize("kind", ["StepEnded", "step_ended", "train.step_endd"])
def test_a_near_miss_of_a_kind_gets_the_right_name(finished, kind):
    assert "'train.step_ended'?" in cli("events", finished, "--kind", kind, code=2).stderr


def test_a_users_kind_is_found_and_an_absent_one_gets_a_note():
    @orchestra.event("clitest.mark")
    class Mark:
        size: int

    trainer = jobs.trainer_of("run", jobs.At({3}, lambda: trainer.bus.publish(Mark(7))))
    trainer.train()
    found = json_lines("events", "run", "--kind", "clitest.mark", "--kind", "train.ended")
    assert [(each["step"], each["data"]) for each in found] == [
        (3, {"size": 7}),
        (30, {"step": 30}),
    ]
    assert "no event of the kind" in cli("events", "run", "--kind", "zzz").stderr


def test_it_prints_up_to_the_damage_and_names_its_line(finished):
    damage(segment(finished), 12)
    result = cli("events", finished, code=1)
    assert "train.step_ended" in result.stdout
    assert "line 12" in result.stderr


def test_a_missing_line_is_damage(finished):
    lines = segment(finished).read_bytes().splitlines(keepends=True)
    segment(finished).write_bytes(b"".join(lines[:11] + lines[12:]))
    assert "should follow" in cli("events", finished, code=1).stderr


def test_a_segment_that_ends_before_the_next_goes_on_is_damage(resumed):
    lines = segment(resumed).read_bytes().splitlines(keepends=True)
    for kept in (9, 1):
        segment(resumed).write_bytes(b"".join(lines[:kept]))
        assert "short of event" in cli("events", resumed, code=1).stderr
