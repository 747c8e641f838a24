"""The public API as JSON data: an entry for each name, under the path by which users reach it."""

import dataclasses
import enum
import inspect
import pkgutil
import sys
import tomllib
from contextlib import chdir, suppress
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

import attrs
import click

import orchestra
from tests.support.toys import linear_model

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
# Subclasses override these, in spite of the underscore.
KEPT = {"orchestra.Trainer._load_callback_state", "orchestra.Backend._restore_optimizer"}
OPERATORS = {
    f"__{name}__" for name in ("add", "bool", "enter", "exit", "getitem", "iter", "len", "next")
}
MAY_RISE = ("__version__", "version")


def surface():
    modules = {name: import_module(name) for name in MODULES}
    values = {
        f"{path}.{name}": getattr(module, name)
        for path, module in modules.items()
        for name in module.__all__
    }
    classes = {path: value for path, value in values.items() if isinstance(value, type)}
    entries = {}
    with TemporaryDirectory() as folder, chdir(folder):
        for path, value in values.items():
            if path in classes:
                entries |= of_class(path, value, classes)
            else:
                entries[path] = _of_value(path, value)
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    for name, target in project["scripts"].items():
        entries |= of_command(f"$ {name}", pkgutil.resolve_name(target))
    return entries


def of_class(path, cls, public):
    bases = [name for name, base in public.items() if base is not cls and issubclass(cls, base)]
    bases += [base.__name__ for base in cls.__mro__[:-1] if _package(base) in ("builtins", "enum")]
    entry = {"is": "class", "bases": sorted(bases)}
    entry["abstract"] = sorted(getattr(cls, "__abstractmethods__", ()))
    if (parameters := _constructor(cls)) is not None:
        entry["parameters"] = parameters
    # What the standard library's classes give depends on the version of Python.
    own = [base for base in cls.__mro__ if _package(base) not in sys.stdlib_module_names]
    declared = {name for base in own for name in vars(base)}
    fields = _fields(cls)
    held = {*fields, *getattr(_instance(path, cls), "__dict__", ())}
    entries = {path: entry}
    for name in sorted(declared | held):
        member = f"{path}.{name}"
        if name in OPERATORS:
            entries[member] = {"is": "callable"}
        elif name == "__call__" or not name.startswith("_") or member in KEPT:
            is_data = name in fields or name not in declared
            entries[member] = _attribute(not _is_frozen(cls)) if is_data else _of_member(cls, name)
    return entries


def of_command(path, command, parent=None):
    """Arguments are described as positional parameters, and each flag as a keyword."""
    context = click.Context(command, parent, **command.context_settings)
    parameters, entries = [], {}
    for each in command.get_params(context):
        info, is_option = each.to_info_dict(), isinstance(each, click.Option)
        is_flag = info.get("is_flag", False)
        default = bool(info["default"]) if is_flag else info["default"]
        for name in [*each.opts, *each.secondary_opts]:
            kind = "keyword_only" if is_option else "positional_only"
            parameters.append([name, kind] if each.required else [name, kind, _shown(default)])
            entries[f"{path} {name}"] = {
                "is": "flag" if is_flag else f"{each.nargs} value(s)",
                "allows": [*info["type"].get("choices", ()), *["repeating"] * each.multiple],
            }
    for name in command.list_commands(context) if isinstance(command, click.Group) else ():
        entries |= of_command(f"{path} {name}", command.get_command(context, name), context)
    return {path: {"is": "command", "parameters": parameters}, **entries}


def parameters_of(function, *, skip=0):
    """Return `[name, kind]` for each, and then its default if it has one."""
    return [
        [each.name, each.kind.name.lower()]
        + ([] if each.default is each.empty else [_shown(each.default)])
        for each in list(inspect.signature(function).parameters.values())[skip:]
    ]


def _of_value(path, value):
    if inspect.ismodule(value):
        return {"is": "module"}
    if callable(value):
        return {"is": "callable", "parameters": parameters_of(value)}
    return {"is": "attribute"} | _constant(path.rpartition(".")[2], value)


