"""Which cause is named, from the records of runs of six steps with a resume from step 2."""

import pytest

from orchestra import events
from orchestra.drill._diagnosis import diagnose, harmless_differences
from orchestra.drill._records import Began, Inputs, RecordWriter, Updated, read_launch, take_call
from orchestra.drill._trace import Trace
from orchestra.runs._diff import Parting

HOOKS = {"Meter": ["on_step_end"], "Logger": ["on_log"]}


def began(step):
    return Began(
        output_dir="run",
        step=step,
        checkpoint=f"checkpoint-{step}" if step else None,
        was_made_to_resume=False,
        had_time_limit=False,
        hooks=HOOKS,
    )


def records(steps, **differing_from):
    """Each keyword gives the step from which that fingerprint is another."""
    for step in steps:

        def mark(name, step=step):
            return "other" if step >= differing_from.get(name, 99) else "same"

        yield Inputs(
            step=step,
            batch=mark("batch"),
            random={"python": "same", "numpy": mark("random")},
            weights=mark("weights"),
            exported={"Meter.best": mark("exported")},
            attributes={"Meter.count": mark("meter"), "Logger.count": mark("logger")},
        )
        yield Updated(step, mark("updated"))


def trace_of(*parts):
    trace = Trace()
    for part in parts:
        for record in part:
            trace.add(record)
    return trace


def runs(**differing_from):
    before, after = records([1, 2, 3], **differing_from), records([3, 4, 5, 6], **differing_from)
    return trace_of([began(0)], records(range(1, 7))), trace_of(
        [began(0)], before, [began(2)], after
    )


def named(parting=None, **differing_from):
    found = diagnose(*runs(**differing_from), parting)
    return found.step, found.finding.part, *found.names


@pytest.mark.parametrize(
    ("differing_from", "expected"),
    [
        ({"batch": 3, "random": 3, "meter": 3, "updated": 3}, (3, "batch contents")),
        ({"random": 3, "meter": 3, "updated": 3}, (3, "random state", "numpy")),
        ({"meter": 3, "updated": 5}, (5, "callback", "Meter.count")),
        ({"exported": 3, "updated": 3}, (3, "callback", "Meter.best")),
        ({"meter": 3, "weights": 5, "updated": 5}, (4, "callback", "Meter.count")),
        ({"weights": 1, "updated": 1, "batch": 1}, (1, "weights")),
        # What differs from the start without effect, or only afterwards, is not the cause.
        ({"batch": 1, "random": 1, "meter": 3, "updated": 4}, (4, "callback", "Meter.count")),
        ({"meter": 1, "updated": 4, "weights": 5, "exported": 5, "batch": 5}, (4, "weights")),
    ],
)
def test_the_cause_is_named_and_not_its_effects(differing_from, expected):
    assert named(**differing_from) == expected


def test_a_write_is_blamed_only_on_a_callback_with_that_hook():
    writes = [events.LogsWritten(hook="on_log", written={"n": n}, removed=[]) for n in (2, 1)]
    assert named(Parting(4, writes), meter=3, logger=3) == (4, "callback", "Logger.count")
    assert named(Parting(4, writes), meter=3) == (4, "callback", "Logger")


def step_ended(rate):
    return events.StepEnded(step=4, epoch=1.0, loss=1.0, learning_rate=rate, grad_norm=None)


@pytest.mark.parametrize(
    ("part", "pair"),
    [
        ("rows", [events.BatchDelivered(first=first, count=2) for first in (6, 7)]),
        ("learning rate", [step_ended(0.1), step_ended(0.2)]),
        ("evaluation", [events.Evaluated(step=4, metrics={"score": s}) for s in (1, 2)]),
        ("history", [None, events.ArgumentsChanged(changes={"run_name": ["a", "b"]})]),
    ],
)
def test_an_event_that_differs_tells_the_part(part, pair):
    assert named(Parting(4, pair), weights=5, updated=5) == (4, part)


def test_what_has_no_effect_is_no_difference():
    both = runs(batch=2, meter=3)
    assert diagnose(*both, None) is None
    assert list(harmless_differences(*both)) == [("batch contents", 2)]


def test_steps_that_were_taken_again_and_a_torn_line_do_not_count(tmp_path):
    writer = RecordWriter(tmp_path, 1, take_call(tmp_path, 1), 0)
    for record in [began(0), *records([1, 2, 3, 4], updated=2), *records([2, 3])]:
        writer.write(record)
    writer.close()
    [path] = tmp_path.rglob("*.jsonl")
    path.write_bytes(path.read_bytes()[:-5])

    trace = trace_of(record for _, _, record in read_launch(tmp_path, 1))
    assert (list(trace.inputs), trace.updated) == ([1, 2, 3], {1: "same", 2: "same"})
