import math
from typing import Any

import numpy as np
import pytest
import torch

import orchestra
from orchestra import events
from orchestra.errors import UnstorableError
from tests.journal.helpers import lines, printed_by, records, trained
from tests.support.toys import on


@orchestra.event("test_journal.note")
class Note:
    value: Any
    shape: tuple[int, ...] = (2, 3)


def test_plain_values_come_back_as_they_were_published():
    values = [
        *(None, True, 2**70, -0.0, 1e-320, math.inf, -math.inf),
        *("two\nlines\u2028", "é\U0001f3bb", "undecodable \udcff"),
        *({"$float": "nan"}, {"checksum": "0", "seq": [{"kind": None}]}),
    ]
    notes = [Note(value) for value in values]
    assert repr(list(trained(*notes).events(Note))) == repr(notes)
    assert len(records()) == len(lines())


def test_nan_comes_back_from_deep_inside_a_value():
    (note,) = trained(Note({"a": [1, math.nan]})).events(Note)
    assert math.isnan(note.value["a"][1])


def test_arrays_and_tensors_are_stored_as_plain_values():
    (note,) = trained(Note([np.float32(0.5), np.arange(2), torch.tensor(3)])).events(Note)
    assert repr(note.value) == "[0.5, [0, 1], 3]"


@pytest.mark.parametrize("value", [object(), {1: 2}, [{"a": {3}}]])
def test_a_live_object_is_refused_by_field_and_the_journal_stays_readable(value):
    with pytest.raises(UnstorableError, match=r"Note\.value"):
        trained(Note(value))
    assert orchestra.Run("run").state().global_step == 2


@pytest.mark.parametrize(
    ("hook", "cause"),
    [
        ("on_step_begin", events.StepBegan),
        ("on_substep_end", events.SubstepEnded),
        ("on_pre_optimizer_step", events.GradientsReady),
        ("on_optimizer_step", events.OptimizerStepped),
        ("on_step_end", events.StepEnded),
    ],
)
def test_an_event_from_a_hook_is_journaled_right_after_that_hooks_event(hook, cause):
    callback = on(hook, lambda state, control, bus, **_: bus.publish(Note(1)))
    run = trained(callbacks=[callback], gradient_accumulation_steps=2, max_steps=2)
    history = list(run.events())
    before = [history[index - 1] for index, event in enumerate(history) if event == Note(1)]
    assert [(type(event), event.step) for event in before] == [(cause, 1), (cause, 2)]


def test_a_process_that_has_not_declared_an_event_reads_its_fields():
    trained(Note("hello"))
    code = """
import orchestra
(note,) = orchestra.Run("run").events("test_journal.note")
print(type(note).__name__, note.kind, note.version, note.value, note.shape, hasattr(note, "x"))
"""
    assert printed_by(code) == "UnknownEvent test_journal.note 1 hello [2, 3] False"


def declare(kind, version, namespace=None, **fields):
    cls = type("Reading", (), {"__annotations__": fields, **(namespace or {})})
    return orchestra.event(kind, version=version)(cls)


@pytest.mark.parametrize(("stored_version", "expected"), [(1, "v1 v2"), (2, "v2"), (3, "")])
def test_an_old_version_is_upcast_one_version_at_a_time(stored_version, expected):
    def upcast(cls, version, fields):
        return {"trail": f"{fields['trail']} v{version}".strip()}

    run = trained(declare("test_journal.upcast", stored_version, trail=str)(""))
    current = declare("test_journal.upcast", 3, {"upcast": classmethod(upcast)}, trail=str)
    assert list(run.events(current)) == [current(expected)]


@pytest.mark.parametrize(("version", "fields"), [(1, {"loss": float}), (2, {"renamed": float})])
def test_an_event_that_no_longer_fits_its_class_keeps_its_data(version, fields):
    run = trained(declare("test_journal.changed", 2, loss=float)(0.5))
    declare("test_journal.changed", version, **fields)
    assert list(run.events("test_journal.changed")) == [
        events.UnknownEvent("test_journal.changed", 2, {"loss": 0.5})
    ]
