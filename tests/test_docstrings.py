"""`help()` teaches every public name, and the examples in the docstrings run."""

import doctest
import importlib
import inspect
import re
from functools import cached_property

import pytest

import orchestra
from orchestra.events.internal import timing_keys

MODULES = [
    importlib.import_module(f"orchestra{name}")
    for name in (
        *("", ".errors", ".events", ".hapi", ".testing", ".testing.strategies"),
        *(".dataset", ".dataset.config", ".dataset.vision"),
    )
]


def is_ours(value):
    return getattr(value, "__module__", "").startswith("orchestra")


def is_code(member):
    return inspect.isroutine(member) or isinstance(member, property | cached_property)


def public_names():
    """Yield each public class, function, method and property, with its name."""
    for module in MODULES:
        for name in module.__all__:
            value = getattr(module, name)
            if callable(value) and is_ours(value):
                yield f"{module.__name__}.{name}", value
                for base in filter(is_ours, getattr(value, "__mro__", ())):
                    for member, held in vars(base).items():
                        if is_code(held) and not member.startswith("_"):
                            yield f"{module.__name__}.{name}.{member}", getattr(value, member)


PUBLIC = dict(public_names())


def docstring(value):
    """A method may inherit its docstring. A class may not, nor have a dataclass's made-up one."""
    if not isinstance(value, type):
        return inspect.getdoc(value) or ""
    text = inspect.cleandoc(vars(value).get("__doc__") or "")
    return "" if text.startswith(f"{value.__name__}(") else text


def test_every_public_name_has_a_docstring():
    assert {"orchestra.Trainer.train", "orchestra.dataset.DictIterator.stop"} < PUBLIC.keys()
    assert [name for name, value in PUBLIC.items() if not docstring(value)] == []


def test_help_explains_every_training_argument():
    explained = re.findall(r"^    (\w+): ", docstring(orchestra.TrainingArguments), re.MULTILINE)
    assert [name for name in orchestra.TrainingArguments().to_dict() if name not in explained] == []


EXAMPLES = {docstring(value): name for name, value in PUBLIC.items() if ">>>" in docstring(value)}


@pytest.mark.parametrize("name", EXAMPLES.values())
def test_the_example_runs_as_it_is_written(name, request):
    known = set(timing_keys)
    request.addfinalizer(lambda: timing_keys.intersection_update(known))
    text, failures = docstring(PUBLIC[name]), []
    example = doctest.DocTestParser().get_doctest(text, {"__name__": "__main__"}, name, None, 0)

    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS)
    result = runner.run(example, out=failures.append)

    assert not failures, "".join(failures)
    assert result.attempted == text.count(">>> ")
