import dataclasses
import math
import pickle

import attrs
import pytest

import orchestra
from orchestra import Event, events


@orchestra.event("test_declaring.spike", version=3)
class Spike:
    """The loss jumped."""

    step: int
    loss: float = 0.0

    def doubled(self):
        return 2 * self.loss


def test_a_declared_class_is_an_event_with_its_kind_and_version():
    spike = Spike(1, loss=2.0)
    assert isinstance(spike, Event)
    assert (spike.kind, spike.version, spike.operational) == ("test_declaring.spike", 3, False)


def test_a_declared_class_keeps_its_name_docstring_and_methods():
    assert (repr(Spike(1)), Spike.__doc__) == ("Spike(step=1, loss=0.0)", "The loss jumped.")
    assert Spike(1, 2.0).doubled() == 4.0


def test_events_are_values():
    assert len({Spike(1), Spike(1), Spike(2)}) == 2
    assert pickle.loads(pickle.dumps(Spike(1))) == Spike(1)


@pytest.mark.parametrize("name", ["step", "kind", "other"])
@pytest.mark.parametrize("event", [Spike(1), events.StepBegan(step=1)])
def test_events_are_frozen(event, name):
    with pytest.raises(AttributeError):
        setattr(event, name, 2)


def test_a_mutable_attrs_class_does_not_become_a_mutable_event():
    @attrs.define
    class Loose:
        step: int

    with pytest.raises((TypeError, AttributeError)):
        orchestra.event("test_declaring.loose")(Loose)(1).step = 2


@pytest.mark.parametrize(
    ("kind", "owner"),
    [
        ("test_declaring.spike", "Spike"),
        ("train.step_ended", "StepEnded"),
        ("journal.step", "the journal"),
        ("journal.segment", "the journal"),
    ],
)
def test_a_taken_kind_is_refused_with_its_owner(kind, owner):
    with pytest.raises(ValueError, match=f"already belongs to .*{owner}"):
        orchestra.event(kind)(type("Other", (), {}))


def test_a_built_in_kind_is_refused_even_to_a_class_of_the_same_name():
    with pytest.raises(ValueError, match="already belongs"):
        orchestra.event("train.step_ended")(type("StepEnded", (), {}))


def test_a_declaration_can_run_again_as_in_a_notebook():
    classes = [orchestra.event("test_declaring.cell")(type("Cell", (), {})) for _ in range(2)]
    assert [cls().kind for cls in classes] == ["test_declaring.cell"] * 2


@pytest.mark.parametrize("kind", ["", None, 3, Spike])
def test_a_kind_must_be_given_as_text(kind):
    with pytest.raises(TypeError, match="needs a kind"):
        orchestra.event(kind)


@pytest.mark.parametrize("version", ["2", 1.5, None, 0])
def test_a_version_must_be_a_positive_int(version):
    with pytest.raises((TypeError, ValueError), match="version"):
        orchestra.event("test_declaring.versioned", version=version)(type("Versioned", (), {}))


@pytest.mark.parametrize("name", ["kind", "version", "operational", "upcast"])
def test_a_field_cannot_hide_an_attribute_of_every_event(name):
    with pytest.raises(TypeError, match=f"field named '{name}'"):
        orchestra.event("test_declaring.bad")(type("Bad", (), {"__annotations__": {name: int}}))


def test_a_dataclass_is_refused_with_the_remedy():
    with pytest.raises(TypeError, match="Remove the other decorator"):
        orchestra.event("test_declaring.bad")(dataclasses.make_dataclass("Bad", ["step"]))


def test_logs_compare_without_timings_and_with_nan_equal_to_itself():
    def logged(**logs):
        return events.Logged(step=1, source="evaluation", logs=logs)

    assert logged(loss=math.nan, eval_runtime=1.0) == logged(loss=float("nan"), eval_runtime=2.0)
    assert logged(loss=math.nan) != logged(loss=1.0)