def _of_member(cls, name):
    member = inspect.getattr_static(cls, name)
    if isinstance(member, property):
        return _attribute(member.fset is not None)
    if isinstance(member, classmethod | staticmethod):
        on_class = parameters_of(getattr(cls, name))
        return {"is": "callable", "allows": ["calling on the class"], "parameters": on_class}
    if callable(member):
        return {"is": "callable", "parameters": parameters_of(member, skip=1)}
    if issubclass(cls, enum.Enum):
        return {"is": "attribute", "value": _shown(cls[name].value)}
    if hasattr(member, "__get__"):  # a slot, or a cached property
        return _attribute(not _is_frozen(cls))
    return {"is": "attribute"} | _constant(name, member)


def _attribute(is_settable):
    return {"is": "attribute", "allows": ["setting"] * is_settable}


def _constant(name, value):
    return {} if name in MAY_RISE else {"value": _shown(value)}


def _constructor(cls):
    if inspect.isfunction(cls.__init__) and not issubclass(cls, enum.Enum):
        # Not the class's own signature, which a `__new__(*args, **keywords)` would hide.
        parameters = parameters_of(cls.__init__, skip=1)
    elif issubclass(cls, BaseException | enum.Enum):
        return None
    else:
        parameters = parameters_of(cls)
    made = {name: factory() for name, factory in _fields(cls).items() if factory}
    return [[*each[:2], _shown(made[each[0]])] if each[0] in made else each for each in parameters]


def _fields(cls):
    """Return the name of each, with what makes its default, or None."""
    if attrs.has(cls):
        return {each.name: getattr(each.default, "factory", None) for each in attrs.fields(cls)}
    if dataclasses.is_dataclass(cls):
        factories = {each.name: each.default_factory for each in dataclasses.fields(cls)}
        return {name: each if callable(each) else None for name, each in factories.items()}
    return dict.fromkeys(getattr(cls, "_fields", ()))


def _is_frozen(cls):
    if dataclasses.is_dataclass(cls):
        return cls.__dataclass_params__.frozen
    return issubclass(cls, tuple) or "frozen" in cls.__setattr__.__name__


def _instance(path, cls):
    """Return one, if that is easy, since only it shows the attributes that `__init__` sets."""
    if arguments := _ARGUMENTS.get(path):
        return cls(*arguments())
    with suppress(TypeError):
        return cls()
    return None


def _image_folder():
    Path("images/cats").mkdir(parents=True)
    Path("images/cats/0.png").touch()
    return ["images"]


_ARGUMENTS = {
    "orchestra.AdamW": lambda: [linear_model().params],
    "orchestra.CallbackHandler": lambda: [[orchestra.DefaultFlowCallback], None, None, None, None],
    "orchestra.JaxModel": lambda: [{"w": 0.0}, print],
    "orchestra.NumpyModel": lambda: [{}, print],
    "orchestra.SGD": lambda: [linear_model().params],
    "orchestra.Trainer": lambda: [linear_model()],
    "orchestra.dataset.GeneratorDataset": lambda: [[1], "x"],
    "orchestra.dataset.ImageFolderDataset": _image_folder,
    "orchestra.dataset.Knob": lambda: ["level", 0],
    "orchestra.dataset.NumpySlicesDataset": lambda: [{"x": [1]}],
    "orchestra.hapi.Model": lambda: [linear_model()],
    "orchestra.hapi.RunContext": lambda: [{}],
}


def _package(cls):
    return cls.__module__.partition(".")[0]


def _shown(value):
    """Return text that is the same in every process, and wherever a class is defined."""
    if isinstance(value, list | tuple):
        return f"{type(value).__name__}({', '.join(map(_shown, value))})"
    if isinstance(value, int | float | str | bytes | dict | None):
        return repr(value)
    return getattr(value, "__name__", "...")
