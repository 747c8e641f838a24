"""Writes `reference.md` from the public names' signatures and docstrings."""

import importlib
import inspect
from collections.abc import Iterator
from pathlib import Path
from typing import Any

PAGE = Path(__file__).with_name("reference.md")
MODULES = [
    "orchestra",
    "orchestra.dataset",
    "orchestra.dataset.config",
    "orchestra.dataset.vision",
    "orchestra.hapi",
    "orchestra.events",
    "orchestra.errors",
    "orchestra.testing",
    "orchestra.testing.strategies",
]
INTRODUCTION = """\
# Reference

Every public name, with the first paragraph of its docstring; `help()` has the rest. All else is
private. `python docs/make_reference.py` writes this page.
"""
LONGEST_SIGNATURE = 400


class Shown(str):
    __repr__ = str.__str__


def parameters_of(value: Any) -> str:
    """Return the signature without annotations, and with the same text in every process."""
    try:
        parameters = inspect.signature(value).parameters.values()
    except (TypeError, ValueError):
        return ""

    def plain(parameter: inspect.Parameter) -> inspect.Parameter:
        default = parameter.default
        is_plain = default is parameter.empty or isinstance(
            default, int | float | str | tuple | None
        )
        return parameter.replace(
            annotation=parameter.empty, default=default if is_plain else Shown("...")
        )

    text = str(inspect.Signature([plain(each) for each in parameters if each.name != "self"]))
    return text if len(text) <= LONGEST_SIGNATURE else "(...)"


def line(name: str, value: Any, indent: str = "") -> str:
    is_own = getattr(value, "__module__", "").startswith("orchestra") or isinstance(value, property)
    summary = " ".join(inspect.cleandoc(value.__doc__ or "").split("\n\n")[0].split()) * is_own
    takes_none = isinstance(value, type) and issubclass(value, BaseException | str)
    parameters = parameters_of(value) if callable(value) and not takes_none else ""
    return f"{indent}- `{name}{parameters}`{f': {summary}' if summary else ''}"


def members_of(cls: type, public: set[type]) -> Iterator[tuple[str, Any]]:
    """Yield its methods and properties, with those of bases that have no entry of their own."""
    seen = set()
    for base in cls.__mro__:
        if base.__module__.startswith("orchestra") and (base is cls or base not in public):
            for name, member in vars(base).items():
                is_method = inspect.isroutine(member) or isinstance(member, property)
                if is_method and not name.startswith("_") and name not in seen:
                    seen.add(name)
                    yield name, getattr(cls, name)


def page() -> str:
    modules = list(map(importlib.import_module, MODULES))
    values = [getattr(module, name) for module in modules for name in module.__all__]
    public = {value for value in values if isinstance(value, type)}
    lines = [INTRODUCTION.rstrip()]
    for module in modules:
        lines.append(f"\n## `{module.__name__}`\n")
        for name in sorted(module.__all__, key=lambda name: (name.lower(), name)):
            if not inspect.ismodule(value := getattr(module, name)):
                lines.append(line(name, value))
                members = members_of(value, public) if isinstance(value, type) else ()
                lines += [line(*member, indent="  ") for member in members]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
