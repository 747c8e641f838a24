"""Every name and parameter of every release is still there."""

import json
from abc import ABC, abstractmethod

import click
import pytest

from tests.api.comparing import breaks
from tests.api.record import RELEASES
from tests.api.surface import of_class, of_command, surface


def test_no_released_name_or_parameter_has_changed():
    current = surface()
    found = {
        path.stem: breaks(json.loads(path.read_text()), current) for path in RELEASES.glob("*.json")
    }

    assert "0.1.0" in found
    assert not any(found.values()), json.dumps(found, indent=2)


def class_breaks(old, new):
    return breaks(of_class("C", old, {}), of_class("C", new, {}))


def having(*bases, **members):
    return type("C", bases, members)


@pytest.mark.parametrize(
    ("changed", "problem"),
    [
        (lambda self, a, b=1, d=0, *, c=2, e=0, **more: 0, None),
        (lambda self, a=0, b=1, c=2, **others: 0, None),
        (lambda self, a, *, c=2, **more: 0, "b is gone"),
        (lambda self, a, b=1, *, see=2, **more: 0, "c is gone"),
        (lambda self, a, b=1, *, c=2: 0, "var_keyword is gone"),
        (lambda self, a, d=0, b=1, *, c=2, **more: 0, "b has moved"),
        (lambda self, a, *, b=1, c=2, **more: 0, "b was positional_or_keyword"),
        (lambda self, a, /, b=1, *, c=2, **more: 0, "a was positional_or_keyword"),
        (lambda self, a, b=1, *, c=2, d, **more: 0, "d is new and required"),
        (lambda self, a, b=True, *, c=2, **more: 0, "b had the default 1, and has True"),
        (lambda self, a, b, *, c=2, **more: 0, "b had the default 1, and has none"),
    ],
)
def test_only_a_compatible_signature_passes(changed, problem):
    found = class_breaks(having(f=lambda self, a, b=1, *, c=2, **more: 0), having(f=changed))

    assert [each.startswith(f"C.f: {problem}") for each in found] == [True] * bool(problem)


@pytest.mark.parametrize(
    ("old", "new", "problem"),
    [
        (having(x=1), having(x=2), "C.x: was 1, and is 2"),
        (having(__init__=lambda self: setattr(self, "x", 1)), having(), "C.x: is gone"),
        (having(x=property(id)), having(x=lambda self: 0), "C.x: was attribute, and is callable"),
        (having(x=property(id, id)), having(x=property(id)), "C.x: no longer allows setting"),
        (having(KeyError), having(LookupError), "C: is no longer a KeyError"),
        (having(), having(ABC, f=abstractmethod(lambda self: 0)), "C: subclasses now need f"),
    ],
)
def test_a_changed_class_fails(old, new, problem):
    assert class_breaks(old, new) == [problem]


def test_a_command_may_gain_flags_and_choices_but_not_lose_them():
    def command(*flags, choices):
        option = click.Option(flags, type=click.Choice(choices))
        return of_command("c", click.Command("c", params=[option]))

    less, more = command("--to", choices=["a"]), command("--to", "-t", choices=["a", "b"])

    assert breaks(less, more) == []
    assert breaks(more, less) == ["c: -t is gone", "c --to: no longer allows b", "c -t: is gone"]
